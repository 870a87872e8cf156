"""Windows: runs of steps of one phase, whose routes are summed over the ranks. Every plan is made from them."""

from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

PREFILL, DECODE = PHASES = ("prefill", "decode")
# Decode's windows double from this many steps, so that a new server soon has figures and a table.
FIRST_WINDOW = 4
# They grow to the first length, or only to the second if the prefetch slots must follow them.
LONGEST_WINDOW, WINDOW_FOR_SLOTS = 32, 8
# Where ranks must agree on a length of time, they count steps, and a prefill as so many.
LENGTHS = {PREFILL: 8, DECODE: 1}


class Window(NamedTuple):
    """Some steps of one phase. routes: [layers, experts] all ranks', once they have been summed."""

    phase: str
    steps: int
    routes: Future[np.ndarray]

    def routes_a_step(self, layers: np.ndarray) -> np.ndarray:
        """Wait for the sum, and return these layers' mean step, [layers, experts]. Not for the serving thread."""
        return self.routes.result()[layers] / self.steps


def summed(routes: np.ndarray) -> Future[np.ndarray]:
    """Wrap routes that need no summing over ranks, for a `Window`."""
    future: Future[np.ndarray] = Future()
    future.set_result(routes)
    return future
