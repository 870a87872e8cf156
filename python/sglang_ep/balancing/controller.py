"""The controller: it owns the mode and the phase, and decides at which step anything is summed, planned or copied.

It imports neither torch nor SGLang. A server drives one on each rank, and `simulate` drives one with
replayed routes. Its decisions depend only on the windows, the costs, and the step at which each plan is ready.
"""

import logging
from functools import partial

import numpy as np

from sglang_ep.balancing.decode_tables import DecodeTables
from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.eplb.schedule import EplbSchedule
from sglang_ep.balancing.holdings import Holdings, LogicalIds
from sglang_ep.balancing.interfaces import Device, LaggedVote, Messages, PlanBaseline, Requests, Times, TrialRequest
from sglang_ep.balancing.moonep.ahead import SlotsAhead
from sglang_ep.balancing.observer import Observer
from sglang_ep.balancing.planner import PendingPlan, Planner
from sglang_ep.balancing.trial import Trial
from sglang_ep.balancing.windows import (
    COSTS,
    DECODE,
    FIRST_WINDOW,
    LONGEST_WINDOW,
    PHASES,
    PLACEMENT,
    PREFILL,
    SLOTS,
    TABLE,
    WINDOW_FOR_SLOTS,
    Window,
)
from sglang_ep.config import BASELINE, OFF, ON, TRIAL
from sglang_ep.planning.cost.measured import Measured

logger = logging.getLogger(__name__)


class Controller:
    """Decides what a rank does between steps.

    Every rank calls its own before and after the same steps, and all then hold the same experts in the same rows.

    mode: the one in effect, since the step `since`, counted from 0.
    serving: ON, BASELINE or OFF. It follows the mode, or else the `trial` that is running.
    phase: of the step that is running, which is a prefill if any rank has one. None between steps.
    """

    def __init__(
        self,
        deployment: Deployment,
        holdings: Holdings,
        device: Device,
        ranks: Messages,
        observer: Observer,
        plan_baseline: PlanBaseline | None = None,
        times: Times | None = None,
    ) -> None:
        """A replay may do without the last two, and then has no baseline's placement, measured costs or trial."""
        self.deployment, self.holdings = deployment, holdings
        self._device, self._ranks, self._observer, self._times = device, ranks, observer, times
        self.mode, self.serving, self.requests = deployment.config.ep_mode, OFF, Requests(deployment.config.ep_mode)
        self.trial: Trial | None = None
        self._before_trial = holdings.placements
        self.phase: str | None = None
        self.steps = self.since = 0

        self._planner = planner = Planner(ranks, observer, deployment.ranks, len(holdings.held))
        jobs = deployment.jobs(holdings.has_replicas)
        # The rebalancer's sample is of its whole interval, so the slots do not restart it.
        sample = partial(device.take_sample, restart=PLACEMENT not in jobs)
        self.slots = SlotsAhead(deployment, holdings, planner, sample) if SLOTS in jobs else None
        self.tables = DecodeTables(holdings, planner, deployment.costs) if TABLE in jobs else None
        parts = deployment, holdings, planner, device, observer
        self.eplb = EplbSchedule(*parts, plan_baseline) if PLACEMENT in jobs else None
        self._costs = CostFitter(planner, times) if times else None

        # The steps in each phase's open window, and those at which it closes.
        self._open = dict.fromkeys(PHASES, 0)
        self._window = {PREFILL: 1, DECODE: 1 if deployment.plans_decode else FIRST_WINDOW}
        # The weight updates that this rank has had, and those that all have had.
        self._updates = self._shared_updates = 0
        self._vote = LaggedVote(ranks.vote)
        self._mixed_weights = False

    def start(self) -> None:
        """Enter the launch's mode. Call it once the device can be told of that."""
        self._enter_mode()

    def use(self, measured: Measured) -> None:
        """Plan with these costs from now on, but for those that the launch has given."""
        self.deployment = deployment = self.deployment.using(measured)
        if self.slots:
            self.slots.model = deployment.time_model
        if self.tables:
            self.tables.costs = deployment.costs
        if self.eplb:
            self.eplb.rebalancer.policy = deployment.rebalance_policy()
        self._device.costs_changed(deployment.costs)
        self._observer.times.fitted(measured, deployment.ranks)

    def weights_changed(self) -> None:
        """Take note that this rank's weights are about to be updated."""
        self._updates += 1

    def follow(self, placements: np.ndarray) -> None:
        """Take up a placement that something else has carried out, such as SGLang's own EPLB."""
        if len(layers := np.flatnonzero((placements != self.holdings.placements).any(axis=1))):
            self.holdings.place(layers, placements[layers].astype(np.int64))
            self._experts_moved(layers)

    @property
    def plans_batch(self) -> bool:
        """Whether `exact` plans the batch that is running."""
        deployment = self.deployment
        planned = self.phase == PREFILL or (self.phase == DECODE and deployment.plans_decode)
        return planned and deployment.config.plans_batches and self.serving == ON and not self._mixed_weights

    @property
    def fills_shared_slots(self) -> bool:
        """Whether the step that is running uses shared slots, and so must fill them layer by layer."""
        config = self.deployment.config
        return self.phase == PREFILL and config.shares_slots and not config.plans_batches and self.serving == ON

    def before_step(self, phase: str) -> None:
        mode, trial = self.requests.take(self._heard_by_all())
        # Asking for `off` again also stops the moves back from a trial.
        if mode and (mode != self.mode or mode == OFF or self.trial):
            self.mode, self.since = mode, self.steps if mode != self.mode else self.since
            self._enter_mode()
        if trial:
            self._begin_trial(trial)
        if self.trial and not self.trial.before_step(phase):
            self._end_trial()
        self._follow_updates()
        self.phase, self.steps = phase, self.steps + 1

    def after_step(self, counted: bool = True) -> None:
        """Count the step, take up the plans that are ready, start others, and send a few experts.

        counted: whether the device has counts of this step.
        """
        phase, self.phase = self.phase, None
        assert phase
        if counted:
            self._count(phase)
        self._planner.after_step()
        if self.eplb:
            self.eplb.count(counted)
            if self.eplb.due:
                self._close_window(DECODE)
            self.eplb.after_step()
        if self.slots and self.serving == ON:
            self.slots.after_step()
        self._send_experts(phase)
        if self.tables and self.serving == ON:
            self.tables.after_step(phase)
        if self._costs and self._costs.after_step():
            self.use(self._costs.measured)

    def pass_over(self, window: Window) -> None:
        """Take in steps that are not run one by one. A replay does so with the part of a load that it leaves out."""
        self.steps += window.steps
        self._observe(window)
        if self.eplb:
            self.eplb.count(window.steps)

    def empty_slots(self) -> None:
        if self.slots:
            self.slots.cancel()
        if self.holdings.rows.prefetch:
            self.holdings.set_prefetched(np.arange(len(self.holdings.held)), LogicalIds(np.array(-1)))
            if self.tables:
                self.tables.rows_changed()

    def _count(self, phase: str) -> None:
        self._device.count(phase)
        self._open[phase] += 1
        if self._open[phase] == self._window[phase]:
            self._close_window(phase)
            if self._window[phase] > 1:
                longest = WINDOW_FOR_SLOTS if self.deployment.config.slots_serve_decode else LONGEST_WINDOW
                self._window[phase] = min(2 * self._window[phase], longest)

    def _close_window(self, phase: str) -> None:
        if steps := self._open[phase]:
            window, self._open[phase] = Window(phase, steps, self._device.close_window(phase)), 0
            self._observe(window)

    def _observe(self, window: Window) -> None:
        for part in (self.slots, self.tables, self.eplb):
            if part:
                part.observe(window)

    def _send_experts(self, phase: str) -> None:
        if self.slots and self.slots.has_copies and self._weights_agree():
            copies = self.slots.next_copies(phase)
            self._device.fill_slots(copies)
            self._observer.prefetched(copies=sum(map(len, copies.values())))
            if self.tables:
                self.tables.rows_changed()
        migrator = self.eplb and self.eplb.migrator
        if migrator and migrator.moving and self._weights_agree() and len(layers := migrator.move(phase)):
            self._experts_moved(layers)

    def _experts_moved(self, layers: np.ndarray) -> None:
        if self.slots:
            self.slots.experts_moved(layers)
        if self.tables:
            self.tables.rows_changed()

    def _enter_mode(self, refit: bool = True) -> None:
        """refit: a side that takes over first plans for the recent load, unless a trial has just done so."""
        side, tried, self.trial = self.mode, self.trial, None
        # So that no window, and no figure, has steps of two modes.
        self._close_window(DECODE)
        if side != self.serving or side == OFF or tried:
            self._serve(side, refit and not (tried and tried.planned))
        self._device.mode_changed(self.mode)

    def _serve(self, side: str, refit: bool = False) -> None:
        self._close_window(DECODE)
        self.serving = side
        self.holdings.pause(side != ON)
        if self.slots:
            self.slots.cancel()
        if self.eplb:
            self.eplb.serve(side, bool(self.trial), refit)

    def _begin_trial(self, request: TrialRequest) -> None:
        assert self._times
        if not self.trial:
            # The experts may still be on their way back from an earlier trial.
            returning = self.eplb.migrator.target if self.eplb else None
            self._before_trial = self.holdings.placements.copy() if returning is None else returning
        parts = self.eplb, self._serve, self._times, self._ranks
        self.trial = Trial(request, self.steps, self.deployment, *parts)
        self._serve(ON if self.mode == ON else BASELINE)
        self._device.mode_changed(TRIAL)

    def _end_trial(self) -> None:
        assert self.trial
        self.trial.request.ended = True
        self._enter_mode(refit=False)
        if self.eplb and self.mode == OFF:
            self.eplb.restore(self._before_trial)

    def _heard_by_all(self) -> int:
        """Return how many requests every rank had heard of a step ago, and post this step's vote."""
        if not self.deployment.local_control:
            return self.requests.heard
        minus_fewest, *_ = self._vote.result() or (0,)
        self._vote.post([-self.requests.heard, self._updates, -self._updates])
        return -minus_fewest

    def _weights_agree(self) -> bool:
        """Whether all ranks began this step with the same weights. No expert may travel between two that did not."""
        _, most, minus_fewest = self._vote.result() or (0, 0, 0)
        return most == -minus_fewest

    def _follow_updates(self) -> None:
        """Drop every copy of the old weights, at the same step on all ranks."""
        updated = self._updates != self._shared_updates
        # Slots that are filled within the step cannot leave the vote until after it.
        self._mixed_weights = self.deployment.config.reads_peers and not self._weights_agree()
        if updated and self._weights_agree():
            self._shared_updates = self._updates
            self.empty_slots()
            if self.eplb:
                self.eplb.migrator.weights_updated()
            self._device.weights_updated()
        elif self._mixed_weights:
            self.empty_slots()


class CostFitter:
    """Fits the costs on the first rank, and sends them to all.

    Every rank must take them up at the same step. With no all-to-all each rank routes every token, so ranks with
    different costs would choose different replicas, and drop or repeat a route.
    """

    def __init__(self, planner: Planner, times: Times) -> None:
        self._planner, self._times, self.measured = planner, times, Measured()
        self._pending: PendingPlan | None = None

    def after_step(self) -> bool:
        """Returns whether `measured` has changed."""
        old, plan = self.measured, self._pending
        if not plan and (fit := self._times.take_fit()):
            self._pending = self._planner.start_whole(COSTS, lambda: fit(old).arrays())
        elif plan and plan.ready:
            self._pending = None
            if plan.fault:
                logger.error("The costs stay as they are: %s", plan.fault)
            else:
                self.measured = Measured.of(*plan.arrays)
        return self.measured != old
