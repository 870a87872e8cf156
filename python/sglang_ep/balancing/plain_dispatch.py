"""Where SGLang's own dispatch would send this rank's routes under a placement."""

import numpy as np
import torch

from sglang_ep.balancing.holdings import rows_in_turn
from sglang_ep.balancing.tables import write_layers
from sglang_ep.planning.dispatch.plain import replica_numbers, slots_of_experts, static_targets
from sglang_ep.planning.dispatch.replica_table import TURNS

# Dividing a count by this gives 0.
_NO_SHARE = 2**30


class PlainDispatch:
    """Its tables are on the device, and are empty until `place` is called.

    slots: [layers, experts] the one that each expert's routes go to. Under `dynamic` it stands for all its replicas.
    """

    def __init__(
        self, placements: np.ndarray, ranks: int, nodes: int, rank: int, static: bool, device: torch.device
    ) -> None:
        """placements: [layers, slots], for the sizes. static: the dispatch is that, and otherwise `dynamic`."""
        self._ranks, self._nodes, self._rank, self._static = ranks, nodes, rank, static
        self._experts = torch.zeros(placements.shape, dtype=torch.int64, device=device)
        # A slot gets (its expert's routes + offset) // divisor.
        self._offsets, self._divisors = torch.zeros((2, *placements.shape), dtype=torch.int32, device=device)
        self.slots = self._offsets.new_zeros((len(placements), placements.max() + 1))

    def place(self, layers: np.ndarray, placements: np.ndarray) -> None:
        each = [np.stack(values) for values in zip(*map(self._tables, placements), strict=True)]
        targets = self._experts, self._offsets, self._divisors, self.slots
        for target, values in zip(targets, (placements, *each), strict=True):
            write_layers(target, layers, values)

    def routes(self, by_expert: torch.Tensor) -> torch.Tensor:
        """by_expert: [layers, experts]. Returns [layers, slots]. Under `dynamic`, replicas get even shares."""
        return (by_expert.gather(1, self._experts) + self._offsets) // self._divisors

    def turns(self, placement: np.ndarray) -> np.ndarray:
        """Make one layer's table of placed slots, [experts, turns]."""
        return self._tables(placement)[2][:, None].repeat(TURNS, axis=1) if self._static else rows_in_turn(placement)

    def _tables(self, placement: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """One layer's offsets, divisors and slots."""
        if not self._static:
            replicas = np.bincount(placement)
            slots = slots_of_experts(placement, len(replicas))[np.arange(len(replicas)), self._rank % replicas]
            return replica_numbers(placement), replicas[placement], slots
        slots = static_targets(placement, self._ranks, self._nodes)[self._rank]
        divisors = np.full_like(placement, _NO_SHARE)
        divisors[slots] = 1
        return np.zeros_like(placement), divisors, slots
