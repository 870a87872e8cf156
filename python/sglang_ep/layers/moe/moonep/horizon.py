"""How many steps a copy can be expected to serve, since it is paid for only once."""

import numpy as np

_LONGEST = 32


class CopyHorizon:
    """An overload that has lasted n steps is expected to last n more.

    Lasting skew therefore gets its copy even when no single step repays it. Noise, which moves from rank to
    rank, does not. Each round of copies that fails to end an overload doubles the wait for the next, so that too
    few slots are not refilled for ever with whichever expert is hottest by chance.
    """

    def __init__(self, ranks: int, tolerance: float) -> None:
        self._streaks = [0] * ranks
        self._patience = 1
        self._tolerance = tolerance

    @property
    def steps(self) -> int:
        return min(max(max(self._streaks) // self._patience, 1), _LONGEST)

    def observe(self, rank_costs: np.ndarray, copied: bool) -> None:
        """rank_costs: [ranks] as computed."""
        costs = rank_costs.tolist()
        if not any(costs):
            return
        ceiling = max(sum(costs) * (1 + self._tolerance), sum(costs) + len(costs) - 1) / len(costs)
        if max(costs) <= ceiling:
            self._patience = 1
        elif copied:
            self._patience = min(2 * self._patience, _LONGEST)
        self._streaks = [
            streak + 1 if cost > ceiling and not copied else 0
            for streak, cost in zip(self._streaks, costs, strict=True)
        ]
