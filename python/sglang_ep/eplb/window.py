"""The routes since the last rebalance, by logical expert, in a size that does not depend on how long that is."""

from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from sglang_ep.eplb.steps import Window

if TYPE_CHECKING:
    from sglang_ep.eplb.background import RankSum
    from sglang_ep.eplb.meter import BalanceMeter

_PARTS = 8


class LoadParts:
    """Windows are added into a few parts, which still show how the load drifts."""

    def __init__(self, layers: int, experts: int, steps: int) -> None:
        """steps: those from one `take` to the next."""
        self._counts = np.zeros((min(_PARTS, steps), layers, experts), np.int64)
        self._steps_each, self._steps = -(-steps // len(self._counts)), 0

    def add(self, window: Window) -> None:
        self._counts[self._steps // self._steps_each % len(self._counts)] += window.routes.result()
        self._steps += window.steps

    def take(self) -> tuple[np.ndarray, int]:
        """Returns [parts, layers, experts], and the steps that they cover; and starts afresh."""
        taken = self._counts, self._steps
        self._counts, self._steps = np.zeros_like(self._counts), 0
        return taken


class LoadWindow:
    """`LoadParts` of a meter's windows. Only the thread that sums the counts touches them."""

    def __init__(self, layers: int, experts: int, steps: int, meter: "BalanceMeter", rank_sum: "RankSum") -> None:
        self._parts, self._meter, self._rank_sum = LoadParts(layers, experts, steps), meter, rank_sum
        meter.listeners.append(lambda window: rank_sum.afterwards(partial(self._parts.add, window)))

    def take(self) -> Future[tuple[np.ndarray, int]]:
        self._meter.end_window()
        return self._rank_sum.afterwards(self._parts.take)
