"""How a layer's physical rows are numbered, and the kinds of id that must not be mixed."""

from dataclasses import dataclass
from typing import NewType

import numpy as np

# The experts of the checkpoint, [0, E); -1 where a prefetch slot is empty.
LogicalIds = NewType("LogicalIds", np.ndarray)
# EPLB's slots, [0, P), rank by rank. SGLang calls them physical experts.
PlacedSlots = NewType("PlacedSlots", np.ndarray)
# Where a route is computed: rank * width + row. With no prefetch slots, a placed slot's number is its row's.
RowIds = NewType("RowIds", np.ndarray)


@dataclass(frozen=True)
class Rows:
    """The number of a layer's rows.

    Each rank has `placed` rows, which EPLB fills, and then `prefetch` rows, which MoonEP fills.

    To SGLang all of them are ordinary experts. A fused shared expert's row follows, and SGLang numbers that itself.
    """

    ranks: int
    placed: int
    prefetch: int = 0

    @property
    def width(self) -> int:
        return self.placed + self.prefetch

    @property
    def total(self) -> int:
        return self.ranks * self.width

    def of_slots(self, slots: PlacedSlots) -> RowIds:
        return RowIds(slots + slots // self.placed * self.prefetch)

    def at_load(self, placement: np.ndarray, prefetched: LogicalIds | None = None) -> LogicalIds:
        """Say which expert a checkpoint fills each row with.

        placement: [P]; prefetched: [ranks, B]. Returns [ranks, width] the expert that is loaded into each row.

        An empty prefetch row gets its rank's first, since quantisation methods take maxima over all rows.
        """
        placed = placement.reshape(self.ranks, self.placed)
        slots = placed[:, :1].repeat(self.prefetch, axis=1)
        return LogicalIds(
            np.hstack((placed, slots if prefetched is None else np.where(prefetched < 0, slots, prefetched)))
        )
