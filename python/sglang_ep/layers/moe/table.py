"""One layer's part of decode's table."""

from dataclasses import dataclass

import torch

from sglang_ep.kernels.dispatch import kernels_for


@dataclass(frozen=True)
class LayerTable:
    """Both tensors are views that are only ever written in place, since captured graphs hold their addresses.

    entries: [slots, turns + 1], from `plan_table`. counts: [experts] this rank's routes since they were last taken.
    """

    entries: torch.Tensor
    counts: torch.Tensor
    rank: int

    def look_up(self, slots: torch.Tensor) -> torch.Tensor:
        """Ranks start at different turns, so that the split holds even if each has one token."""
        return kernels_for(slots.device).look_up(slots, self.entries, self.counts, self.rank)
