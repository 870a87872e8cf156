"""Notice when the placement no longer suits the traffic, from the counts alone."""

import logging
from collections import deque
from functools import partial
from typing import NamedTuple

import numpy as np

from sglang_ep.balancing.planner import PendingPlan, Planner
from sglang_ep.balancing.windows import LENGTHS, WATCH, Window
from sglang_ep.planning.placement.rebalance import RebalancePolicy

logger = logging.getLogger(__name__)

# The windows are scored after this many steps, as `LENGTHS` counts them.
_PERIOD = 64
# A step loses time if its busiest ranks have this part of the mean load more than was expected. Each alarm that leads
# to no move doubles it, so that traffic which only varies is not planned for again and again.
_MARGIN, _WIDEST_MARGIN = 0.02, 0.16
# A rebalance is expected to replace this part of a rank's experts.
_USUALLY_MOVED = 1 / 8
_KEPT_WINDOWS = 32


class Alarm(NamedTuple):
    """windows: the latest since the loss began. behind: the baseline's placement would have done better."""

    windows: tuple[Window, ...]
    behind: bool


def score(policy: RebalancePolicy, steps: np.ndarray, ours: np.ndarray, baseline: np.ndarray | None) -> np.ndarray:
    """Return the routes of the mean rank, of our busiest and of the baseline's, [layers, steps, 3].

    steps: [steps, layers, experts]. ours, baseline: the placements, [layers, slots].
    """
    peaks = policy.rough_peaks(steps, ours)
    theirs = peaks if baseline is None else policy.rough_peaks(steps, baseline, ours=False)
    return np.dstack((steps.sum(axis=2) / policy.ranks, peaks, theirs)).swapaxes(0, 1)


class Watch:
    """Adds up the time that the placement has lost: against what its plan expected, and against the baseline's."""

    def __init__(self, planner: Planner) -> None:
        self._planner, self._margin = planner, _MARGIN
        # By how much our busiest rank may pass the mean one and the baseline's busiest, over the mean one's routes.
        self._expected = np.zeros(2)
        self._losing: deque[Window] = deque(maxlen=_KEPT_WINDOWS)
        self.restart()

    def restart(self) -> None:
        self._new: list[Window] = []
        self._pending: tuple[PendingPlan, list[Window]] | None = None
        self._lost = np.zeros(2)
        self._losing.clear()

    def expect(self, scores: np.ndarray, *, false_alarm: bool) -> None:
        """Take a plan's result as the usual. scores: from `score`, for the steps that it was planned from.

        A plan may be behind the baseline's balance on purpose, to save crossings.
        """
        mean, ours, theirs = scores.sum(axis=(0, 1))
        self._expected = np.array([ours - mean, max(ours - theirs, 0)]) / max(mean, 1)
        self._margin = min(2 * self._margin, _WIDEST_MARGIN) if false_alarm else max(self._margin / 2, _MARGIN)

    def observe(self, window: Window) -> None:
        self._new = [*self._new[1 - _KEPT_WINDOWS :], window]

    def after_step(self, policy: RebalancePolicy, ours: np.ndarray, baseline: np.ndarray | None) -> Alarm | None:
        """Have new windows scored. Returns an alarm if the loss would have paid for a rebalance, or we are behind."""
        if self._pending and self._pending[0].ready:
            (plan, windows), self._pending = self._pending, None
            if plan.fault:
                logger.error("The last steps' balance was not scored: %s", plan.fault)
                return None
            scores = plan.arrays[0]
            moves = scores[..., 0].any(axis=1).sum() * max(_USUALLY_MOVED * ours.shape[1] / policy.ranks, 1)
            return self._add(windows, scores.sum(axis=0), moves * policy.move_cost)
        if not self._pending and sum(window.steps * LENGTHS[window.phase] for window in self._new) >= _PERIOD:
            windows, self._new = self._new, []
            job = partial(_score_layers, policy, windows, ours.copy(), baseline)
            self._pending = self._planner.start(WATCH, job, windows), windows
        return None

    def _add(self, windows: list[Window], scores: np.ndarray, cost: float) -> Alarm | None:
        """scores: [windows, 3], over all layers. cost: of a rebalance, in routes."""
        for window, (mean, ours, theirs) in zip(windows, scores.tolist(), strict=True):
            allowed = np.array([mean, theirs]) + mean * (self._expected + self._margin)
            self._lost = np.maximum(self._lost + ours - allowed, 0)
            self._losing.append(window) if self._lost.any() else self._losing.clear()
        lost, behind = self._lost - self._margin * scores[:, 0].sum()
        if lost <= cost and behind <= 0:
            return None
        alarm = Alarm((*self._losing, *self._new), bool(behind > 0))
        self.restart()
        return alarm


def _score_layers(
    policy: RebalancePolicy, windows: list[Window], ours: np.ndarray, baseline: np.ndarray | None, layers: np.ndarray
) -> tuple[np.ndarray]:
    steps = np.stack([window.routes.result()[layers] for window in windows])
    return (score(policy, steps, ours[layers], None if baseline is None else baseline[layers]),)
