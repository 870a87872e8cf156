"""Estimate one phase's speed-up from a trial's steps, with an interval.

Steps are sorted into classes by their size. Within the classes, the logarithm of a step's time is fitted to its side
and its exact size, and a class weighs as much as its steps take. Neighbouring steps share their noise, so the interval
comes from leaving out one pair of blocks at a time.
"""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

LEAST_PAIRS = 4
# A step's numbers: 1, whether it was ours, and the logarithms of its three sizes and of its time.
_ONE, _OURS, _TOKENS, _, _, _TIME = range(_COLUMNS := 6)
# Keeps a size that hardly varies from taking up noise.
_RIDGE = 1e-3


class Step(NamedTuple):
    """tokens: all ranks'. busiest: one rank's, at most. context: the tokens that all requests have in the cache."""

    ours: bool
    seconds: float
    tokens: int
    busiest: int
    context: int


class Estimate:
    """Keeps sums of the steps' numbers and of their products, by pair and class. seconds: that all steps took."""

    def __init__(self) -> None:
        self._pairs: list[dict[tuple[int, int], np.ndarray]] = []
        self._open: list[Step] = []
        self.seconds = 0.0

    def add(self, step: Step) -> None:
        if step.tokens and step.seconds > 0:
            self._open.append(step)

    def end_pair(self) -> None:
        steps, self._open = self._open, []
        self.seconds += sum(step.seconds for step in steps)
        if len({step.ours for step in steps}) < 2:
            return
        by_class = defaultdict(list)
        for ours, seconds, tokens, busiest, context in steps:
            logs = map(math.log, (tokens, busiest, context + tokens, seconds))
            by_class[round(2 * math.log2(tokens)), round(math.log2(busiest))].append((1, ours, *logs))
        self._pairs.append({key: np.transpose(rows) @ rows for key, rows in by_class.items()})

    def result(self) -> dict[str, Any]:
        """Give the speed-up and its 95% interval, or None for each while there are too few steps of like size."""
        keys = sorted({key for pair in self._pairs for key in pair})
        none = np.zeros((_COLUMNS, _COLUMNS))
        sums = np.array([[pair.get(key, none) for key in keys] for pair in self._pairs])
        sums = sums.reshape(len(self._pairs), len(keys), *none.shape)
        total = sums.sum(axis=0)
        shared = (total[:, _ONE, _OURS] > 0) & (total[:, _ONE, _OURS] < total[:, _ONE, _ONE])
        sums, total = sums[:, shared], total[shared]
        sums = sums[sums.any(axis=(1, 2, 3))]
        result: dict[str, Any] = dict.fromkeys(("speed_up", "low", "high"))
        result["steps"] = int(total[:, _ONE, _ONE].sum())
        result |= {"pairs": len(sums), "seconds": self.seconds, "sizes": _by_size(np.array(keys)[shared], total)}
        if (pairs := len(sums)) < LEAST_PAIRS:
            return result
        weights = np.exp(total[:, _ONE, _TIME] / total[:, _ONE, _ONE])
        gain, *others = (_gain(total - left_out, weights) for left_out in (0, *sums))
        reach = float(stdtrit(pairs - 1, 0.975) * math.sqrt((pairs - 1) * np.var(others)))
        if not reach < 1:
            return result
        return result | {"speed_up": math.exp(gain), "low": math.exp(gain - reach), "high": math.exp(gain + reach)}


def _gain(sums: np.ndarray, weights: np.ndarray) -> float:
    """Return the logarithm of the speed-up, or NaN if no class has both sides. sums: [classes, columns, columns]."""
    counts, firsts = sums[:, _ONE, _ONE].round(), sums[:, _ONE]
    centred = sums - firsts[:, :, None] * firsts[:, None] / counts.clip(1)[:, None, None]
    pooled, size = np.tensordot(weights, centred, 1), weights @ counts
    if pooled[_OURS, _OURS] < 1e-9 * size:
        return math.nan
    products = pooled[_OURS:_TIME, _OURS:_TIME] + np.diag([0, 1, 1, 1]) * _RIDGE * size
    return -float(np.linalg.solve(products, pooled[_OURS:_TIME, _TIME])[0])


def _by_size(keys: np.ndarray, sums: np.ndarray) -> list[dict[str, float]]:
    """List each side's typical step for each number of tokens."""
    rows = []
    for size in sorted({key[0] for key in keys.tolist()}):
        both, ours = sums[keys[:, 0] == size].sum(axis=0)[[_ONE, _OURS]]
        sides = {"baseline_ms": both - ours, "on_ms": ours}
        times = {name: 1e3 * math.exp(side[_TIME] / side[_ONE]) for name, side in sides.items()}
        rows.append({"tokens": math.exp(both[_TOKENS] / both[_ONE]), "steps": int(both[_ONE]), **times})
    return rows
