"""What the DP ranks tell one another in each step, and what each then knows.

It travels as further columns of SGLang's own all-gather, which follows the forming of the batches. So a rank forms its
next batch knowing the others' queues as they were a step ago.
"""

import math
import zlib
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from tempfile import gettempdir
from typing import NamedTuple

import numpy as np
import zmq

from sglang_ep.requests.choose import RankState
from sglang_ep.requests.cost import CostFit, StepCost
from sglang_ep.requests.cut import SPANS, Budget, Span, time_limit

# The figures follow about the last hundred prefill steps.
_DECAY = 0.99


class Batch(NamedTuple):
    """The batch that a rank has just formed. prompts, cached: the tokens of the requests that begin in it."""

    tokens: int = 0
    pairs: float = 0
    is_prefill: bool = False
    prompts: int = 0
    cached: int = 0


class Settings(NamedTuple):
    """Only the first rank's count, so that all decide alike. page: of the prefix cache, or 0 if there is none."""

    on: bool
    page: int
    cost: StepCost


# Where each part of a rank's row ends. After the state come whether the rank decodes, and its next batch's spans.
_SETTINGS = 2 + len(StepCost.__match_args__)
_BATCH = _SETTINGS + len(Batch.__match_args__)
_STATE = _BATCH + len(RankState.__match_args__)
WIDTH = _STATE + 1 + 2 * SPANS


def settings_in(rows: np.ndarray) -> Settings:
    """rows: float64 [ranks, WIDTH]."""
    on, page, *cost = rows[0, :_SETTINGS].tolist()
    return Settings(bool(on), int(page), StepCost(*cost))


def states_in(rows: np.ndarray) -> list[RankState]:
    return [RankState(*own) for own in rows[:, _BATCH:_STATE].astype(np.int64).tolist()]


class Exchange:
    """One rank's part. chunk, page: SGLang's, in tokens; with a chunk of 0, nothing is cut.

    fits: it is the first, which times the steps.
    """

    def __init__(self, rank: int, guess: StepCost, chunk: int, page: int, *, fits: bool, mixes: bool = False) -> None:
        """mixes: a rank's prefill batch also has its own requests that decode."""
        self._rank, self.chunk, self._page, self._fits, self._mixes = rank, chunk, page, fits, mixes
        self.fit = CostFit(guess)
        self._rows = np.zeros((1, WIDTH))
        # The tokens and pairs of the last two steps, as far as they were prefills, and when the last one started.
        self._steps: list[np.ndarray] = []
        self._started = 0.0
        # Estimated seconds of waiting and of steps, and the tokens of new prompts and those that were cached.
        self._recent = np.zeros(4)

    def row(
        self, on: bool, has_cache: bool, batch: Batch, state: RankState, decodes: bool, spans: Sequence[Span]
    ) -> np.ndarray:
        """Return what this rank tells the others, float64 [WIDTH]. spans: its next batch, if that is not cut."""
        own = [on, self._page * has_cache, *self.fit.cost, *batch, *state, decodes, *chain(*spans)]
        return np.array(own + [0] * (WIDTH - len(own)), np.float64)

    def gathered(self, rows: np.ndarray, now: float) -> bool:
        """Take all ranks' rows, as a step starts. Returns whether the figures have changed."""
        self._rows = rows
        if not self._fits:
            return False
        if len(self._steps) == 2:
            self.fit.add(self._steps[0], self._steps[1], now - self._started)
        batches = rows[:, _SETTINGS:_BATCH]
        if not batches[:, 2].any():
            self._steps = []
            return False
        self._steps, self._started = [*self._steps[-1:], batches[:, :2]], now
        cost, tokens = self.fit.cost, batches[:, 0]
        own = batches[:, :2] @ (cost.token, cost.pair)
        step = cost.step(own.max(), tokens.max(), tokens.mean())
        self._recent = self._recent * _DECAY + (own.max() - own.mean(), step, *batches[:, 3:].sum(axis=0))
        return True

    def budget(self, own: Sequence[Span]) -> Budget | None:
        """Return the time for this rank's batch, or None if it is not to be cut. own: that batch, uncut."""
        on, _, cost = settings_in(self._rows)
        if not (on and self.chunk):
            return None
        told = self._rows[:, _STATE + 1 :].astype(np.int64).reshape(-1, SPANS, 2).tolist()
        batches: list[Sequence[Span]] = [[(start, tokens) for start, tokens in spans if tokens] for spans in told]
        batches[self._rank] = own
        limit, decoding = time_limit(batches, cost), self._rows[:, _STATE]
        # Requests that decode in this step wait for it. They wait no longer than a prompt's second chunk would take.
        if decoding.sum() > decoding[self._rank] * (not self._mixes):
            limit = min(limit, cost.own(self.chunk, self.chunk))
        return Budget(limit, cost, self.chunk, self._page) if limit < math.inf else None

    def figures(self) -> dict[str, float | None]:
        """Give the share of recent prefill steps that the mean rank waits, by the cost, and that of cached tokens."""
        waiting, seconds, prompts, cached = self._recent.tolist()
        return {
            "attention_wait": waiting / seconds if seconds else None,
            "cached": cached / prompts if prompts else None,
            "timed_steps": self.fit.steps,
            "doubling_context": self.fit.cost.token / self.fit.cost.pair,
        }


# Carry the ranks' latest rows from the first rank, which has them all, to the DP controller on the same host.


def key_of(request_id: str | None) -> int:
    """Return a number by which a rank and the controller can name a request."""
    return zlib.crc32(str(request_id).encode(errors="replace"))


class Reports:
    """One end. Only the latest report is kept, and neither end ever waits. instance: SGLang's id of this launch."""

    def __init__(self, instance: str, *, receives: bool) -> None:
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PULL if receives else zmq.PUSH)
        self._socket.setsockopt(zmq.CONFLATE, 1)
        self._socket.setsockopt(zmq.LINGER, 0)
        self._sent = b""
        address = f"ipc://{Path(gettempdir(), f'sglang-ep-{instance}')}"
        self._socket.bind(address) if receives else self._socket.connect(address)

    def send(self, rows: np.ndarray) -> None:
        """An idle server gathers the same rows over and over, and those are sent once."""
        if (report := rows.tobytes()) != self._sent:
            with suppress(zmq.Again):
                self._socket.send(report, zmq.NOBLOCK)
                self._sent = report

    def receive(self) -> np.ndarray | None:
        """Return the rows, [ranks, WIDTH], or None if there are no new ones."""
        with suppress(zmq.Again):
            return np.frombuffer(self._socket.recv(zmq.NOBLOCK)).reshape(-1, WIDTH)
        return None
