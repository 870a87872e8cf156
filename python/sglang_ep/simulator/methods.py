"""Replay one way of balancing as a server would run it, and estimate its time and its memory."""

from bisect import bisect_right
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.replay import Replay, StepWork
from sglang_ep.balancing.windows import DECODE, PHASES, PREFILL
from sglang_ep.config import BALANCED, MOE_SHARE, MOONEP
from sglang_ep.planning.cost.model import CostModel, as_measured, planning_seconds
from sglang_ep.planning.dispatch.plain import replica_numbers
from sglang_ep.planning.exact.copies import moonep_rule
from sglang_ep.planning.loads import arrivals, balancedness
from sglang_ep.planning.transfers import layer_moves, link_time
from sglang_ep.simulator.crossings import DYNAMIC, STATIC, PlainRouter, Sent, filled
from sglang_ep.simulator.planned import by_sglangs_rule, placement_of, plans_crossings
from sglang_ep.simulator.settings import LP, Result, Setting, Setup
from sglang_ep.simulator.traffic import Timeline, Traffic

# The placements that a timeline is served with, step by step, and the moves that lead from each to the next.


class Moved(NamedTuple):
    """The moves that follow one step. began: the step after which their plan was started.

    link_time: how long they hold serving up, in copies within a node. placement: [layers, slots] after them.
    """

    step: int
    began: int
    moves: int
    link_time: float
    placement: np.ndarray


@dataclass
class Placements:
    """first: [layers, slots] the one that the server starts from."""

    first: np.ndarray
    moved: list[Moved] = field(default_factory=list)

    def at(self, step: int) -> np.ndarray:
        """Return the one that serves a step, which is counted from 0."""
        done = bisect_right(self.moved, step - 1, key=lambda each: each.step)
        return self.moved[done - 1].placement if done else self.first


def by_sglang(deployment: Deployment, first: np.ndarray, timeline: Timeline) -> Placements:
    """Rebalance as SGLang's EPLB does: from scratch, and one layer after another between the same two steps."""
    ranks, node_size, interval, found = deployment.ranks, deployment.node_size, deployment.interval, Placements(first)
    for end in range(interval, timeline.length + 1, interval):
        load, old = timeline.routes(end - interval, end), found.at(end)
        new = by_sglangs_rule(load, first.shape[1] - load.shape[1], deployment, deployment.groups)
        moves = [layer_moves(*rows, ranks, node_size) for rows in zip(old, new, strict=True)]
        time = sum(link_time(own, node_size, deployment.costs.far) for own in moves)
        found.moved.append(Moved(end - 1, end - 1, int(arrivals(old, new, ranks).sum()), time, new))
    return found


def by_controller(replay: Replay, timeline: Timeline) -> Placements:
    """Serve the timeline with the server's own controller, until the last rebalance that it has begun has ended.

    Once the load's own steps have run out, those in which nothing is planned or moved are passed over.
    """
    controller, found, began = replay.controller, Placements(replay.holdings.placements.copy()), 0
    assert controller.eplb
    while (busy := controller.eplb.planning or not controller.eplb.settled) or controller.steps < timeline.length:
        passed = min(timeline.stride, timeline.length - controller.steps) - 1
        if passed > 0 and not busy and controller.steps >= timeline.followed:
            routes = timeline.routes(controller.steps, controller.steps + passed)
            replay.pass_over(routes, passed, timeline.phase_of(routes / passed))
        step, moves = controller.steps, replay.observer.moves
        began, counts = began if busy else step, timeline.step(step)
        work = replay.step(counts[None], timeline.phase_of(counts), scored=False, tokens=timeline.own_tokens(step))
        if work.after or replay.observer.moves > moves:
            placement = replay.holdings.placements.copy()
            found.moved.append(Moved(step, began, replay.observer.moves - moves, float(work.after), placement))
    return found


# So that the routes of the steps that are left out fit in int64.
_MOST_SKIPPED = 2**12
# A decode server's cache must hold its batch, at no less than this many tokens a request.
_LEAST_CONTEXT = 1024
# Where the prompts are not known: the tokens before those of a step.
USUAL_CONTEXT = {PREFILL: 0, DECODE: 4096}
# What LPLB adds to a layer, for its sum over the ranks and its solver. It is its authors' figure.
LP_US = 100


class _Scored(NamedTuple):
    """`StepWork`'s first fields, and [layers] a token's crossings: mean and busiest link's. 0 with no tokens."""

    routes: np.ndarray
    active: np.ndarray
    copies: np.ndarray
    within: np.ndarray
    after: np.ndarray
    crossings: np.ndarray
    busiest: np.ndarray


class Comparison:
    """Scores settings on one number of ranks, in one phase.

    layers: the model's MoE layers, of which the timeline may have only some.
    even_ms: what they take in a step with even routes. rest_ms: what the step takes besides.
    moe_share: if there is one, `sweep` takes `rest_ms` from it once it has scored SGLang's EPLB.
    """

    def __init__(self, traffic: Traffic, setup: Setup) -> None:
        hardware, self._unbalanced = setup.hardware, setup.deployment(Setting("none", 0), setup.phase)
        self.costs: dict[str, CostModel] = {phase: hardware.costs(phase, setup.nodes) for phase in PHASES}
        if setup.measured:
            self.costs[PREFILL], self.costs[DECODE] = as_measured(
                self.costs[PREFILL], self.costs[DECODE], setup.measured
            )
        if not (links := self._unbalanced.links).once_in_prefill:
            self.costs[PREFILL] = replace(self.costs[PREFILL], crossing_us=0)
        if not links.unit:
            # Every rank gets every token whatever the plan, so that time is counted with the rest of the step.
            free: dict[str, Any] = dict.fromkeys(("layer_us", "rank_link_us", "node_link_us", "crossing_us"), 0)
            self.costs = {phase: replace(costs, **free) for phase, costs in self.costs.items()}

        tokens_matter = setup.ranks > 1 and (self.costs[PREFILL].crossing_us or self._unbalanced.crossings_count)
        self.setup, self.timeline = setup, (timeline := Timeline(traffic, setup, bool(tokens_matter)))
        self.layers = hardware.model.moe_layers if hardware.known else len(traffic.moe_layers[0])
        self.experts, self._stands_for = traffic.fitted.experts, self.layers / len(timeline.scored[0])
        self._is_prefill = np.array([timeline.phase_of(step) == PREFILL for step in timeline.scored])
        self._placements = cache(self._serve)

        self.even_ms, self.rest_ms = self._even_step()
        # The CPU platform has no times for attention.
        self.moe_share = setup.moe_share or (None if hardware.gpu else MOE_SHARE)
        self._step_ms = self.even_ms / self.moe_share if self.moe_share else self.even_ms + self.rest_ms

    def _even_step(self) -> list[float]:
        """Return the mean step's milliseconds with even routes: in its MoE layers, and besides them."""
        setup, timeline = self.setup, self.timeline
        even = np.stack(timeline.scored).sum(axis=2, keepdims=True).repeat(setup.ranks, axis=2) / setup.ranks
        times = np.zeros((2, len(even)))
        for phase, chosen in self._phases():
            routes, costs = even[chosen], self.costs[phase]
            times[0, chosen] = costs.layer_time(routes, np.minimum(routes, self.experts / setup.ranks)).mean(axis=1)
            tokens = routes.mean(axis=(1, 2)) / costs.top_k
            times[1, chosen] = setup.hardware.rest_us(phase, tokens, USUAL_CONTEXT[phase])
        return (np.average(times, axis=1, weights=timeline.weights) * self.layers / 1e3).tolist()

    def _phases(self) -> list[tuple[str, np.ndarray]]:
        """List the phases that the scored steps have, each with a mask of its steps."""
        return [each for each in ((PREFILL, self._is_prefill), (DECODE, ~self._is_prefill)) if each[1].any()]

    def memory(self, setting: Setting) -> Result:
        least = self.timeline.tokens * _LEAST_CONTEXT * (not self._is_prefill.any())
        return self.setup.memory(setting, self.layers, self.experts, least)

    def placed_as(self, setting: Setting) -> Setting:
        """Return the simplest setting that has the same placements. Slots and SGLang's Waterfill do not change them."""
        simplest = setting._replace(slots=0, shared=False, chosen_dispatch="")
        if setting.placement == "incremental" and setting.dispatch in (BALANCED, MOONEP):
            return simplest._replace(method="balanced")
        if setting.placement == "incremental":
            return setting._replace(waterfill=False)
        return simplest._replace(method="eplb" if setting.placement == "eplb" else "none", waterfill=False)

    def score(self, setting: Setting) -> Result:
        timeline, scale, copy_us = self.timeline, self._stands_for, self.costs[PREFILL].copy_us
        work, weights = self._replay(setting), timeline.weights
        moved = self._placements(self.placed_as(setting)).moved
        first = [each for each in moved if each.began < self.setup.rebalance_interval]
        served = [each.moves for each in moved if each.step < timeline.followed]
        moves, moving = np.sum([(0, 0), *((each.moves, each.link_time) for each in moved)], axis=0) / timeline.length
        # A copy between steps is made once, however many steps the one before it stands for.
        copies = np.where(work.after > 0, 1, weights) @ work.copies.sum(axis=(1, 2)) / weights.sum()
        between_us = (work.after.sum() / weights.sum() + moving) * copy_us
        in_full, by_counts = (
            ((self._times(setting, work, by_tokens) + between_us) * scale / 1e3).tolist()
            for by_tokens in (timeline.routes_tokens, False)
        )
        by_rank = np.zeros(work.routes.shape)
        for phase, chosen in self._phases():
            by_rank[chosen] = self.costs[phase].rank_time(work.routes[chosen], work.active[chosen])
        crossings = weights @ work.crossings.mean(axis=1) / (weights @ self._is_prefill or 1)
        # The rule is charged only for the slots that it filled here.
        held = setting._replace(slots=int(work.copies.max())) if setting.dispatch == "rule" else setting
        return {
            **held.as_row(timeline.routes_tokens and self._unbalanced.crossings_count),
            "balancedness": balancedness(work.routes * weights[:, None, None]),
            "time_balancedness": balancedness(by_rank * weights[:, None, None]),
            "crossings_per_token": float(crossings) if timeline.routes_tokens else None,
            "moves_while_served": None if timeline.drawn else round(sum(served) * scale),
            "moves_per_rebalance": round(sum(each.moves for each in first) * scale),
            "steps_per_rebalance": round(len(first) * (scale if setting.placement == "incremental" else 1)),
            "estimated_ms_per_rebalance": sum(each.link_time for each in first) * scale * copy_us / 1e3,
            "copies_per_step": float(copies * scale),
            "moved_mb_per_step": float(copies + moves) * scale * self.setup.hardware.expert_mb,
            **self.memory(held),
            "estimated_ms_per_step": in_full[0],
            "estimated_ms_with_overlap": in_full[1],
            "estimated_ms_by_counts": by_counts[bool(self.setup.batch_overlap)],
        }

    def _times(self, setting: Setting, work: _Scored, by_tokens: bool) -> np.ndarray:
        """Return the mean step's microseconds in the replayed layers, without two-batch overlap and with it.

        by_tokens: the links take as long as the tokens on the busiest. Otherwise they take as long as the routes.
        """
        dispatch, weights, times = setting.dispatch, self.timeline.weights, np.zeros(2)
        for phase, chosen in self._phases():
            costs, routes, active = self.costs[phase], work.routes[chosen], work.active[chosen]
            busiest = work.busiest[chosen] if by_tokens else None
            # Shared slots are filled behind the layer before, but on the links that its tokens need.
            time = costs.layer_time(routes, active, busiest) + work.within[chosen] * self.costs[PREFILL].copy_us
            time += self._plans_batches(setting) * costs.plan_us
            overlapped = costs.overlapped_time(routes, active, self.rest_ms * 1e3 / self.layers, busiest)
            # Under overlap LPLB is solved for each half, of which one may be hidden.
            solving = LP_US * (dispatch == LP)
            plain, overlap = (weights[chosen] @ (each + solving).sum(axis=1) for each in (time, overlapped))
            # An operator would not use overlap where it is slower, and MoonEP rules it out.
            times += plain, plain if dispatch in ("rule", MOONEP) else min(overlap, plain)
        return np.asarray(times / weights.sum())

    def _plans_batches(self, setting: Setting) -> bool:
        return setting.dispatch == "rule" or (setting.dispatch == MOONEP and self.setup.exact)

    def _serve(self, setting: Setting) -> Placements:
        """Fit a placement, and rebalance it while the timeline is served."""
        setup, timeline, deployment = self.setup, self.timeline, self.setup.deployment(setting, self.timeline.phase)
        first = placement_of(setting, timeline.fitted, setup.hardware.model, deployment)
        if setting.placement != "incremental":
            return by_sglang(deployment, first, timeline) if setting.placement == "eplb" else Placements(first)

        def as_sglang(load: np.ndarray) -> np.ndarray:
            return by_sglangs_rule(load.sum(axis=0), setting.redundant, deployment, setup.node_groups)

        replay = Replay(deployment, first, self._plan_steps, as_sglang)
        # Decode's table is slow to plan, and has no bearing on the placement.
        replay.controller.tables = None
        if plans_crossings(timeline.later, setup.hardware.model, deployment):
            replay.tokens = timeline.sample
        return by_controller(replay, timeline)

    def _replay(self, setting: Setting) -> _Scored:
        """Return the scored steps' work, with a leading dimension for them."""
        timeline, placements, done = self.timeline, self._placements(self.placed_as(setting)), list[_Scored]()
        replay = Replay(self.setup.deployment(setting, timeline.phase, moves=False), placements.first, self._plan_steps)
        replay.tokens, routers = timeline.sample, dict[bytes, PlainRouter]()
        # LPLB evens out the routes of every batch, as the local split does those of a prefill.
        phase_of = (lambda _: PREFILL) if setting.dispatch == LP else timeline.phase_of
        has_table = setting.dispatch == BALANCED and not (self._is_prefill.all() and replay.holdings.can_split)
        lags = setting.dispatch == MOONEP or (has_table and replay.holdings.has_replicas)
        for run, batches in zip(timeline.runs, timeline.batches, strict=True):
            if skipped := min(run.skipped, _MOST_SKIPPED):
                replay.pass_over(run.earlier * skipped, skipped, phase_of(run.earlier))
            for index in range(0 if lags else run.lag, len(run.steps)):
                step, scored, tokens = run.steps[index], run.weights[index] > 0, batches[index]
                replay.controller.follow(placement := placements.at(run.places[index]))
                if setting.method != "moonep_rule":
                    work = replay.step(step[None], phase_of(step), scored, tokens if setting.dispatch != LP else None)
                else:
                    work = _by_moonep_rule(step, placement, self.setup.ranks)
                if scored:
                    # With nothing to catch up, the steps that are there for that are like the first after them.
                    alike = np.count_nonzero(run.weights[:index]) if index == run.lag and not lags else 0
                    done += [self._with_links(setting, work, step, tokens, placement, routers)] * (1 + alike)
        return _Scored(*map(np.stack, zip(*done, strict=True)))

    def _with_links(
        self,
        setting: Setting,
        work: StepWork,
        step: np.ndarray,
        tokens: np.ndarray | None,
        placement: np.ndarray,
        routers: dict[bytes, PlainRouter],
    ) -> _Scored:
        """Count a step's crossings. Only the joint choice has regard to a token's other routes. routers: a cache."""
        (routes, *rest, chosen), ranks, links = work, self.setup.ranks, np.zeros((2, len(step)))
        if chosen is None and setting.waterfill and self.timeline.phase_of(step) == PREFILL:
            routes = filled(routes, self.costs[PREFILL].top_k)
        for layer, ids in enumerate(() if tokens is None else tokens):
            if chosen is None and (key := placement[layer].tobytes()) not in routers:
                dispatch = STATIC if setting.dispatch == STATIC else DYNAMIC
                routers[key] = PlainRouter(placement[layer], ranks, self.setup.nodes, dispatch, setting.waterfill)
            to = routers[key].choose(ids, np.arange(ranks)) if chosen is None else chosen[layer]
            sent = Sent.of(to, ranks, self._unbalanced.links.unit)
            # A plan for each batch evens out the ranks, and so the links, in a way that the placement does not show.
            links[:, layer] = sent.crossings, sent.crossings if self._plans_batches(setting) else sent.busiest
        return _Scored(routes, *rest, *links)

    def _plan_steps(self, job: str, _: float) -> int:
        """Estimate the steps during which a server makes a plan. The time here would differ from run to run."""
        seconds = planning_seconds(job, self.layers, self.setup.ranks)
        # A GPU's host runs a step ahead of it, and so a window's counts reach the host a step after it has closed.
        return 1 + bool(self.setup.hardware.gpu) + int(seconds * 1e3 / max(self._step_ms, 1e-3 * self.layers))


def _by_moonep_rule(step: np.ndarray, placements: np.ndarray, ranks: int) -> StepWork:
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
    return StepWork(routes, experts, copies, within, np.zeros(()))
