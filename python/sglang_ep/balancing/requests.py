"""An operator's requests, which every rank obeys at the same step."""

import time
from dataclasses import dataclass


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
