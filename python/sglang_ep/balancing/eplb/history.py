"""The routes that a rebalance is planned from, in a size that does not depend on the time between rebalances."""

from typing import NamedTuple

import numpy as np

from sglang_ep.balancing.windows import LENGTHS, Window

# One interval's windows are added into this many parts, which still show how the load drifts.
_PARTS = 8
# A load that did not repay a rebalance is remembered for this many steps, in this many parts, in case it lasts.
MEMORY_STEPS, _MEMORY_PARTS = 1000, 16


class Part(NamedTuple):
    """Some windows in a row. routes: [layers, experts] those of all but `windows`, which may not be summed yet."""

    steps: int
    routes: np.ndarray
    windows: tuple[Window, ...] = ()

    def plus(self, other: "Part") -> "Part":
        routes, waiting = self.routes + other.routes, []
        for window in (*self.windows, *other.windows):
            if window.routes.done():
                routes += window.routes.result()
            else:
                waiting.append(window)
        return Part(self.steps + other.steps, routes, tuple(waiting))

    def of_layers(self, layers: np.ndarray) -> np.ndarray:
        """Wait for the sums, and return all the routes in these layers. Not for the serving thread."""
        return sum((window.routes.result()[layers] for window in self.windows), self.routes[layers])


class LoadHistory:
    """The load since the last rebalance that was carried out."""

    def __init__(self, layers: int, experts: int, interval: int) -> None:
        self._none = Part(0, np.zeros((layers, experts), np.int64))
        self._interval = interval
        self._earlier: list[Part] = []
        self._latest: tuple[Part, ...] = ()

    def add(self, window: Window) -> None:
        self._latest = _with(self._latest, window, self._none, self._interval)

    def take(self) -> tuple[Part, ...]:
        """Return the parts since the last call, and before them as many earlier ones as are remembered."""
        parts, least = [*self._earlier, *self._latest], len(self._latest)
        while len(parts) > least and sum(part.steps for part in parts) > MEMORY_STEPS:
            del parts[0]
        while len(parts) > _MEMORY_PARTS:
            lengths = np.array([part.steps for part in parts])
            index = int((lengths[:-1] + lengths[1:]).argmin())
            parts[index : index + 2] = [parts[index].plus(parts[index + 1])]
        self._earlier, self._latest = parts, ()
        return tuple(parts) or (self._none,)

    def forget(self) -> None:
        """Drop all that `take` has returned."""
        self._earlier = []


class RecentLoad:
    """About the last interval's load, whichever side has served it.

    length: of all steps since the start, as `LENGTHS` counts them.
    """

    def __init__(self, layers: int, experts: int, interval: int) -> None:
        self._none, self._interval = Part(0, np.zeros((layers, experts), np.int64)), interval
        self.parts: tuple[Part, ...] = ()
        self.length = 0

    @property
    def steps(self) -> int:
        return sum(part.steps for part in self.parts)

    def add(self, window: Window) -> None:
        self.length += window.steps * LENGTHS[window.phase]
        self.parts = _with(self.parts, window, self._none, self._interval)
        while self.steps - self.parts[0].steps >= self._interval:
            self.parts = self.parts[1:]


def windows_of(parts: tuple[Part, ...]) -> list[Window]:
    return [window for part in parts for window in part.windows]


def _with(parts: tuple[Part, ...], window: Window, none: Part, interval: int) -> tuple[Part, ...]:
    """Add a window to the last part, or to a new one if that is full."""
    if not parts or parts[-1].steps * _PARTS >= interval:
        parts = (*parts, none)
    return (*parts[:-1], parts[-1].plus(Part(window.steps, none.routes, (window,))))
