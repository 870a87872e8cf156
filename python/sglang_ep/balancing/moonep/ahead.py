"""`--moonep-plan ahead`: keep the prefetch slots planned for the recent steps."""

import logging
from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np

from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.holdings import Holdings, LogicalIds
from sglang_ep.balancing.interfaces import Sample, Transfers
from sglang_ep.balancing.planner import PendingPlan, Planner
from sglang_ep.balancing.windows import DECODE, PREFILL, SLOTS, Window
from sglang_ep.planning.loads import windows_since_change
from sglang_ep.planning.slots import TRIAL_STEPS
from sglang_ep.planning.traffic.layer_traffic import TimeModel, shuffled
from sglang_ep.planning.traffic.rebalance import LEAST_TOKENS, slots_by_time
from sglang_ep.planning.transfers import TARGET, TARGET_ROW, within_budget

logger = logging.getLogger(__name__)

# The fewest steps from one plan to the next.
PLAN_INTERVAL = 4
# After one step: the copies that a rank may send, and those that it may receive.
COPIES_A_STEP = {PREFILL: 32, DECODE: 8}
# And the layers that they may be for, since the host rewrites each one's tables.
_LAYERS_A_STEP = {PREFILL: 32, DECODE: 16}
_LONGEST_HORIZON, _PREFILLS_A_SAMPLE = 1024, 32


class SlotsAhead:
    """Plans the slots, and says which copies to make after each step.

    Shared slots need none then, since every prefill step fills them again: for those, a plan only changes the holdings.

    model: for the next plan, if it is to be by time.
    """

    def __init__(
        self, deployment: Deployment, holdings: Holdings, planner: Planner, take_sample: Callable[[], Sample]
    ) -> None:
        self._holdings, self._planner, self._policy = holdings, planner, deployment.slot_policy()
        self.model, self._take_sample = deployment.time_model, take_sample
        self._sample: Sample | None = None
        self._prefills = self._sampled_at = 0
        self._windows: deque[Window] = deque(maxlen=TRIAL_STEPS)
        # The steps for which each layer's slots have stayed as they are. They are expected to last as many more.
        self._unchanged = np.zeros(len(holdings.held), np.int64)
        self._since_plan, self._has_news = PLAN_INTERVAL, False
        self._pending: PendingPlan | None = None
        # [layers, ranks, B] the experts that are still to be copied, and -1 in the other slots.
        self._wanted = np.full(holdings.prefetched.shape, -1)
        self.has_copies = False

    def observe(self, window: Window) -> None:
        if window.phase == PREFILL or not self._policy.shared:
            self._windows.append(window)
            self._unchanged += window.steps
            self._has_news = True
            self._prefills += window.phase == PREFILL

    def after_step(self) -> None:
        self._since_plan += 1
        if self._pending and self._pending.ready:
            self._take_up(self._pending)
            self._pending = None
        if self._has_news and self._since_plan >= PLAN_INTERVAL and not self._pending and not self.has_copies:
            windows, horizons = tuple(self._windows), self._unchanged.clip(1, _LONGEST_HORIZON)
            plan = partial(self._plan, self.model, windows, self._holdings.held.copy(), horizons, self._recent_sample())
            self._pending, self._since_plan, self._has_news = self._planner.start(SLOTS, plan, windows), 0, False

    def next_copies(self, phase: str) -> Transfers:
        """Choose as many copies as fit in a step's budget, and enter them in the holdings."""
        holdings, wanted, budget = self._holdings, self._wanted, COPIES_A_STEP[phase]
        layers = np.flatnonzero((wanted >= 0).any(axis=(1, 2)))[: _LAYERS_A_STEP[phase]]
        each = [holdings.copies_for(layer, LogicalIds(wanted[layer])) for layer in layers]
        layer_of, copies = layers.repeat(list(map(len, each))), np.concatenate(each)
        taken = within_budget(copies, holdings.rows.ranks, budget)
        layer_of, copies, slots = layer_of[taken], copies[taken], holdings.prefetched.copy()
        filled, layers = (layer_of, copies[:, TARGET], copies[:, TARGET_ROW]), np.unique(layer_of)
        slots[filled], wanted[filled] = wanted[filled], -1
        holdings.set_prefetched(layers, LogicalIds(slots[layers]))
        self.has_copies = bool((wanted >= 0).any())
        return {layer: copies[layer_of == layer] for layer in layers.tolist()}

    def fill_with(self, planned: LogicalIds) -> None:
        """Have the slots hold these experts, [layers, ranks, B], as soon as they can be copied."""
        differs = planned != self._holdings.prefetched
        if not len(changed := np.flatnonzero(differs.any(axis=(1, 2)))):
            return
        self._unchanged[changed] = 0
        if self._policy.shared:
            self._set_shared(changed, planned[changed])
        else:
            self._wanted = np.where(differs, planned, -1)
            self.has_copies = bool((self._wanted >= 0).any())

    def experts_moved(self, layers: np.ndarray) -> None:
        if self._policy.shared:
            self._set_shared(layers, self._holdings.prefetched[layers])

    def cancel(self) -> None:
        """Drop the plan that is being made or copied."""
        self._pending, self.has_copies = None, False
        self._wanted.fill(-1)

    def _recent_sample(self) -> Sample | None:
        """Take another whenever the prefill steps have doubled, and at least every so many."""
        if self.model and self._prefills > self._sampled_at + min(self._sampled_at, _PREFILLS_A_SAMPLE):
            self._sample, self._sampled_at = self._take_sample(), self._prefills
        return self._sample

    def _take_up(self, plan: PendingPlan) -> None:
        if plan.fault:
            logger.error("The prefetch slots keep their experts: %s", plan.fault)
        else:
            self.fill_with(LogicalIds(plan.arrays[0]))

    def _set_shared(self, layers: np.ndarray, slots: np.ndarray) -> None:
        """Set shared slots, but for those whose expert has left the node: only a peer's memory can be read."""
        holdings, nodes = self._holdings, self._policy.nodes
        in_node = np.zeros((len(layers), nodes, holdings.experts), np.bool_)
        np.put_along_axis(in_node, holdings.placements[layers].reshape(len(layers), nodes, -1), True, axis=2)
        reachable = np.take_along_axis(in_node, slots.reshape(len(layers), nodes, -1), axis=2).reshape(slots.shape)
        holdings.set_prefetched(layers, LogicalIds(np.where(reachable, slots, -1)))

    def _plan(
        self,
        model: TimeModel | None,
        windows: tuple[Window, ...],
        held: np.ndarray,
        horizons: np.ndarray,
        sample: Sample | None,
        layers: np.ndarray,
    ) -> tuple[np.ndarray]:
        loads, placed = np.stack([window.routes_a_step(layers) for window in windows]), self._holdings.rows.placed
        steps, planned = np.array([window.steps for window in windows]), []
        prefills = np.array([window.phase == PREFILL for window in windows])
        for layer, load, recent in zip(layers, loads.swapaxes(0, 1), windows_since_change(loads).T, strict=True):
            # A load that has only just come is not expected to last as long as the slots have.
            horizon = horizons[layer] if recent.all() else min(horizons[layer], steps[recent].sum())
            planned.append(self._policy.plan(load[recent], held[layer, :, :placed], held[layer, :, placed:], horizon))
            routes = load.sum(axis=1) * steps * recent
            # Decode gains little from fewer crossings.
            if model and sample and routes[prefills].sum() > routes.sum() / 2:
                tokens = shuffled(sample.result().get(layer, np.empty((0, 0))))
                if len(tokens) >= LEAST_TOKENS:
                    given = load[recent & prefills], tokens, held[layer], planned[-1], horizon
                    planned[-1] = slots_by_time(self._policy, model, *given)
        return (np.stack(planned),)
