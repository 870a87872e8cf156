"""The two sides that plan a placement: ours, and the baseline, which is SGLang's EPLB."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.eplb.history import MEMORY_STEPS, LoadHistory, Part, steps_of, windows_of
from sglang_ep.balancing.eplb.watch import Alarm, Watch, score
from sglang_ep.balancing.holdings import Holdings
from sglang_ep.balancing.interfaces import Device, PlanBaseline, Sample
from sglang_ep.balancing.observer import Observer, Rebalance
from sglang_ep.balancing.planner import PendingPlan, Planner
from sglang_ep.balancing.windows import LENGTHS, PLACEMENT, SGLANGS, Window
from sglang_ep.planning.loads import rank_loads
from sglang_ep.planning.placement.rebalance import Decision, Findings, RebalancePolicy
from sglang_ep.planning.traffic.moves import keep_rows

# After an alarm, new tokens are sampled for this many steps, as `LENGTHS` counts them.
_SAMPLING = 64
# The traffic from before an alarm may come back, so it is planned for too, with this weight beside the new one's 1.
_EARLIER_WEIGHT = 0.5


@dataclass(frozen=True)
class _Traffic:
    """What a plan is made from. sample: None if there are no crossings to plan for."""

    parts: tuple[Part, ...]
    sample: Sample | None

    def tokens(self, layer: int) -> list[np.ndarray]:
        return [own] if self.sample and (own := self.sample.result().get(layer)) is not None else []


class Side(ABC):
    """Plans a placement of its own, off the serving thread, at least once in each interval.

    placement: [layers, slots] the last that it has decided on or served with; None before either.
    """

    def __init__(self, interval: int, recent: LoadHistory, planner: Planner, observer: Observer) -> None:
        """recent: the last interval's load, whichever side has served it."""
        self._interval, self._recent, self._planner, self._observer = interval, recent, planner, observer
        self.placement: np.ndarray | None = None
        self._pending: PendingPlan | None = None
        # The steps that have been counted, those after which the next plan is due, and when the last one began.
        self._counted, self._wait, self._started = 0, interval, 0.0

    @property
    def due(self) -> bool:
        return self._counted >= self._wait and bool(self._recent.parts)

    @property
    def planning(self) -> bool:
        return self._pending is not None

    def count(self, steps: int) -> None:
        self._counted += steps * (not self._pending)

    def cancel(self) -> None:
        self._pending, self._wait = None, self._interval

    @abstractmethod
    def refit(self, parts: tuple[Part, ...]) -> None:
        """Plan now what the schedule would come to, if this load lasted."""

    @abstractmethod
    def after_step(self) -> Rebalance | None:
        """Start a plan if one is due. Returns a record, if `placement` has just changed."""


class Rebalancer(Side):
    """Plans the moves that will repay themselves, when the placement loses time or an interval ends.

    policy: for the next plan.
    history: the load since the last rebalance, or since an alarm. baseline: the other side, if that plans too.
    """

    def __init__(
        self,
        deployment: Deployment,
        holdings: Holdings,
        recent: LoadHistory,
        planner: Planner,
        device: Device,
        observer: Observer,
        baseline: Side | None,
    ) -> None:
        super().__init__(deployment.interval, recent, planner, observer)
        self._holdings, self._device, self.policy = holdings, device, deployment.rebalance_policy()
        self.history = LoadHistory(len(holdings.held), holdings.experts, max(deployment.interval, MEMORY_STEPS))
        self.baseline = baseline
        self._watch = Watch(planner) if deployment.follows_traffic else None
        # From an alarm until its plan is settled: the traffic before it, and whether the baseline was ahead.
        self._earlier: _Traffic | None = None
        self._behind = False
        self._scheduled, self._planned_from = True, 0

    def observe(self, window: Window, settled: bool) -> None:
        """settled: no expert is on its way."""
        self.history.add(window)
        if self._watch and settled and not (self._pending or self._earlier):
            self._watch.observe(window)

    def refit(self, parts: tuple[Part, ...]) -> None:
        self.history.forget()
        self._start(parts, scheduled=False)

    def after_step(self) -> Rebalance | None:
        if self.due:
            self.placement = None
            self._start(self.history.parts, scheduled=True)
        elif (plan := self._pending) and plan.ready:
            return self._take_up(plan)
        elif self._watch and (alarm := self._watch.after_step(self.policy, self._holdings.placements, self._theirs)):
            self._plan_soon(alarm)
        return None

    def cancel(self) -> None:
        super().cancel()
        self._earlier, self._behind = None, False
        if self._watch:
            self._watch.restart()

    @property
    def _theirs(self) -> np.ndarray | None:
        return self.baseline.placement if self.baseline else None

    def _plan_soon(self, alarm: Alarm) -> None:
        self._earlier, self._behind = _Traffic(self._recent.parts, self._take_sample()), alarm.behind
        self.history.forget()
        for window in alarm.windows:
            self.history.add(window)
        sampling = _SAMPLING // max(LENGTHS[window.phase] for window in alarm.windows)
        self._wait = min(self._counted + sampling, self._wait)

    def _take_sample(self) -> Sample | None:
        return self._device.take_sample(restart=True) if self.policy.time_model else None

    def _start(self, parts: tuple[Part, ...], scheduled: bool) -> None:
        self._counted, self._scheduled, self._started = 0, scheduled, time.perf_counter()
        self._planned_from, policy = sum(part.steps for part in parts), self.policy
        if self.placement is None:
            self.placement = self._holdings.placements.copy()
        if self._watch:
            self._watch.restart()
        if self._behind or not scheduled:
            # The moves then have a whole interval in which to repay themselves.
            lasted = min(self._planned_from / max(self._interval, MEMORY_STEPS), 1)
            policy = replace(policy, move_cost=policy.move_cost * lasted)
        traffic, earlier = _Traffic(parts, self._take_sample()), self._earlier
        plan = partial(_plan, policy, traffic, earlier, self.placement, self._theirs)
        self._pending = self._planner.start(PLACEMENT, plan, windows_of(parts + (earlier.parts if earlier else ())))

    def _take_up(self, plan: PendingPlan) -> Rebalance | None:
        assert self.placement is not None
        earlier = self._earlier
        self.cancel()
        if plan.fault:
            decision = Decision(self.placement, 0, 0, "failed", f"{plan.fault}; the old placement goes on serving")
        else:
            old_scores, new_scores, *findings = plan.arrays
            decision = self.policy.decide(Findings(*findings), self.placement, self._planned_from)
            if self._watch:
                scores = old_scores if decision.skipped else new_scores
                self._watch.expect(scores, false_alarm=bool(earlier and decision.skipped))
        if earlier and decision.repaid_in < self._interval:
            # Plan again when the time that is lost will have paid for the moves.
            self._wait = min(round(self._planned_from * max(decision.repaid_in - 1, 1)), self._interval)
        if plan.fault or not decision.skipped:
            self.history.forget()
        if decision.skipped:
            if plan.fault or self._scheduled:
                self._observer.skipped(decision.skipped, decision.why)
            return None
        self.placement = decision.placement
        figures = decision.before, decision.after, decision.speed_up
        return Rebalance(*figures, self._started, plan.seconds, after_alarm=bool(earlier))


def _plan(
    policy: RebalancePolicy,
    traffic: _Traffic,
    earlier: _Traffic | None,
    current: np.ndarray,
    baseline: np.ndarray | None,
    layers: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """Return the scores of the old placement and of the new on this traffic, and then the `Findings`."""
    load = steps = steps_of(traffic.parts, layers)
    current, baseline = current[layers], None if baseline is None else baseline[layers]
    if earlier:
        before = steps_of(earlier.parts, layers)
        load = _interleaved(steps, before * _EARLIER_WEIGHT * steps.sum() / max(before.sum(), 1))
    samples = (traffic.tokens(layer) + (earlier.tokens(layer) if earlier else []) for layer in layers.tolist())
    tokens = [np.concatenate(own or [np.empty((0, 0))]) for own in samples] if traffic.sample else None
    found = policy.plan(load.round().astype(np.int64), current, tokens, baseline=baseline, quick=bool(earlier))
    require_every_expert(found.placement, current)
    return *(score(policy, steps, placement, baseline) for placement in (current, found.placement)), *found


def _interleaved(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Join two runs of steps, so that the halves that fit and judge a plan each get half of both."""
    order = np.concatenate([np.arange(len(steps)) / len(steps) for steps in (first, second)]).argsort(kind="stable")
    return np.asarray(np.concatenate((first, second))[order])


def require_every_expert(placement: np.ndarray, like: np.ndarray) -> None:
    """Refuse a plan that would lose an expert. like: a valid placement of the same layers."""
    every = np.unique(like)
    if placement.shape != like.shape or not all(np.array_equal(np.unique(row), every) for row in placement):
        raise ValueError("its placement does not have a slot for every expert")


class Baseline(Side):
    """Plans with SGLang's own algorithm, on its schedule. It does so in `on` too, so that the two can be compared."""

    placement: np.ndarray

    def __init__(
        self,
        deployment: Deployment,
        placement: np.ndarray,
        algorithm: PlanBaseline,
        recent: LoadHistory,
        planner: Planner,
        observer: Observer,
    ) -> None:
        super().__init__(deployment.interval, recent, planner, observer)
        self._deployment, self.placement, self._algorithm = deployment, placement.copy(), algorithm

    def refit(self, parts: tuple[Part, ...]) -> None:
        self._counted, self._started = 0, time.perf_counter()
        self._pending = self._planner.start(SGLANGS, partial(self._plan, parts, self.placement), windows_of(parts))

    def after_step(self) -> Rebalance | None:
        if self.due:
            self.refit(self._recent.parts)
        elif (plan := self._pending) and plan.ready:
            self._pending = None
            return self._take_up(plan)
        return None

    def _take_up(self, plan: PendingPlan) -> Rebalance | None:
        if plan.fault:
            self._observer.skipped("failed", f"for the baseline, {plan.fault}; it keeps its old placement")
            return None
        placement, mean, before, after = plan.arrays[0], *(float(each.sum()) for each in plan.arrays[1:])
        if not mean or min(mean / before, 1) > self._deployment.threshold:
            return None
        self.placement = placement
        return Rebalance(mean / before, mean / after, None, self._started, plan.seconds, by_sglang=True)

    def _plan(self, parts: tuple[Part, ...], current: np.ndarray, layers: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return these layers' placement, their mean rank's load, and the busiest rank's before and after."""
        load, old = np.stack([part.of_layers(layers) for part in parts]), current[layers]
        ranks, planned = self._deployment.ranks, self._algorithm(load)
        require_every_expert(planned, old)
        # The order of a rank's experts makes no difference, so those that stay on it keep their rows.
        new = np.stack([keep_rows(*rows, ranks) for rows in zip(old, planned, strict=True)])
        # SGLang plans for a dense layer too, which has no experts to move.
        new = np.where(load.sum(axis=(0, 2))[:, None] > 0, new, old)
        peaks = (rank_loads(load, placement, ranks).max(axis=2).sum(axis=0) for placement in (old, new))
        return new, load.sum(axis=(0, 2)) / ranks, *peaks
