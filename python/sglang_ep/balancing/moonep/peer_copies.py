"""Fill prefetch slots within a step, by reading the memory of the node's other ranks.

The holder takes no part, and on a GPU the copy engines do the work. So no kernel of ours runs beside the forward pass.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import torch

from sglang_ep.balancing.holdings import Holdings
from sglang_ep.balancing.moonep.peer_weights import row_bytes
from sglang_ep.balancing.mover import TensorsOf
from sglang_ep.balancing.rows import LogicalIds
from sglang_ep.distributed.pages import Pages
from sglang_ep.planning.transfers import TARGET

Action = Callable[[], object]


class CopyQueue(Protocol):
    def submit(self, copy: Action) -> Action:
        """Run copies in order, each after all the work so far, which may still read the rows that it writes.

        Returns a function after which any further work sees the copy.
        """


class SideStream:
    """The queue on a GPU. Only the serving stream ever waits, and never the host."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)

    def submit(self, copy: Action) -> Action:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            copy()
        return self._stream.record_event().wait


class SideThread:
    """The queue on the CPU."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "ep-copies")

    def submit(self, copy: Action) -> Action:
        return self._thread.submit(copy).result


class PeerCopier:
    """Copies experts from their homes in this node into this rank's prefetch slots, behind the forward pass."""

    def __init__(
        self,
        holdings: Holdings,
        rank: int,
        tensors_of: TensorsOf,
        addresses: Mapping[tuple[int, int], Sequence[int]],
        pages: Pages,
        device: torch.device,
    ) -> None:
        """Open the queue for the copies. addresses: `PeerWeights`'s."""
        self._holdings, self._rank, self._tensors_of = holdings, rank, tensors_of
        self._addresses, self._pages = addresses, pages
        self._queue: CopyQueue = SideThread() if device.type == "cpu" else SideStream(device)
        self._running: dict[int, Action] = {}

    def start(self, layer: int, wanted: LogicalIds) -> int:
        """Start this rank's copies. wanted: [ranks, B] each slot's expert, or -1. Returns the number for all ranks."""
        copies, spans = self._holdings.copies_for(layer, wanted), []
        for holder, row, _, slot in copies[copies[:, TARGET] == self._rank].tolist():
            for tensor, home in zip(self._tensors_of(layer), self._addresses[holder, layer], strict=True):
                stride = tensor.stride(0) * tensor.element_size()
                target = tensor.data_ptr() + (self._holdings.rows.placed + slot) * stride
                spans.append((target, home + row * stride, row_bytes(tensor)))
        if spans:
            self._running[layer] = self._queue.submit(lambda: self._copy(spans))
        return len(copies)

    def join(self, layer: int) -> None:
        """Have all further work wait for a layer's copies. Call it before the layer's slots are read."""
        if wait := self._running.pop(layer, None):
            wait()

    def join_all(self) -> None:
        for layer in list(self._running):
            self.join(layer)

    def _copy(self, spans: list[tuple[int, int, int]]) -> None:
        for span in spans:
            self._pages.copy(*span)
