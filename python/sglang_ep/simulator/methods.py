"""Replay one way of balancing as a server would run it, and estimate its time and its memory."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.replay.replay import Replay, Work
from sglang_ep.balancing.windows import DECODE, PHASES, PREFILL
from sglang_ep.config import BALANCED, MOONEP, EpConfig, Plan
from sglang_ep.formats.placement import in_order
from sglang_ep.planning.cost.model import CostModel, Costs, as_measured
from sglang_ep.planning.cost.planning_time import planning_seconds
from sglang_ep.planning.dispatch.plain import replica_numbers
from sglang_ep.planning.exact.moonep_rule import moonep_rule
from sglang_ep.planning.metrics import balancedness
from sglang_ep.planning.placement.eplb_rule import eplb_rule
from sglang_ep.planning.placement.plan import plan_placement
from sglang_ep.simulator.carrying import Carried, Carrying
from sglang_ep.simulator.crossings import DYNAMIC, STATIC
from sglang_ep.simulator.memory import memory_of
from sglang_ep.simulator.rebalances import Rebalanced, by_controller, by_sglang
from sglang_ep.simulator.settings import LP, Result, Setting, Setup
from sglang_ep.simulator.traffic import Timeline, Traffic
from sglang_ep.simulator.waterfill import filled

# So that the routes of the steps that are left out fit in int64.
_MOST_SKIPPED = 2**12
# A decode server's cache must hold its batch, at no less than this many tokens a request.
_LEAST_CONTEXT = 1024
# What LPLB adds to a layer, for its sum over the ranks and its solver. It is its authors' figure.
LP_US = 100


class Comparison:
    """Scores settings on one number of ranks, and one timeline."""

    def __init__(self, traffic: Traffic, timeline: Timeline, setup: Setup) -> None:
        self._traffic, self.timeline, self.setup = traffic, timeline, setup
        self.layers, self.experts = timeline.scored[0].shape
        self.costs: dict[str, CostModel] = {phase: setup.hardware.costs(phase, setup.nodes) for phase in PHASES}
        if setup.measured:
            self.costs[PREFILL], self.costs[DECODE] = as_measured(
                self.costs[PREFILL], self.costs[DECODE], setup.measured
            )
        if not setup.server.sends_once:
            self.costs[PREFILL] = replace(self.costs[PREFILL], crossing_us=0)
        if setup.server.backend == "none":
            # Every rank gets every token whatever the plan, so that time is counted with the rest of the step.
            free: dict[str, Any] = dict.fromkeys(("layer_us", "rank_link_us", "node_link_us", "crossing_us"), 0)
            self.costs = {phase: replace(costs, **free) for phase, costs in self.costs.items()}
        self._is_prefill = np.array([timeline.phase_of(step) == PREFILL for step in timeline.scored])
        self._rebalanced: dict[tuple[str, int, bool, bool], list[Rebalanced]] = {}

    @cached_property
    def planner_costs(self) -> Costs:
        costs, given = Costs.of(self.costs[PREFILL], self.costs[DECODE]), self.setup.crossing_cost
        if self.setup.overlaps and not (self.setup.measured and self.setup.measured.crossing):
            costs = costs.under_overlap()
        return costs if given is None else costs._replace(crossing=given)

    @cached_property
    def _carrying(self) -> Carrying | None:
        """None where crossings make no difference."""
        setup, costs = self.setup, self.costs[PREFILL]
        if not (self._is_prefill.any() and costs.crossing_us and setup.ranks > 1):
            return None
        layers = self._traffic.layer_tokens(setup.hardware.model)
        routes = setup.interval * self.timeline.tokens * setup.ranks * costs.top_k
        return Carrying(layers, setup.ranks, setup.nodes, self.planner_costs, routes)

    def memory(self, setting: Setting) -> Result:
        setup, least = self.setup, self.timeline.tokens * _LEAST_CONTEXT * (not self._is_prefill.any())
        return memory_of(setting, setup.hardware, setup.ranks, (self.layers, self.experts), setup.exact, least)

    def score(self, settings: list[Setting], rest_us: float = 0) -> dict[Setting, Result]:
        """Replay settings that differ only in `waterfill`. rest_us: what a layer takes besides its MoE part."""
        work, slots = self._replay(settings[0])
        return {setting: self._figures(setting, work, slots, rest_us) for setting in settings}

    def _figures(self, setting: Setting, work: Work, slots: np.ndarray, rest_us: float) -> Result:
        setup, dispatch, weights = self.setup, setting.dispatch, self.timeline.weights
        (_, *rebalances), copy_us = self._rebalances(setting), self.costs[PREFILL].copy_us
        carried = self._carried(setting, slots)
        if carried:
            # The replay's rebalances are for the counts. The first also makes the moves of the plan by time.
            more = carried.moves * self.layers, carried.link_time * self.layers
            rebalances[0] = rebalances[0].with_more(*more, setup.ranks)
        in_prefill = filled(work.routes, self.costs[PREFILL].top_k) if setting.waterfill else work.routes
        in_prefill = _peaked(in_prefill, carried.peak) if carried else in_prefill
        work = work._replace(routes=np.where(self._is_prefill[:, None, None], in_prefill, work.routes))
        plans_batches = dispatch == "rule" or (dispatch == MOONEP and setup.exact)
        plain, overlapped, by_rank = 0.0, 0.0, np.zeros(work.routes.shape)
        for phase, chosen in ((PREFILL, self._is_prefill), (DECODE, ~self._is_prefill)):
            costs, routes, active = self.costs[phase], work.routes[chosen], work.active[chosen]
            if chosen.any():
                # Shared slots are filled behind the layer before, but on the links that its tokens need.
                busiest = carried and carried.busiest
                time = costs.layer_time(routes, active, busiest) + work.within[chosen] * copy_us
                time += plans_batches * costs.plan_us
                # Under overlap it is solved for each half, of which one may be hidden.
                solving = LP_US * (dispatch == LP)
                own, overlap = (
                    weights[chosen] @ (each + solving).sum(axis=1)
                    for each in (time, costs.overlapped_time(routes, active, rest_us, busiest))
                )
                # An operator would not use overlap where it is slower.
                plain, overlapped = plain + own, overlapped + min(overlap, own)
                by_rank[chosen] = costs.rank_time(routes, active)

        # A copy between steps is made once, however many steps the one before it stands for.
        steps, repeats = weights.sum(), np.where(work.after > 0, 1, weights)
        moved, moving = np.mean([(each.moves, each.link_time) for each in rebalances], axis=0) / setup.interval
        between_us, copies = (
            (work.after.sum() / steps + moving) * copy_us,
            repeats @ work.copies.sum(axis=(1, 2)) / steps,
        )
        # The rule is charged only for the slots that it filled here.
        held = setting._replace(slots=int(work.copies.max())) if dispatch == "rule" else setting
        overlapped = plain if dispatch in ("rule", MOONEP) else overlapped
        return {
            **held.as_row(bool(carried and self.planner_costs.crossing)),
            "balancedness": balancedness(work.routes * weights[:, None, None]),
            "time_balancedness": balancedness(by_rank * weights[:, None, None]),
            "crossings_per_token": carried and carried.crossings,
            "moves_per_rebalance": rebalances[0].moves,
            "steps_per_rebalance": rebalances[0].steps,
            "estimated_ms_per_rebalance": rebalances[0].link_time * copy_us / 1e3,
            "copies_per_step": float(copies),
            "moved_mb_per_step": float(copies + moved) * setup.hardware.expert_mb,
            **self.memory(held),
            "estimated_ms_per_step": float(plain / steps + between_us) / 1e3,
            "estimated_ms_with_overlap": float(overlapped / steps + between_us) / 1e3,
        }

    def _carried(self, setting: Setting, slots: np.ndarray) -> Carried | None:
        if not self._carrying:
            return None
        dispatch, fills = setting.dispatch, setting.waterfill
        # Steps of real traffic are scored on what was fitted before them. Drawn ones get their own rebalance.
        placement = self._rebalances(setting)[0 if self._traffic.per_step else 1].placement
        if dispatch == "rule" or (dispatch == MOONEP and self.setup.exact):
            # These even out the ranks with no regard to tokens.
            carried = self._carrying.of(placement, DYNAMIC)
            return carried._replace(busiest=carried.crossings)
        if dispatch not in (BALANCED, MOONEP):
            return self._carrying.of(placement, STATIC if dispatch == STATIC else DYNAMIC, fills)
        by_time = setting.placement == "incremental" and self.planner_costs.crossing > 0
        return self._carrying.of(placement, BALANCED, fills, slots, by_time, self._groups(setting))

    def _groups(self, setting: Setting) -> int | None:
        return self.setup.groups if setting.hierarchical else None

    def _replay(self, setting: Setting) -> tuple[Work, np.ndarray]:
        """Return the scored steps' work, with a leading dimension for them, and the prefetch slots at the end."""
        timeline, rebalances, done = self.timeline, self._rebalances(setting), []
        replay = Replay(self._deployment(setting), rebalances[0].placement, self._plan_steps)
        # LPLB evens out the routes of every batch, as the local split does those of a prefill.
        phase_of = (lambda _: PREFILL) if setting.dispatch == LP else timeline.phase_of
        for period, (placement, *_) in zip(timeline.periods, rebalances, strict=False):
            replay.controller.follow(placement)
            for run in period.runs:
                if skipped := min(run.skipped, _MOST_SKIPPED):
                    replay.pass_over(run.earlier * skipped, skipped, phase_of(run.earlier))
                for step, weight in zip(run.steps, run.weights, strict=True):
                    if setting.method != "moonep_rule":
                        work = replay.step(step[None], phase_of(step), scored=weight > 0)
                    elif weight:
                        work = _by_moonep_rule(step, placement, self.setup.ranks)
                    if weight:
                        done.append(work)
        return Work(*map(np.stack, zip(*done, strict=True))), replay.holdings.prefetched

    def _plan_steps(self, job: str, _: float) -> int:
        """Estimate the steps during which a server makes a plan. The time here would differ from run to run."""
        setup, costs = self.setup, self.costs[DECODE if self.timeline.phase == DECODE else PREFILL]
        routes = np.full(setup.ranks, self.timeline.tokens * costs.top_k)
        layer_us = float(costs.layer_time(routes, np.minimum(routes, self.experts / setup.ranks)))
        step_seconds = max(layer_us, 1) * self.layers / setup.moe_share / 1e6
        # A GPU's host runs a step ahead of it, and so a window's counts reach the host a step after it has closed.
        return 1 + bool(setup.hardware.gpu) + int(planning_seconds(job, self.layers, setup.ranks) / step_seconds)

    def _deployment(self, setting: Setting, incremental: bool = False) -> Deployment:
        setup, dispatch = self.setup, setting.dispatch
        config = EpConfig(
            moonep_prefetch_slots=setting.slots,
            moonep_plan="exact" if setup.exact else "ahead",
            moonep_slot_memory="shared" if setting.shared else "per-layer",
            plan=Plan(dispatch in (BALANCED, MOONEP, LP), dispatch == MOONEP and not incremental, incremental),
        )
        return Deployment(
            config,
            setup.ranks,
            setup.nodes,
            self.planner_costs._replace(slowness=()) if dispatch == LP else self.planner_costs,
            static=dispatch == STATIC,
            hierarchical=setting.hierarchical,
            groups=self._groups(setting),
            plans_decode=config.plans_batches,
            interval=setup.interval,
        )

    def _rebalances(self, setting: Setting) -> list[Rebalanced]:
        """Return the placement as fitted, and after each period. Slots do not change these, so settings share them."""
        kind = setting.placement
        key = kind, setting.redundant, setting.hierarchical, setting.dispatch != DYNAMIC and kind == "incremental"
        if key not in self._rebalanced:
            rebalances, deployment = [Rebalanced(self._fitted(setting))], self._deployment(setting, True)
            for period in self.timeline.periods:
                rebalance = {"eplb": by_sglang, "incremental": by_controller}.get(kind)
                rebalances.append(
                    rebalance(deployment, rebalances[-1].placement, period) if rebalance else rebalances[0]
                )
            self._rebalanced[key] = rebalances
        return self._rebalanced[key]

    def _fitted(self, setting: Setting) -> np.ndarray:
        setup, traffic, kind, redundant = self.setup, self._traffic, setting.placement, setting.redundant
        layout: dict[str, Any] = {"ranks": setup.ranks, "nodes": setup.nodes, "groups": self._groups(setting)}
        if kind == "eplb":
            return eplb_rule(
                traffic.fitted.sum(axis=0, dtype=np.float64)[traffic.is_moe], redundant=redundant, **layout
            )
        if kind == "incremental":
            return plan_placement(traffic.fitted, redundant=redundant, **layout)[traffic.is_moe]
        return in_order(self.layers, self.experts, self.experts + redundant)


def _peaked(routes: np.ndarray, factor: float) -> np.ndarray:
    """Multiply the busiest rank's routes, though not to below the mean, and keep the mean. routes: [..., ranks]."""
    mean, peak = routes.mean(axis=-1, keepdims=True), routes.max(axis=-1, keepdims=True)
    # Where all are equal, the first is taken to be the busiest.
    excess = routes - mean + 1e-6 * (np.eye(routes.shape[-1])[0] - 1 / routes.shape[-1])
    return mean + excess / excess.max(axis=-1, keepdims=True) * np.maximum(peak * factor - mean, 0)


def _by_moonep_rule(step: np.ndarray, placements: np.ndarray, ranks: int) -> Work:
    homes, done = np.arange(placements.shape[1]) // (placements.shape[1] // ranks), []
    for counts, placement in zip(step, placements, strict=True):
        replicas, at_home = np.bincount(placement)[placement], np.zeros((len(counts), ranks), np.int64)
        np.add.at(at_home, (placement, homes), (counts[placement] + replica_numbers(placement)) // replicas)
        routes = moonep_rule(at_home)
        active = routes > 0
        experts = active.sum(axis=0)
        active[placement, homes] = False
        sent = np.bincount(homes, active.sum(axis=1)[placement] / replicas)
        done.append((routes.sum(axis=0), experts, active.sum(axis=0), max(active.sum(axis=0).max(), sent.max())))
    routes, experts, copies, within = map(np.array, zip(*done, strict=True))
    return Work(routes, experts, copies, within, np.zeros(()))
