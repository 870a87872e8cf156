"""The ways of balancing that `simulate` compares, each replayed as a server would run it."""

from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from sglang_ep.cli.hardware import LEAST_KV_TOKENS, Hardware
from sglang_ep.cli.terminal import Result
from sglang_ep.cli.traffic import Timeline, Traffic
from sglang_ep.config import EpConfig, Plan
from sglang_ep.eplb.replay import Deployment, Replay, Work
from sglang_ep.eplb.steps import DECODE, PHASES, PREFILL
from sglang_ep.planning.cost_model import CostModel, Costs
from sglang_ep.planning.eplb_rule import eplb_rule
from sglang_ep.planning.metrics import arrivals, balancedness
from sglang_ep.planning.moonep_rule import moonep_rule
from sglang_ep.planning.placement.plan import plan_placement
from sglang_ep.planning.plain_dispatch import replica_numbers
from sglang_ep.planning.rebalance import RebalancePolicy
from sglang_ep.traces.placement import in_order


class Method(NamedTuple):
    title: str
    placement: str
    dispatch: str


METHODS = {
    "none": Method("No balancing", "in order", "dynamic"),
    "eplb": Method("SGLang's EPLB", "eplb", "SGLang's"),
    "incremental": Method("incremental + dynamic", "incremental", "dynamic"),
    # In decode, `balanced` is the table.
    "table": Method("incremental + balanced", "incremental", "balanced"),
    "balanced": Method("incremental + balanced", "incremental", "balanced"),
    "moonep_rule": Method("MoonEP's rule", "in order", "rule"),
    "moonep": Method("moonep", "in order", "moonep"),
    "incremental_moonep": Method("incremental + moonep", "incremental", "moonep"),
}
# A decode server's cache must hold its batch, at no less than this many tokens a request.
_LEAST_CONTEXT = 1024


class Setting(NamedTuple):
    """redundant: over all ranks. slots: prefetch slots on each. shared: by the layers."""

    method: str
    redundant: int
    slots: int = 0
    shared: bool = False


@dataclass(frozen=True)
class Setup:
    """static: SGLang's EPLB runs with its `static` dispatch, and otherwise with `dynamic`. exact: as --moonep-plan."""

    ranks: int
    nodes: int
    groups: int | None
    interval: int
    hardware: Hardware
    static: bool
    exact: bool
    moe_share: float


class Replayed(NamedTuple):
    """work: each [steps, layers, ranks]. moves: [rebalances, layers, ranks]."""

    work: Work
    moves: np.ndarray


class Comparison:
    """On one number of ranks, and one timeline."""

    def __init__(self, traffic: Traffic, timeline: Timeline, setup: Setup) -> None:
        self._traffic, self.timeline, self.setup = traffic, timeline, setup
        self.layers, self.experts = timeline.scored[0].shape
        self.costs: dict[str, CostModel] = {phase: setup.hardware.costs(phase, setup.nodes) for phase in PHASES}
        self._is_prefill = np.array([timeline.is_prefill(step) for step in timeline.scored])
        self._placed: dict[tuple[str, int, bool], list[np.ndarray]] = {}

    @cached_property
    def planner_costs(self) -> Costs:
        return Costs.of(self.costs[PREFILL], self.costs[DECODE])

    def memory(self, setting: Setting) -> Result:
        hardware, ranks, size = self.setup.hardware, self.setup.ranks, self.setup.hardware.expert_mb / 1e3
        moves = METHODS[setting.method].placement != "in order"
        parts = {
            "replicas": setting.redundant / ranks * self.layers * size,
            "slots": setting.slots * (2 if setting.shared else self.layers) * size,
            # SGLang's EPLB takes as much, while it rebalances.
            "staging": moves * (self.experts + setting.redundant) / ranks * size,
        }
        tokens = hardware.kv_tokens(ranks, extra := sum(parts.values()))
        least = max(LEAST_KV_TOKENS, self.timeline.tokens * _LEAST_CONTEXT * (not self._is_prefill.any()))
        return {
            "extra_gb_per_rank": extra,
            "memory_gb": parts | {"weights": hardware.weights_gb(ranks) if hardware.known else None},
            "kv_tokens_per_rank": tokens,
            "fits": None if tokens is None else tokens >= least,
        }

    def score(self, setting: Setting, rest_us: float = 0) -> Result:
        """rest_us: what a layer takes besides its MoE part."""
        (work, moves), setup, dispatch = self._replay(setting), self.setup, METHODS[setting.method].dispatch
        steps, moving = len(work.routes), self.costs[PREFILL]
        plain, overlapped, by_rank = 0.0, 0.0, np.zeros(work.routes.shape)
        for phase, chosen in ((PREFILL, self._is_prefill), (DECODE, ~self._is_prefill)):
            costs, (routes, active, copies) = self.costs[phase], (part[chosen] for part in work)
            if chosen.any():
                time = costs.layer_time(routes, active) + self._copy_time(setting, phase, routes, active, copies)
                # An operator would not use overlap where it is slower.
                overlap = costs.overlapped_time(routes, active, rest_us).sum()
                plain, overlapped = plain + time.sum(), overlapped + min(overlap, time.sum())
                by_rank[chosen] = costs.rank_time(routes, active)
        # Ranks receive at the same time, so a layer's moves take as long as its busiest receiver's.
        rebalancing = moves.max(axis=2).sum(axis=1).mean() * moving.move_us / setup.interval
        copies, moved = float(work.copies.sum() / steps), float(moves.sum() / len(moves))
        # The rule is charged only for the slots that it filled here.
        held = setting._replace(slots=int(work.copies.max())) if dispatch == "rule" else setting
        return {
            "method": setting.method,
            "redundant": setting.redundant,
            "prefetch_slots": held.slots,
            "slot_memory": ("shared" if setting.shared else "per-layer") if held.slots else None,
            "balancedness": balancedness(work.routes),
            "time_balancedness": balancedness(by_rank),
            "moves_per_rebalance": int(moves[0].sum()),
            "copies_per_step": copies,
            "moved_mb_per_step": (copies + moved / setup.interval) * moving.expert_mb,
            **self.memory(held),
            "estimated_ms_per_step": float(plain / steps + rebalancing) / 1e3,
            "estimated_ms_with_overlap": float(
                (plain if dispatch in ("rule", "moonep") else overlapped) / steps + rebalancing
            )
            / 1e3,
        }

    def _copy_time(
        self, setting: Setting, phase: str, routes: np.ndarray, active: np.ndarray, copies: np.ndarray
    ) -> np.ndarray:
        """[steps, layers]"""
        costs, dispatch = self.costs[phase], METHODS[setting.method].dispatch
        if dispatch == "rule" or (dispatch == "moonep" and self.setup.exact):
            return copies.max(axis=2) * costs.copy_us + costs.plan_us
        if setting.shared:
            # They run behind the layer before, but on the links that its tokens need.
            return copies.max(axis=2) * costs.copy_us
        # A lasting slot's copy runs behind the whole step, and holds it up only if it takes longer.
        late = copies.sum(axis=1).max(axis=1) * costs.move_us - costs.layer_time(routes, active).sum(axis=1)
        return late.clip(0)[:, None] / np.full(self.layers, self.layers)

    def _replay(self, setting: Setting) -> Replayed:
        placements, ranks, done = self._placements(setting), self.setup.ranks, []
        replay = Replay(self._deployment(setting), placements[0])
        for period, placement in zip(self.timeline.periods, placements, strict=False):
            replay.move_to(placement)
            for run in period.runs:
                for index, step in enumerate(run.steps):
                    if index < run.warm_up:
                        replay.skip(step[None], self.timeline.is_prefill(step))
                    elif setting.method == "moonep_rule":
                        done.append(_by_moonep_rule(step, placement, ranks))
                    else:
                        done.append(replay.step(step[None], self.timeline.is_prefill(step)))
        moves = [arrivals(old, new, ranks) for old, new in pairwise(placements)]
        return Replayed(Work(*np.stack(done, axis=1)), np.stack(moves))

    def _deployment(self, setting: Setting) -> Deployment:
        setup, dispatch = self.setup, METHODS[setting.method].dispatch
        config = EpConfig(
            moonep_prefetch_slots=setting.slots,
            moonep_plan="exact" if setup.exact else "ahead",
            moonep_slot_memory="shared" if setting.shared else "per-layer",
            plan=Plan(balanced=dispatch in ("balanced", "moonep"), moonep=dispatch == "moonep"),
        )
        costs = self.planner_costs
        if not self._traffic.per_step and not setting.shared and not setup.exact:
            # A few drawn steps stand for a whole interval, over which a lasting copy is repaid.
            costs = costs._replace(copy=costs.copy * len(self.timeline.periods[0].runs[0].steps) / setup.interval)
        return Deployment(
            config,
            setup.ranks,
            setup.nodes,
            costs,
            static=dispatch == "SGLang's" and setup.static,
            hierarchical=bool(setup.groups),
            plans_decode=config.plans_batches,
        )

    def _placements(self, setting: Setting) -> list[np.ndarray]:
        """[MoE layers, slots] as fitted, and after each period's rebalance."""
        _, kind, dispatch = METHODS[setting.method]
        key = kind, setting.redundant, dispatch != "dynamic" and kind == "incremental"
        if key not in self._placed:
            self._placed[key] = self._plan(*key)
        return self._placed[key]

    def _plan(self, kind: str, redundant: int, split: bool) -> list[np.ndarray]:
        setup, traffic, periods = self.setup, self._traffic, self.timeline.periods
        layout: dict[str, Any] = {
            "ranks": setup.ranks,
            "redundant": redundant,
            "nodes": setup.nodes,
            "groups": setup.groups,
        }
        if kind == "in order":
            return [in_order(self.layers, self.experts, self.experts + redundant)] * (len(periods) + 1)
        if kind == "eplb":
            totals = traffic.fitted.sum(axis=0, dtype=np.float64)[traffic.is_moe]
            return list(map(partial(eplb_rule, **layout), [totals, *(period.window.sum(axis=0) for period in periods)]))
        placements = [plan_placement(traffic.fitted, **layout)[traffic.is_moe]]
        costs = self.costs[PREFILL]
        for period in periods:
            # A window shorter than the interval has to repay only its share of the moves.
            move_cost = costs.in_routes(costs.move_us) * period.window_steps / setup.interval
            policy = RebalancePolicy(setup.ranks, move_cost, setup.nodes, setup.groups, split=split)
            placements.append(policy.next_placement(period.window, period.window_steps, placements[-1]))
        return placements


def _by_moonep_rule(step: np.ndarray, placements: np.ndarray, ranks: int) -> Work:
    homes, done = np.arange(placements.shape[1]) // (placements.shape[1] // ranks), []
    for counts, placement in zip(step, placements, strict=True):
        replicas, at_home = np.bincount(placement)[placement], np.zeros((len(counts), ranks), np.int64)
        np.add.at(at_home, (placement, homes), (counts[placement] + replica_numbers(placement)) // replicas)
        routes = moonep_rule(at_home)
        active = routes > 0
        experts = active.sum(axis=0)
        active[placement, homes] = False
        done.append((routes.sum(axis=0), experts, active.sum(axis=0)))
    return Work(*np.stack(done, axis=1))
