"""The routes since the last rebalance, by logical expert, in a size that does not depend on how long that is."""

import torch

_PARTS = 8


def logical_counts(physical: torch.Tensor, placement: torch.Tensor, columns: int) -> torch.Tensor:
    """physical, placement: [layers, slots], of the same step. Returns [layers, columns]."""
    return physical.new_zeros((len(physical), columns)).scatter_add_(1, placement.long(), physical)


class LoadWindow:
    """Runs of steps are summed into a few parts, which still show how the load drifts."""

    def __init__(self, layers: int, experts: int, steps: int, device: torch.device | str) -> None:
        self._counts = torch.zeros((min(_PARTS, steps), layers, experts), dtype=torch.int64, device=device)
        self._steps_each = -(-steps // len(self._counts))
        self._steps = 0

    def add(self, physical: torch.Tensor, placement: torch.Tensor) -> None:
        """One step's counts and the placement that it ran under, each [layers, slots]."""
        part = self._counts[self._steps // self._steps_each % len(self._counts)]
        part.scatter_add_(1, placement.long(), physical.long())
        self._steps += 1

    def take(self) -> tuple[torch.Tensor, int]:
        """Returns this rank's [parts, layers, experts] on the host, and the steps that it covers; and starts afresh."""
        taken = self._counts.to("cpu", copy=True), self._steps
        self._counts.zero_()
        self._steps = 0
        return taken
