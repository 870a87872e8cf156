"""Fit the cost of a step to the times between a scheduler's steps."""

from collections import deque

import numpy as np

from sglang_ep.requests.cost import StepCost

_KEPT_STEPS, _ROUNDS = 256, 3
# A fit takes the scheduler a millisecond or two, so fits are further apart once that many steps have been timed.
_STEPS_AN_EARLY_FIT, _STEPS_A_FIT = 16, 64
# A step's time is expected within this share of the model's, and each ratio within a factor of e of the first guess.
_NOISE = 0.05
# Steps have a least time, that of their launches, if some took this much longer than their tokens account for.
_LAUNCH_BOUND = 1.25


class CostFit:
    """cost: the latest. steps: those that have been timed."""

    def __init__(self, guess: StepCost) -> None:
        self.cost, self.steps, self._guess = guess, 0, np.log(guess[:5])
        self._timed: deque[tuple[np.ndarray, np.ndarray, float]] = deque(maxlen=_KEPT_STEPS)

    def add(self, earlier: np.ndarray, latest: np.ndarray, seconds: float) -> None:
        """Take the time from the start of the latest step to that of the next.

        earlier, latest: [ranks, 2] each rank's tokens and pairs, in two steps that ran one after the other.
        """
        self._timed.append((earlier, latest, seconds))
        self.steps += 1
        if self.steps % (_STEPS_AN_EARLY_FIT if self.steps < _KEPT_STEPS else _STEPS_A_FIT) == 0:
            *steps, times = (np.array(column, float) for column in zip(*self._timed, strict=True))
            # Under the overlap scheduler the host waits for the earlier step, unless a layer of the latest holds it.
            self.cost = min((self._fit(each, times) for each in steps), key=lambda fit: fit[0])[1]

    def _fit(self, steps: np.ndarray, times: np.ndarray) -> tuple[float, StepCost]:
        """Return the mean error and the cost. The parts are fitted by their logarithms, and so stay above zero.

        steps: [steps, ranks, 2].
        """
        quickest, logs = np.quantile(times, 0.02), np.log(self.cost[:5])
        # Only the ratios are held to the guess.
        prior = np.eye(5) - 1 / 5
        for _ in range(_ROUNDS):
            parts = _counts(steps, np.exp(logs)) * np.exp(logs)
            errors = np.log(times / parts.sum(axis=1))
            # A step whose tokens need less than the quickest took may have waited for its launches.
            telling = parts.sum(axis=1) * np.exp(np.median(errors[times >= np.median(times)])) > 0.9 * quickest
            telling |= times > _LAUNCH_BOUND * quickest
            scale = np.median(errors[telling])
            # One that a rebalance or the compiler has held up counts for little.
            weights = telling / (_NOISE**2 + (errors - scale) ** 2)
            slopes = parts / parts.sum(axis=1, keepdims=True)
            weighted, pull = slopes.T * weights, prior @ (self._guess - logs)
            change = np.linalg.solve(weighted @ slopes + prior, weighted @ (errors - scale) + pull)
            logs = logs + scale + change.clip(-1, 1)
        forecast = _counts(steps, np.exp(logs)) @ np.exp(logs)
        least = quickest if quickest > _LAUNCH_BOUND * forecast.min() else min(self.cost.least, quickest)
        error = np.abs(np.log(times / np.maximum(forecast, least))).clip(max=1).mean()
        return float(error), StepCost(*np.exp(logs).tolist())._replace(least=float(least))


def _counts(steps: np.ndarray, cost: np.ndarray) -> np.ndarray:
    """Return what each part of the cost is paid for, [steps, 5]."""
    slowest = steps[np.arange(len(steps)), (steps @ cost[1:3]).argmax(axis=1)]
    return np.column_stack((np.ones(len(steps)), slowest, steps[..., 0].max(axis=1), steps[..., 0].mean(axis=1)))
