"""The routes that a rebalance is planned from, in a size that does not depend on the time between rebalances."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sglang_ep.balancing.windows import LENGTHS, Window
from sglang_ep.planning.loads import judging, with_totals

_MOST_PARTS = 32
# A load that did not repay a rebalance is remembered for this many steps, in case it lasts.
MEMORY_STEPS = 1000


class Part(NamedTuple):
    """Some windows in a row.

    example: one of them, since a sum hides how steps differ. routes: [layers, experts] the sum of all but `windows`,
    which may not have been summed over the ranks yet.
    """

    steps: int
    example: Window
    routes: np.ndarray
    windows: tuple[Window, ...]

    def plus(self, other: "Part") -> "Part":
        routes, waiting = self.routes + other.routes, []
        for window in (*self.windows, *other.windows):
            if window.routes.done():
                routes += window.routes.result()
            else:
                waiting.append(window)
        example = max(self.example, other.example, key=lambda window: LENGTHS[window.phase])
        return Part(self.steps + other.steps, example, routes, tuple(waiting))

    def of_layers(self, layers: np.ndarray) -> np.ndarray:
        """Wait for the sums, and return all the routes in these layers. Not for the serving thread."""
        return sum((window.routes.result()[layers] for window in self.windows), self.routes[layers])


class LoadHistory:
    """The load of at least the last `memory` steps, in parts of about equal length.

    length: of all the steps that it has been given, as `LENGTHS` counts them.
    """

    def __init__(self, layers: int, experts: int, memory: int) -> None:
        self._none, self._memory = np.zeros((layers, experts), np.int64), memory
        self.parts: tuple[Part, ...] = ()
        self.steps = self.length = 0

    def add(self, window: Window) -> None:
        parts = [*self.parts, Part(window.steps, window, self._none, (window,))]
        self.steps, self.length = self.steps + window.steps, self.length + window.steps * LENGTHS[window.phase]
        while self.steps - parts[0].steps >= self._memory:
            self.steps -= parts.pop(0).steps
        if len(parts) > _MOST_PARTS:
            index = int(np.argmin([first.steps + second.steps for first, second in pairwise(parts)]))
            parts[index : index + 2] = [parts[index].plus(parts[index + 1])]
        self.parts = tuple(parts)

    def forget(self) -> None:
        self.parts, self.steps = (), 0


def windows_of(parts: Sequence[Part]) -> list[Window]:
    return [window for part in parts for window in part.windows]


def steps_of(parts: Sequence[Part], layers: np.ndarray) -> np.ndarray:
    """Return the parts' examples, scaled to all their routes, [parts, layers, experts]. Not for the serving thread."""
    steps = np.stack([part.example.routes.result()[layers] * part.steps / part.example.steps for part in parts])
    sums, judges = np.stack([part.of_layers(layers) for part in parts]), judging(len(parts))
    # Each half has its own totals, so that the one that judges a plan has had no part in it.
    for half in (judges, ~judges):
        steps[half] = with_totals(steps[half], sums[half].sum(axis=0))
    return np.asarray(steps)
