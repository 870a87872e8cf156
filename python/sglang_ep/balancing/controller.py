"""The controller: it owns the mode and the phase, and decides at which step anything is summed, planned or copied.

It imports neither torch nor SGLang. A server drives one on each rank, and shadow mode and `simulate` drive one with
replayed counts. Its decisions depend only on the windows, and on the step at which each plan is ready.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from sglang_ep.balancing.decode_tables import DecodeTables
from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.eplb.rebalancer import Rebalancer
from sglang_ep.balancing.holdings import Holdings
from sglang_ep.balancing.interfaces import Device, Ranks
from sglang_ep.balancing.moonep.ahead import SlotsAhead
from sglang_ep.balancing.planner import PLACEMENT, SLOTS, TABLE, Planner
from sglang_ep.balancing.rows import LogicalIds
from sglang_ep.balancing.telemetry.observer import Observer
from sglang_ep.balancing.windows import DECODE, FIRST_WINDOW, LONGEST_WINDOW, PHASES, PREFILL, WINDOW_FOR_SLOTS, Window
from sglang_ep.config import MODES, ON


def jobs_of(deployment: Deployment, holdings: Holdings) -> list[str]:
    """List the kinds of plan that a controller will ask for."""
    config = deployment.config
    has_choices = holdings.placements.shape[1] > holdings.experts or config.slots_serve_decode
    wanted = {
        SLOTS: config.prefetch_slots and not config.plans_batches,
        TABLE: config.plan.balanced and has_choices and not deployment.plans_decode,
        PLACEMENT: config.plan.incremental,
    }
    return [job for job, needed in wanted.items() if needed]


class Controller:
    """Decides what a rank does between steps.

    Every rank calls its own before and after the same steps, and all then hold the same experts in the same rows.

    mode: the one in effect, since the step `since`, counted from 0. asked: the last that this rank has heard of.
    phase: of the step that is running, which is a prefill if any rank has one. None between steps.
    """

    def __init__(
        self, deployment: Deployment, holdings: Holdings, device: Device, ranks: Ranks, observer: Observer
    ) -> None:
        self.deployment, self.holdings = deployment, holdings
        self._device, self._ranks, self._observer = device, ranks, observer
        self.mode = self.asked = deployment.config.ep_mode
        self.phase: str | None = None
        self.steps = self.since = 0

        self._planner = planner = Planner(ranks, observer, deployment.ranks, len(holdings.held))
        jobs = jobs_of(deployment, holdings)
        # The rebalancer's sample is of its whole interval, so the slots do not restart it.
        sample = partial(device.take_sample, restart=PLACEMENT not in jobs)
        self.slots = SlotsAhead(deployment, holdings, planner, sample) if SLOTS in jobs else None
        self.tables = DecodeTables(holdings, planner, deployment.costs) if TABLE in jobs else None
        self.rebalancer = Rebalancer(deployment, holdings, planner, device, observer) if PLACEMENT in jobs else None

        # The steps in each phase's open window, and those at which it closes.
        self._open = dict.fromkeys(PHASES, 0)
        self._window = {PREFILL: 1, DECODE: 1 if deployment.plans_decode else FIRST_WINDOW}
        # The requests for a mode and the weight updates that this rank has had, and the updates that all have had.
        self._requests = self._updates = self._shared_updates = 0
        self._vote: Callable[[], Sequence[int]] | None = None
        self._mixed_weights = False

    def start(self) -> None:
        """Enter the launch's mode. Call it once the device can be told of that."""
        self._enter_mode()

    def ask(self, mode: str) -> None:
        self.asked, self._requests = mode, self._requests + 1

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
        return planned and deployment.config.plans_batches and self.mode == ON and not self._mixed_weights

    @property
    def fills_shared_slots(self) -> bool:
        """Whether the step that is running uses shared slots, and so must fill them layer by layer."""
        config = self.deployment.config
        return self.phase == PREFILL and config.shares_slots and not config.plans_batches and self.mode == ON

    def before_step(self, phase: str) -> None:
        if (mode := self._agree_on_mode()) != self.mode:
            # So that no window, and no figure, has steps of two modes.
            self._close_window(DECODE)
            self.mode, self.since = mode, self.steps
            self._enter_mode()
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
        if self.mode != ON:
            return
        if self.rebalancer:
            self.rebalancer.count(counted)
            if self.rebalancer.due:
                self._close_window(DECODE)
            self.rebalancer.after_step()
        if self.slots:
            self.slots.after_step()
        self._send_experts(phase)
        if self.tables:
            self.tables.after_step(phase)

    def pass_over(self, window: Window) -> None:
        """Take in steps that are not run one by one. A replay does so with the part of a load that it leaves out."""
        self.steps += window.steps
        self._observe(window)
        if self.rebalancer:
            self.rebalancer.count(window.steps)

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
            if self.mode == ON:
                self._observe(window)

    def _observe(self, window: Window) -> None:
        for part in (self.slots, self.tables):
            if part:
                part.observe(window)
        if self.rebalancer:
            self.rebalancer.history.add(window)

    def _send_experts(self, phase: str) -> None:
        if self.slots and self.slots.has_copies and self._weights_agree():
            copies = self.slots.next_copies(phase)
            self._device.fill_slots(copies)
            self._observer.prefetched(copies=sum(map(len, copies.values())))
            if self.tables:
                self.tables.rows_changed()
        rebalancer = self.rebalancer
        if rebalancer and rebalancer.moving and self._weights_agree() and len(layers := rebalancer.move()):
            self._experts_moved(layers)

    def _experts_moved(self, layers: np.ndarray) -> None:
        if self.slots:
            self.slots.experts_moved(layers)
        if self.tables:
            self.tables.rows_changed()

    def _enter_mode(self) -> None:
        self.holdings.pause(self.mode != ON)
        for part in (self.slots, self.rebalancer):
            if part:
                part.cancel()
        self._device.mode_changed(self.mode)

    def _agree_on_mode(self) -> str:
        """Return the last mode that every rank had heard of a step ago, and post this step's vote."""
        if not self.deployment.local_control:
            return self.asked
        # Requests arrive in order, so the lowest vote is for the last one that every rank has had.
        request = self._requests * len(MODES) + MODES.index(self.asked)
        last, self._vote = self._vote, self._ranks.vote([-request, self._updates, -self._updates])
        return MODES[-last()[0] % len(MODES)] if last else self.mode

    def _weights_agree(self) -> bool:
        """Whether all ranks began this step with the same weights. No expert may travel between two that did not."""
        _, most, minus_fewest = self._vote() if self._vote else (0, 0, 0)
        return most == -minus_fewest

    def _follow_updates(self) -> None:
        """Drop every copy of the old weights, at the same step on all ranks."""
        updated = self._updates != self._shared_updates
        # Slots that are filled within the step cannot leave the vote until after it.
        self._mixed_weights = self.deployment.config.reads_peers and not self._weights_agree()
        if updated and self._weights_agree():
            self._shared_updates = self._updates
            self._empty_slots()
            if self.rebalancer:
                self.rebalancer.weights_updated()
            self._device.weights_updated()
        elif self._mixed_weights:
            self._empty_slots()

    def _empty_slots(self) -> None:
        if self.slots:
            self.slots.cancel()
        if self.holdings.rows.prefetch:
            self.holdings.set_prefetched(np.arange(len(self.holdings.held)), LogicalIds(np.array(-1)))
            if self.tables:
                self.tables.rows_changed()
