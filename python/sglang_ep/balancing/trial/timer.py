"""Time every step that a trial measures, and hand the times to its results."""

from functools import partial

import numpy as np
import torch

from sglang_ep.balancing.ranks import RankSum
from sglang_ep.balancing.tables import to_device
from sglang_ep.balancing.trial.estimate import Step
from sglang_ep.balancing.trial.results import TrialResults
from sglang_ep.config import ON
from sglang_ep.kernels.clock import Stamp

# The ranks' times are brought together after so many steps.
_STEPS_A_SUM = 256


class TrialTimer:
    """One trial's. Every rank makes the same calls. results: None but on the first rank."""

    def __init__(self, results: TrialResults | None, stamp: Stamp, rank_sum: RankSum, device: torch.device) -> None:
        self.results, self._stamp, self._rank_sum = results, stamp, rank_sum
        self._times = torch.zeros(_STEPS_A_SUM, dtype=torch.int64, device=device)
        # For each step: its phase and side, or None if it is left out. And this rank's tokens and context.
        self._kinds: list[tuple[str, str] | None] = []
        self._sizes: list[tuple[int, int]] = []
        self._running = False

    def before_step(self, phase: str, side: str, size: tuple[int, int]) -> None:
        self._stamp(self._times, len(self._kinds), -1)
        self._kinds.append((phase, side))
        self._sizes.append(size)
        self._running = True

    def leave_out(self) -> None:
        """Do not count the step that is running."""
        if self._running:
            self._kinds[-1] = None

    def after_step(self) -> None:
        if self._running:
            self._stamp(self._times, len(self._kinds) - 1, 1)
            self._running = False
            if len(self._kinds) == _STEPS_A_SUM:
                self._send()

    def end_pair(self) -> None:
        self._send()
        if self.results:
            self._rank_sum.afterwards(self.results.end_pair)

    def _send(self) -> None:
        if self._kinds:
            sizes = to_device(np.array(self._sizes, np.int64), self._times.device)
            own = torch.column_stack((self._times[: len(sizes)], sizes))
            self._rank_sum.gather(own, partial(self._gathered, self._kinds))
            self._times.zero_()
            self._kinds, self._sizes = [], []

    def _gathered(self, kinds: list[tuple[str, str] | None], every: np.ndarray) -> None:
        """every: [ranks, steps, 3]. A step lasts until its slowest rank has ended it."""
        assert self.results
        times, tokens, context = every.T
        for kind, time, own, cached in zip(kinds, times, tokens, context, strict=True):
            if kind:
                sizes = int(own.sum()), int(own.max()), int(cached.sum())
                self.results.add(kind[0], Step(kind[1] == ON, time.max() / 1e9, *sizes))
