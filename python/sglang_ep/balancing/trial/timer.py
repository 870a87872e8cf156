"""Time every step of a trial and the tokens that it gives its clients, and bring them to the first rank's results."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from sglang_ep.balancing.ranks import RankSum
from sglang_ep.balancing.tables import to_device
from sglang_ep.balancing.trial.results import BINS, LATENCIES, SIDES, Step, TrialResults, add_latency
from sglang_ep.config import ON
from sglang_ep.kernels.clock import Stamp

# The ranks' times are brought together after so many steps.
_STEPS_A_SUM = 256


class BatchLoad(NamedTuple):
    """One rank's part of the fields of the same names of `Step`."""

    tokens: int = 0
    pairs: int = 0
    cached_tokens: int = 0
    cached_pairs: int = 0
    queued: bool = False


class _Kind(NamedTuple):
    """followed: the next step came with no idle time between, so that the scheduler's time until then is this one's."""

    phase: str
    side: str
    measured: bool
    followed: bool = True


class TrialTimer:
    """One trial's. Every rank makes the same calls. results: None but on the first rank."""

    def __init__(self, results: TrialResults | None, stamp: Stamp, rank_sum: RankSum, device: torch.device) -> None:
        self.results, self._stamp, self._rank_sum = results, stamp, rank_sum
        # The device's clock at each step's start and end, and at the start of the step after the last.
        self._times = torch.zeros((_STEPS_A_SUM + 1, 2), dtype=torch.int64, device=device)
        self._kinds: list[_Kind] = []
        # None until the scheduler has described the step.
        self._loads: list[BatchLoad | None] = []
        self._latencies = np.zeros((len(SIDES), len(LATENCIES), BINS + 1))

    def before_step(self, phase: str, side: str, measured: bool) -> None:
        if len(self._kinds) == _STEPS_A_SUM:
            self._send()
        self._stamp(self._times.view(-1), 2 * len(self._kinds), 1)
        self._kinds.append(_Kind(phase, side, measured))
        self._loads.append(None)

    def after_step(self) -> None:
        self._stamp(self._times.view(-1), 2 * len(self._kinds) - 1, 1)

    def describe(self, load: BatchLoad) -> None:
        """Take this rank's part of the step that has just been launched. A batch that ran no step is ignored."""
        if self._loads and self._loads[-1] is None:
            self._loads[-1] = load

    def leave_out(self) -> None:
        """Count the last step for neither side."""
        if self._kinds:
            self._kinds[-1] = self._kinds[-1]._replace(measured=False)

    def idle(self) -> None:
        if self._kinds:
            self._kinds[-1] = self._kinds[-1]._replace(followed=False)

    def gave_tokens(self, first: bool, seconds: float, tokens: int) -> None:
        """Take note that a request has waited so long for its first token, or since its last for some more."""
        if self._kinds and (kind := self._kinds[-1]).measured:
            add_latency(self._latencies[SIDES.index(kind.side), int(not first)], seconds / tokens, tokens)

    def end_pair(self) -> None:
        self._send()
        ended = self.results.end_pair if self.results else lambda _: None
        self._rank_sum.submit([torch.from_numpy(self._latencies)], ended)
        self._latencies.fill(0)

    def _send(self) -> None:
        """Call it as a step starts."""
        if steps := len(self._kinds):
            self._stamp(self._times.view(-1), 2 * steps, 1)
            loads = to_device(np.array([load or BatchLoad() for load in self._loads], np.int64), self._times.device)
            starts, ends = self._times[: steps + 1].T
            own = torch.column_stack((ends[:-1] - starts[:-1], starts.diff(), loads))
            self._rank_sum.gather(own, partial(self._gathered, self._kinds))
            self._times.zero_()
            self._kinds, self._loads = [], []

    def _gathered(self, kinds: list[_Kind], every: np.ndarray) -> None:
        """every: [ranks, steps, 2 + BatchLoad's fields], beginning with the nanoseconds to its end and to the next."""
        assert self.results
        for kind, (to_end, to_next, *sizes, queued) in zip(kinds, every.sum(axis=0).tolist(), strict=True):
            seconds, side = (to_next if kind.followed else to_end) / len(every) / 1e9, (kind.phase, kind.side == ON)
            self.results.add(Step(*side, seconds, *sizes)._replace(queued=bool(queued), measured=kind.measured))
