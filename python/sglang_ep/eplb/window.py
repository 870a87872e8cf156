"""The routes since the last rebalance, by logical expert, in a size that does not depend on how long that is."""

from concurrent.futures import Future
from functools import partial

import numpy as np

from sglang_ep.eplb.background import RankSum
from sglang_ep.eplb.meter import BalanceMeter, Window

_PARTS = 8


class LoadWindow:
    """The meter's windows are added into a few parts, which still show how the load drifts."""

    def __init__(self, layers: int, experts: int, steps: int, meter: BalanceMeter, rank_sum: RankSum) -> None:
        # Only the thread that sums the counts touches these.
        self._counts = np.zeros((min(_PARTS, steps), layers, experts), np.int64)
        self._steps_each = -(-steps // len(self._counts))
        self._steps, self._meter, self._rank_sum = 0, meter, rank_sum
        meter.listeners.append(self._observe)

    def take(self) -> tuple[Future[np.ndarray], int]:
        """Returns all ranks' [parts, layers, experts], and the steps that they cover; and starts afresh."""
        self._meter.end_window()
        steps, self._steps = self._steps, 0
        return self._rank_sum.afterwards(self._take), steps

    def _observe(self, window: Window) -> None:
        self._rank_sum.afterwards(partial(self._add, self._steps // self._steps_each % len(self._counts), window))
        self._steps += window.steps

    def _add(self, part: int, window: Window) -> None:
        self._counts[part] += window.routes.result()

    def _take(self) -> np.ndarray:
        taken, self._counts = self._counts, np.zeros_like(self._counts)
        return taken
