"""A rank's timers, as the controller and the step use them."""

from collections.abc import Callable
from functools import partial

import torch

from sglang_ep.balancing.balancer import StepCounts
from sglang_ep.balancing.ranks import RankSum
from sglang_ep.balancing.telemetry.times import TimeFigures
from sglang_ep.balancing.timing.step_times import StepTimes
from sglang_ep.balancing.timing.timer import StepTimer
from sglang_ep.balancing.trial.results import TrialResults
from sglang_ep.balancing.trial.schedule import COUNTING, MEASURING
from sglang_ep.balancing.trial.timer import TrialTimer
from sglang_ep.kernels.clock import Stamp
from sglang_ep.planning.cost.measured import Measured


class RankTimes:
    """The controller's `Times` on a server. steps: times a sample of them. trial: the timer of one that runs."""

    def __init__(
        self, steps: StepTimer, stamp: Stamp, rank_sum: RankSum, device: torch.device, figures: TimeFigures
    ) -> None:
        self.steps, self._rank_sum, self._figures = steps, rank_sum, figures
        self._new_timer = partial(TrialTimer, stamp=stamp, rank_sum=rank_sum, device=device)
        self.trial: TrialTimer | None = None
        self._side: str | None = None

    def before_step(self, phase: str, side: str, stage: str | None, tokens: int) -> None:
        """stage: the trial's, if one runs. tokens: those that this rank will route."""
        # So that a trial on a new server plans with measured costs.
        self.steps.before_step(phase, tokens, always=stage == COUNTING)
        self._side, self.trial = side if stage == MEASURING else None, self.trial if stage else None
        if self.trial:
            self.trial.before_step(phase, side, stage == MEASURING)

    def after_step(self, counts: StepCounts | None) -> None:
        if self.trial:
            self.trial.after_step()
        self.steps.after_step(counts, partial(self._timed, self.trial.results if self.trial else None, self._side))

    def take_fit(self) -> Callable[[Measured], Measured] | None:
        return self.steps.take_fit()

    def begin_trial(self, number: int, balances_requests: bool) -> None:
        self.trial = self._new_timer(TrialResults(number, balances_requests) if self._rank_sum.is_first else None)
        self._publish()

    def end_pair(self) -> None:
        assert self.trial
        self.trial.end_pair()
        self._publish()

    def is_sure(self) -> bool:
        return bool(self.trial and self.trial.results and self.trial.results.figures["sure"])

    def _publish(self) -> None:
        if self.trial and (results := self.trial.results):
            self._rank_sum.afterwards(lambda: self._figures.tried(results.figures))

    def _timed(self, results: TrialResults | None, side: str | None, step: StepTimes) -> None:
        self._figures.timed(step)
        if results and side:
            results.add_parts(side, step)
