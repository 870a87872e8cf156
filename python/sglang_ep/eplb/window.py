"""The routes since the last rebalance, by logical expert, in a size that does not depend on how long that is."""

from concurrent.futures import Future

import numpy as np
import torch

from sglang_ep.eplb.background import RankSum

_PARTS = 8


def logical_counts(physical: torch.Tensor, placement: torch.Tensor, columns: int) -> torch.Tensor:
    """physical, placement: [layers, slots], of the same step. Returns [layers, columns]."""
    return physical.new_zeros((len(physical), columns)).scatter_add_(1, placement.long(), physical)


class LoadWindow:
    """Runs of steps are summed into a few parts, which still show how the load drifts."""

    def __init__(self, layers: int, experts: int, steps: int, device: torch.device, rank_sum: RankSum) -> None:
        self._counts = torch.zeros((min(_PARTS, steps), layers, experts), dtype=torch.int64, device=device)
        self._steps_each = -(-steps // len(self._counts))
        self._steps, self._rank_sum = 0, rank_sum

    def add(self, by_expert: torch.Tensor) -> None:
        """by_expert: [layers, experts] this rank's routes in one step."""
        self._counts[self._steps // self._steps_each % len(self._counts)] += by_expert
        self._steps += 1

    def take(self) -> tuple[Future[np.ndarray], int]:
        """Returns all ranks' [parts, layers, experts], and the steps that they cover; and starts afresh."""
        taken = self._rank_sum.submit([self._counts], np.asarray), self._steps
        self._counts.zero_()
        self._steps = 0
        return taken
