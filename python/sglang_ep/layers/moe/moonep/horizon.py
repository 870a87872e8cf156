"""How many steps a copy can be expected to serve, since it is paid for only once."""

import numpy as np

_LONGEST = 32


class CopyHorizon:
    """An overload that has lasted n steps is expected to last n more.

    Lasting skew therefore gets its copy even when no single step repays it. Noise, which moves from rank to
    rank, does not.
    """

    def __init__(self, ranks: int, tolerance: float) -> None:
        self._streaks = np.zeros(ranks, np.int64)
        self._tolerance = tolerance
        self.steps = 1

    def observe(self, rank_loads: np.ndarray, copied: bool) -> None:
        """rank_loads: [ranks] as computed. A copy changes the picture, so the count starts again after one."""
        total = int(rank_loads.sum())
        if total == 0:
            return
        ceiling = max(total * (1 + self._tolerance), total + len(rank_loads) - 1) / len(rank_loads)
        self._streaks = (self._streaks + 1) * (rank_loads > ceiling) * (not copied)
        self.steps = int(np.clip(self._streaks.max(), 1, _LONGEST))
