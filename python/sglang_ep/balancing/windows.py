"""What plans are made from: windows of steps, whose routes are summed over the ranks, and a sample of the tokens."""

from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from sglang_ep.planning.loads import SAMPLED_TOKENS

# The kinds of plan that are made off the serving thread.
SLOTS, TABLE, PLACEMENT, WATCH, SGLANGS, COSTS = PLANS = ("slots", "table", "placement", "watch", "baseline", "costs")
PREFILL, DECODE = PHASES = ("prefill", "decode")
# Decode's windows double from this many steps, so that a new server soon has figures and a table.
FIRST_WINDOW = 4
# They grow to the first length, or only to the second if the prefetch slots must follow them.
LONGEST_WINDOW, WINDOW_FOR_SLOTS = 32, 8
# Where ranks must agree on a length of time, they count steps, and a prefill as so many.
LENGTHS = {PREFILL: 8, DECODE: 1}

_LEAST_SAMPLED = 64
# A sampled token is expected to be replaced within this many of a rank's tokens, however old the sample is.
_LONGEST_PERIOD = 2**22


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


class SampleSchedule:
    """Says at each step how sparsely a rank samples, so that all tokens since `restart` are as likely to be kept.

    rows: the tokens that a rank keeps of each layer.
    """

    def __init__(self, ranks: int) -> None:
        self.rows = max(power_of_two(-(-SAMPLED_TOKENS // ranks)), _LEAST_SAMPLED)
        self._position = self._seen = 0

    def advance(self, tokens: int) -> tuple[int, int]:
        """Count a step's tokens. Returns those before it, and the period: `rows` of that many tokens are kept."""
        position = self._position
        self._position, self._seen = position + tokens, self._seen + tokens
        return position, power_of_two(max(min(self._seen, _LONGEST_PERIOD), tokens, self.rows))

    def restart(self) -> None:
        """Let the next tokens replace the sample, which stays until they have."""
        self._seen = 0


def power_of_two(least: int) -> int:
    return least and 1 << (least - 1).bit_length()
