"""What the controller drives and is asked for: its device, its messages, and an operator's requests."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from sglang_ep.planning.cost.measured import Measured
from sglang_ep.planning.cost.model import Costs

# What the controller drives. A server implements these with torch, and a replay with NumPy.


# By layer, a list of copies as `planning/transfers.py` has them.
Transfers = dict[int, np.ndarray]
# By layer, all ranks' sampled tokens, [tokens, top_k] with -1 for none. A rank gets only the layers that it plans.
Sample = Future[dict[int, np.ndarray]]
# SGLang's own EPLB algorithm: from a load, [parts, layers, experts], to a placement, [layers, slots].
PlanBaseline = Callable[[np.ndarray], np.ndarray]


class Device(Protocol):
    """Where routes are counted and weights are kept. Every rank gets the same calls, between two steps."""

    def count(self, phase: str) -> None:
        """Add the step that has just run to that phase's window."""

    def close_window(self, phase: str) -> Future[np.ndarray]:
        """Start summing that window over the ranks, into [layers, experts], and open the next."""

    def take_sample(self, restart: bool) -> Sample:
        """Start exchanging the sampled tokens. restart: the next sample is to be of the tokens from now on."""

    def fill_slots(self, copies: Transfers) -> None:
        """Copy experts into prefetch slots. The next step may use them."""

    def stage(self, moves: Transfers) -> None:
        """Bring experts to the ranks of their new homes, and keep them aside."""

    def switch(self, layers: np.ndarray, placements: np.ndarray) -> None:
        """Write these layers' staged experts into their new homes. placements: [layers, slots]."""

    def discard_staged(self) -> None: ...

    def mode_changed(self, mode: str) -> None:
        """mode: TRIAL while one runs."""

    def baseline_changed(self, placements: np.ndarray) -> None:
        """Take note of the placement that SGLang's EPLB would have by now, [layers, slots]."""

    def costs_changed(self, costs: Costs) -> None: ...

    def weights_updated(self) -> None:
        """Take note that every rank has new weights, and that the prefetch slots have been emptied."""


class Times(Protocol):
    """What the device has timed. Every rank gets the same calls."""

    def take_fit(self) -> Callable[[Measured], Measured] | None:
        """Return what fits the costs anew, off the serving thread, if enough steps have been timed since the last."""

    def begin_trial(self, number: int, balances_requests: bool) -> None: ...

    def end_pair(self) -> None:
        """Take note that a trial has run one more block on each side."""

    def is_sure(self) -> bool:
        """Say whether the trial has learnt enough. One rank may know that before the others."""


class Share(NamedTuple):
    """One rank's part of a plan.

    arrays: each has a row for each of its layers. seconds: how long planning took.
    fault: why there are no arrays. overdue: the fault is that `seconds` were not enough.
    """

    arrays: tuple[np.ndarray, ...]
    seconds: float
    fault: str = ""
    overdue: bool = False


class Shares(Protocol):
    """Every rank's share of one plan, in order, once it has reached this rank."""

    def done(self) -> bool: ...

    def result(self) -> Sequence[Share]: ...


class Messages(Protocol):
    """How the ranks' controllers talk to one another. Every rank makes the same calls, and none of them waits."""

    def vote(self, values: Sequence[int]) -> Callable[[], Sequence[int]]:
        """Post this rank's values. Returns a function that gives the highest of each over the ranks."""

    def plan(self, job: str, shares: Sequence[Callable[[], Share]]) -> Shares:
        """Have the n-th rank run the n-th share, off the serving thread, and send the result to all."""


class LaggedVote:
    """A vote that is posted in one step and read in the next, so that no rank waits for it."""

    def __init__(self, post: Callable[[Sequence[int]], Callable[[], Sequence[int]]]) -> None:
        """post: as `Messages.vote`."""
        self._post = post
        self._read: Callable[[], Sequence[int]] | None = None

    def post(self, values: Sequence[int]) -> None:
        self._read = self._post(values)

    def result(self) -> Sequence[int]:
        """Return the highest of each value that was last posted, over the ranks; or nothing before the first."""
        return self._read() if self._read else ()


# An operator's requests, which every rank obeys at the same step.


@dataclass
class TrialRequest:
    """number: counted from 1. deadline: by this rank's own clock. ended: or this rank has been told to end it."""

    number: int
    deadline: float
    ended: bool = False

    @property
    def running(self) -> bool:
        """An idle server has no step in which to end it, so this goes by the clock too."""
        return not self.ended and time.monotonic() < self.deadline


class Requests:
    """They reach all ranks in the same order, though not always between the same two steps.

    mode, trial: the last that this rank has heard of. heard: how many requests it has.
    """

    def __init__(self, mode: str) -> None:
        self.mode, self.heard = mode, 0
        self.trial: TrialRequest | None = None
        self._waiting: list[str | TrialRequest] = []

    def ask_mode(self, mode: str) -> None:
        self.end_trial()
        self.mode = mode
        self._add(mode)

    def ask_trial(self, seconds: float) -> None:
        self.end_trial()
        self.trial = TrialRequest(self.trial.number + 1 if self.trial else 1, time.monotonic() + seconds)
        self._add(self.trial)

    def end_trial(self) -> None:
        if self.trial:
            self.trial.ended = True

    def take(self, heard_by_all: int) -> tuple[str | None, TrialRequest | None]:
        """Return the last mode among the new requests that every rank has, and the trial if one came after it."""
        count = heard_by_all - (self.heard - len(self._waiting))
        taken, self._waiting = self._waiting[:count], self._waiting[count:]
        modes = [request for request in taken if isinstance(request, str)]
        return modes[-1] if modes else None, taken[-1] if taken and isinstance(taken[-1], TrialRequest) else None

    def _add(self, request: str | TrialRequest) -> None:
        self._waiting.append(request)
        self.heard += 1
