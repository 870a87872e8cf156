"""How a placement fares on a load, step by step, in little memory."""

from dataclasses import dataclass

import numpy as np

from sglang_ep.planning.metrics import rank_loads

_COUNTS_AT_ONCE = 2**20


@dataclass(frozen=True)
class Score:
    """The ranks' loads under one placement.

    mean, peak: [steps, layers] the mean and the busiest rank's routes. by_rank: [layers, ranks] over all steps.
    """

    mean: np.ndarray
    peak: np.ndarray
    by_rank: np.ndarray

    @classmethod
    def of(cls, steps: np.ndarray, placement: np.ndarray, ranks: int) -> "Score":
        """Score a placement on some steps. steps: [steps, layers, experts]; placement: [layers, slots]."""
        means, peaks, by_rank = [], [], np.zeros((len(placement), ranks))
        size = max(_COUNTS_AT_ONCE // placement.size, 1)
        for start in range(0, len(steps), size):
            loads = rank_loads(steps[start : start + size], placement, ranks)
            means.append(loads.mean(axis=2))
            peaks.append(loads.max(axis=2))
            by_rank += loads.sum(axis=0)
        return cls(np.concatenate(means), np.concatenate(peaks), by_rank)

    @property
    def balancedness(self) -> float:
        return float(self.mean.sum() / self.peak.sum())

    def along(self, axis: str) -> np.ndarray:
        """The balancedness of each "step" or of each "layer"; 1 where there is no load."""
        mean, peak = (part.sum(axis=int(axis == "step")) for part in (self.mean, self.peak))
        return np.divide(mean, peak, out=np.ones_like(mean), where=peak > 0)
