"""Move device tensors with torch.distributed: NCCL on a GPU. All go as bytes, since not every backend knows FP8."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from sglang_ep.layers.moe.transport import Transfer, Transport


class Collectives(Transport):
    def exchange(self, sends: Iterable[Transfer], receives: Iterable[Transfer]) -> None:
        """As one batch: NCCL would deadlock on two ranks that each began with a receive."""
        operations = [
            dist.P2POp(operation, tensor.view(-1).view(torch.uint8), group=self._group, group_peer=peer)
            for operation, transfers in ((dist.irecv, receives), (dist.isend, sends))
            for peer, tensor in transfers
        ]
        for work in dist.batch_isend_irecv(operations) if operations else ():
            work.wait()

    def gather(self, values: torch.Tensor) -> torch.Tensor:
        """values: [n]. Returns every rank's, [ranks, n], on the same device."""
        gathered = values.new_empty(self.size * len(values))
        dist.all_gather_into_tensor(gathered, values.contiguous(), group=self._group)
        return gathered.view(self.size, -1)

    def all_to_all(
        self, tensors: Sequence[torch.Tensor], send_sizes: list[int], receive_sizes: list[int]
    ) -> list[torch.Tensor]:
        arrived = [tensor.new_empty((sum(receive_sizes), *tensor.shape[1:])) for tensor in tensors]
        for source, target in zip(tensors, arrived, strict=True):
            dist.all_to_all_single(
                target.view(torch.uint8), source.view(torch.uint8), receive_sizes, send_sizes, group=self._group
            )
        return arrived


class SideStream:
    """Work that runs beside the current stream's. All layers share one stream, and so keep one order on every rank."""

    def __init__(self, device: torch.device) -> None:
        self._module, self._stream = torch.get_device_module(device), _stream_of(device)
        self._done: Any = None

    @contextmanager
    def fork(self) -> Iterator[None]:
        """It starts after all that is queued, which may still read the rows that it writes."""
        self._stream.wait_stream(self._module.current_stream())
        with self._module.stream(self._stream):
            yield
        self._done = self._stream.record_event()

    def join(self) -> None:
        """The current stream waits; the host does not."""
        if self._done is not None:
            self._module.current_stream().wait_event(self._done)
            self._done = None


@functools.cache
def _stream_of(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream()
