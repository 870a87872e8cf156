"""Copy experts into prefetch slots, behind the forward pass."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Protocol

import numpy as np
import torch

from sglang_ep.layers.moe.balancer import Balancer
from sglang_ep.layers.moe.rows import LogicalIds
from sglang_ep.layers.moe.transport import Transport
from sglang_ep.planning.copy_sources import copy_sources

Action = Callable[[], object]


class CopyQueue(Protocol):
    def submit(self, copy: Action) -> Action:
        """Copies run in order, each after all the work so far, which may still read the rows that it writes.

        Returns a function after which any further work sees the copy.
        """


class SideStream:
    """On a GPU. Only the serving stream ever waits, and never the host."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device, priority=-1)

    def submit(self, copy: Action) -> Action:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            copy()
        return self._stream.record_event().wait


class SideThread:
    """On the CPU."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "ep-copies")

    def submit(self, copy: Action) -> Action:
        return self._thread.submit(torch.inference_mode()(copy)).result


class SlotCopier:
    """The `Copier` of a server."""

    def __init__(
        self,
        balancer: Balancer,
        transport: Transport,
        tensors_of: Callable[[int], Sequence[torch.Tensor]],
        device: torch.device,
    ) -> None:
        """transport: nothing else may use it while a copy runs. tensors_of: gives a layer's per-expert tensors."""
        self._balancer, self._transport, self._tensors_of = balancer, transport, tensors_of
        self._queue: CopyQueue = SideThread() if device.type == "cpu" else SideStream(device)
        self._running: dict[int, Action] = {}

    def start(self, layer: int, wanted: LogicalIds) -> int:
        if copies := int(np.count_nonzero(wanted >= 0)):
            resident, node_size = self._balancer.resident(layer).copy(), self._balancer.source.node_size
            wanted = LogicalIds(np.array(wanted, np.int64, order="C"))
            fill = partial(fill_slots, self._transport, self._tensors_of(layer), resident, wanted, node_size)
            self._running[layer] = self._queue.submit(fill)
        return copies

    def join(self, layer: int) -> None:
        if wait := self._running.pop(layer, None):
            wait()

    def join_all(self) -> None:
        for layer in list(self._running):
            self.join(layer)


def fill_slots(
    transport: Transport, tensors: Sequence[torch.Tensor], resident: LogicalIds, wanted: LogicalIds, node_size: int
) -> None:
    """Every rank calls this alike.

    tensors: all of a layer's per-expert tensors, [rows, ...]. resident: [ranks, placed]. wanted: as for `Copier.start`.
    """
    sends, receives = [], []
    for holder, row, rank, slot in copy_sources(resident, wanted, node_size).tolist():
        if holder == rank == transport.rank:
            for tensor in tensors:
                tensor[resident.shape[1] + slot].copy_(tensor[row])
        elif holder == transport.rank:
            sends += [(rank, tensor[row]) for tensor in tensors]
        elif rank == transport.rank:
            receives += [(holder, tensor[resident.shape[1] + slot]) for tensor in tensors]
    transport.copy(sends, receives)
