"""One layer's prefetch slots: which expert each holds, on every rank, and the copies that fill them."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch

from sglang_ep.layers.moe.ids import LogicalIds, PrefetchSlot
from sglang_ep.layers.moe.transport import Transport

logger = logging.getLogger(__name__)


class PrefetchSlots:
    def __init__(self, transport: Transport, tensors: Sequence[torch.Tensor], slots: int, nodes: int = 1) -> None:
        """tensors: every per-expert tensor of the layer, each [P/R + slots, ...], placed rows first."""
        self._transport = transport
        self.tensors = tensors
        # Entered around the copies, so that a device can make them on another stream.
        self.beside: Callable[[], AbstractContextManager[None]] = nullcontext
        self._placed_rows = len(tensors[0]) - slots
        self.nodes = nodes
        self.table = LogicalIds(np.full((transport.size, slots), -1))

    @property
    def nbytes(self) -> int:
        return sum(tensor[self._placed_rows :].nbytes for tensor in self.tensors)

    def drop(self) -> None:
        self.table = LogicalIds(np.full_like(self.table, -1))

    def fill(self, wanted: LogicalIds, resident: LogicalIds) -> int:
        """Copy in whatever differs from the table. Every rank calls this alike. Returns the copies on all ranks.

        wanted: [ranks, B]; resident: [ranks, P/R].
        """
        changed = np.argwhere(wanted != self.table).tolist()
        if changed:
            with self.beside():
                self._copy(changed, wanted, resident)
        self.table = wanted
        return len(changed)

    def _copy(self, changed: list[list[int]], wanted: LogicalIds, resident: LogicalIds) -> None:
        """changed: the (rank, slot) pairs, in an order that all ranks share."""
        sends, receives, targets = [], [], []
        sent_by = np.zeros(len(resident), np.int64)
        for rank, slot in changed:
            holder, row = self._source(wanted[rank, slot], rank, resident, sent_by)
            sent_by[holder] += 1
            if holder == self._transport.rank:
                sends += [(rank, tensor[row].contiguous()) for tensor in self.tensors]
            if rank == self._transport.rank:
                for target in self._rows_of(PrefetchSlot(slot)):
                    receives.append((holder, target.contiguous()))
                    targets.append(target)
        self._transport.exchange(sends, receives)
        for target, (_, arrived) in zip(targets, receives, strict=True):
            if arrived is not target:
                target.copy_(arrived)

    def _rows_of(self, slot: PrefetchSlot) -> list[torch.Tensor]:
        return [tensor[self._placed_rows + slot] for tensor in self.tensors]

    def _source(self, expert: int, rank: int, resident: LogicalIds, sent_by: np.ndarray) -> list[int]:
        """The (rank, placed row) to copy from: in the same node, and the least busy with other copies."""
        node_size = len(resident) // self.nodes
        return min(
            np.argwhere(resident == expert).tolist(),
            key=lambda home: (home[0] // node_size != rank // node_size, sent_by[home[0]]),
        )


def log_memory(layers: Sequence[PrefetchSlots]) -> None:
    if nbytes := sum(slots.nbytes for slots in layers):
        logger.info(
            "MoonEP: %d prefetch slots in each of %d layers take %.1f MiB on each rank",
            *(layers[0].table.shape[1], len(layers), nbytes / 2**20),
        )
