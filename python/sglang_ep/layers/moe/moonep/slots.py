"""Copy experts into prefetch slots, beside the serving stream's work."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from sglang_ep.layers.moe.rows import LogicalIds
from sglang_ep.layers.moe.transport import Transport


class SideStream:
    """All layers share one, and so keep one order on every rank. On the CPU its work is done at once."""

    def __init__(self, device: torch.device) -> None:
        self._module = torch.get_device_module(device)
        self._stream = self._module.Stream()
        self._done: torch.Event | None = None

    @contextmanager
    def fork(self) -> Iterator[None]:
        """Its work starts after all that is queued, which may still read the rows that it writes."""
        self._stream.wait_stream(self._module.current_stream())
        with self._module.stream(self._stream):
            yield
        self._done = self._stream.record_event()

    def join(self) -> None:
        """The current stream waits; the host does not."""
        if self._done is not None:
            self._module.current_stream().wait_event(self._done)
            self._done = None


def fill_slots(
    transport: Transport, tensors: Sequence[torch.Tensor], resident: LogicalIds, wanted: LogicalIds, node_size: int
) -> None:
    """Every rank calls this alike. A copy comes from the same node if it can, and from the holder with fewest sends.

    tensors: all of a layer's per-expert tensors, [rows, ...]. resident: [ranks, placed].
    wanted: [ranks, B] the expert to copy into each slot, -1 to leave it as it is.
    """
    sends, receives, sent = [], [], np.zeros(len(resident), np.int64)
    for rank, slot in np.argwhere(wanted >= 0).tolist():
        *_, holder, row = min(
            (holder // node_size != rank // node_size, sent[holder], holder, row)
            for holder, row in np.argwhere(resident == wanted[rank, slot]).tolist()
        )
        sent[holder] += 1
        if holder == transport.rank:
            sends += [(rank, tensor[row]) for tensor in tensors]
        if rank == transport.rank:
            receives += [(holder, tensor[resident.shape[1] + slot]) for tensor in tensors]
    transport.copy(sends, receives)
