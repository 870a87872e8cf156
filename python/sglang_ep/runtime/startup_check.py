"""Before a server serves, prove that a replica, a prefetch slot and a moved expert compute what their homes do."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist

from sglang_ep.config import LaunchError
from sglang_ep.eplb.migration import Migration
from sglang_ep.eplb.staging import Staging
from sglang_ep.layers.moe.moonep.copies import SlotCopier
from sglang_ep.layers.moe.rows import LogicalIds, PlacedSlots, RowIds, Rows

SKIP_HINT = "To serve without this check, give --ep-skip-startup-check"
# Of an output's norm. Quantised activations round by the batch that they are in. A wrong expert is off by 1.4.
_ROUNDING, _QUANTISED_ROUNDING = 0.02, 0.15


@dataclass(kw_only=True)
class LayerCheck:
    """Every rank runs one, and all stop alike. It changes neither the placement nor any count.

    compute: sends each expert's token to the row given for it, and returns the results, [n, hidden].
    tensors: those that a move takes. candidates: gives every tensor that may belong to the experts, by name.
    group: all the ranks, on the host. rank: the expert-parallel one.
    """

    layer: int
    backend: str
    rows: Rows
    placement: np.ndarray
    compute: Callable[[LogicalIds, RowIds], torch.Tensor]
    tensors: Sequence[torch.Tensor]
    candidates: Callable[[], Iterator[tuple[str, torch.Tensor]]]
    group: dist.ProcessGroup
    rank: int

    def run(self, copier: SlotCopier | None, staging: Staging | None) -> None:
        """The slots are tried if there is a copier, and a move if there is staging."""
        experts, first = np.unique(self.placement, return_index=True)
        self._homes = self.rows.of_slots(PlacedSlots(first))
        self._at_home = self.compute(LogicalIds(experts), self._homes)
        replicas = np.setdiff1d(np.arange(len(self.placement)), first)
        self._require("in a replica", self.placement[replicas], self.rows.of_slots(PlacedSlots(replicas)))
        if copier and self.rows.prefetch:
            self._try_slots(copier)
        if staging:
            self._try_move(staging)

    def _try_slots(self, copier: SlotCopier) -> None:
        rows = self.rows
        wanted = np.roll(self.placement.reshape(rows.ranks, -1), 1, axis=0)[:, np.arange(rows.prefetch) % rows.placed]
        copier.start(self.layer, LogicalIds(wanted))
        copier.join(self.layer)
        slots = np.arange(rows.total).reshape(rows.ranks, -1)[:, rows.placed :]
        self._require("in a prefetch slot", wanted.ravel(), RowIds(slots.ravel()))

    def _try_move(self, staging: Staging) -> None:
        """Every expert goes to another rank and another row, and comes back."""
        moved, rows = np.roll(self.placement, self.rows.placed + 1), self.rows
        everywhere = rows.of_slots(PlacedSlots(np.arange(len(moved))))

        def move(old: np.ndarray, new: np.ndarray) -> None:
            migration = Migration(staging, old[None], new[None], 1, lambda *_: None)
            while migration.layers_left:
                migration.advance({0: [tensor[: rows.placed] for tensor in self.tensors]}, max_moves=rows.ranks)

        move(self.placement, moved)
        self._require("after a trial move", moved, everywhere, go_home=lambda: move(moved, self.placement))
        move(moved, self.placement)
        self._require("after a trial move was undone", self.placement, everywhere)

    def _require(
        self, where: str, experts: np.ndarray, rows: RowIds, go_home: Callable[[], None] = lambda: None
    ) -> None:
        """go_home: puts the experts back in their homes."""
        if not len(rows):
            return
        expected = self._at_home[experts]
        distances = (self.compute(LogicalIds(experts), rows) - expected).norm(dim=1)
        errors = (distances / expected.norm(dim=1).clamp(min=1e-30)).nan_to_num(torch.inf, torch.inf)
        dist.all_reduce(errors, dist.ReduceOp.MAX, group=self.group)
        worst, largest = int(errors.argmax()), max(self.tensors, key=lambda tensor: tensor.nbytes)
        quantised = largest.element_size() == 1 or not largest.is_floating_point()
        if errors[worst] <= (_QUANTISED_ROUNDING if quantised else _ROUNDING):
            return

        there = self._digests(rows[worst])
        go_home()
        differing = sorted({name for name, _ in there ^ self._digests(self._homes[experts[worst]])})
        cause = (
            f"These tensors differ between the two rows: {', '.join(differing)}"
            if differing
            else "Every tensor is the same in both rows, so the dispatcher or the runner has used a wrong row"
        )
        rank, row = divmod(int(rows[worst]), self.rows.width)
        raise LaunchError(
            f"sglang-ep's start-up check failed in layer {self.layer}, with {self.backend}: {where}, in row {row} of "
            f"rank {rank}, expert {experts[worst]} is off by {errors[worst]:.0%} from its home. {cause}. {SKIP_HINT}"
        )

    def _digests(self, row: int) -> set[tuple[str, int]]:
        """Each tensor's name with the checksum of its part in that row, from the ranks that have it."""
        rank, row = divmod(int(row), self.rows.width)
        own = [(name, _checksum(tensor[row])) for name, tensor in self.candidates()] if rank == self.rank else []
        gathered: list[list[tuple[str, int]]] = [[]] * self.group.size()
        dist.all_gather_object(gathered, own, self.group)
        return {pair for pairs in gathered for pair in pairs}


def _checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(
        tensor.detach().reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8).cpu().numpy().data
    )
