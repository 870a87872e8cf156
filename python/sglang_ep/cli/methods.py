"""The ways of balancing that `simulate` compares, on one number of ranks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sglang_ep.cli import dispatch_replay
from sglang_ep.cli.dispatch_replay import Work
from sglang_ep.cli.terminal import Result
from sglang_ep.cli.traffic import Replay, Traffic
from sglang_ep.planning.cost_model import CostModel
from sglang_ep.planning.eplb_rule import eplb_rule
from sglang_ep.planning.metrics import arrivals, balancedness
from sglang_ep.planning.placement.plan import plan_placement
from sglang_ep.planning.rebalance import RebalancePolicy
from sglang_ep.traces.placement import in_order


class Method(NamedTuple):
    title: str
    placement: str
    dispatch: str


METHODS = {
    "none": Method("No balancing", "in order", "plain"),
    "eplb": Method("SGLang's EPLB", "eplb", "plain"),
    "incremental": Method("incremental", "incremental", "plain"),
    "table": Method("incremental + decode's table", "incremental", "table"),
    "balanced": Method("incremental + balanced", "incremental", "balanced"),
    "moonep_rule": Method("MoonEP's rule", "in order", "rule"),
    "moonep": Method("moonep", "in order", "moonep"),
    "incremental_moonep": Method("incremental + moonep", "incremental", "moonep"),
}
# DeepEP's low-latency mode, which decode runs, is usually set up for no more tokens on a rank.
_DECODE_TOKENS = 256


@dataclass(frozen=True)
class Setup:
    ranks: int
    nodes: int
    groups: int | None
    redundant: int
    prefetch_slots: int
    interval: int
    costs: CostModel


def compare(traffic: Traffic, setup: Setup, advance: Callable[[float], None]) -> Iterator[Result]:
    """Each method's figures, no balancing first; the table's only if the steps are as small as decode's.

    advance: told of the work done, `ranks` for each method.
    """
    replay, costs = traffic.replay(setup.ranks, setup.costs.top_k, setup.interval), setup.costs
    layers, experts = replay.scored.shape[1:]
    placements, baseline = _placements(traffic, replay, setup), 0.0
    decoding = np.median(replay.scored.sum(axis=2)) <= _DECODE_TOKENS * setup.ranks * costs.top_k
    for name, method in METHODS.items():
        if method.dispatch == "table" and not decoding:
            advance(setup.ranks)
            continue
        placement, following = placements[method.placement]
        by_layer = []
        for layer, row in enumerate(placement):
            by_layer.append(_work(method.dispatch, replay, layer, row, setup))
            advance(setup.ranks / layers)
        routes, active, copies = np.stack(by_layer, axis=2)
        moves = arrivals(placement, following, setup.ranks)

        time_us = costs.layer_time(routes, active, copies, method.dispatch in ("rule", "moonep")).sum() / len(routes)
        time_us += moves.max(axis=1).sum() * costs.copy_us / setup.interval
        baseline = baseline or time_us
        # The rule is charged only for the slots that it filled here.
        prefetch = {"moonep": setup.prefetch_slots, "rule": int(copies.max())}.get(method.dispatch, 0)
        spare = (placement.shape[1] - experts) / setup.ranks + prefetch
        yield {
            "method": name,
            "balancedness": balancedness(routes),
            "time_balancedness": balancedness(costs.rank_time(routes, active)),
            "moves_per_rebalance": int(moves.sum()),
            "copies_per_step": float(copies.sum() / len(routes)),
            "moved_mb_per_step": float((copies.sum() / len(routes) + moves.sum() / setup.interval) * costs.expert_mb),
            "extra_gb_per_rank": spare * layers * costs.expert_mb / 1e3,
            "estimated_ms_per_step": float(time_us / 1e3),
            "estimated_speed_up": float(baseline / time_us),
        }


def _placements(traffic: Traffic, replay: Replay, setup: Setup) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each kind's [MoE layers, slots] as fitted, and after the next rebalance."""
    layers, experts = replay.scored.shape[1:]
    layout: dict[str, Any] = {
        "ranks": setup.ranks,
        "redundant": setup.redundant,
        "nodes": setup.nodes,
        "groups": setup.groups,
    }
    unplanned = in_order(layers, experts, experts + -experts % setup.ranks)
    totals = traffic.fitted.sum(axis=0, dtype=np.float64)[traffic.is_moe]
    ours = plan_placement(traffic.fitted, **layout)[traffic.is_moe]
    # A window shorter than the interval has to repay only its share of the moves.
    move_cost = setup.costs.copy_cost * replay.window_steps / setup.interval
    policy = RebalancePolicy(setup.ranks, move_cost, setup.nodes, setup.groups)
    return {
        "in order": (unplanned, unplanned),
        "eplb": (eplb_rule(totals, **layout), eplb_rule(replay.window.sum(axis=0), **layout)),
        "incremental": (ours, policy.decide(replay.window, replay.window_steps, ours).placement),
    }


def _work(dispatch: str, replay: Replay, layer: int, placement: np.ndarray, setup: Setup) -> Work:
    steps = replay.scored[:, layer]
    if dispatch == "plain":
        return dispatch_replay.plain(steps, placement, setup.ranks)
    if dispatch == "table":
        return dispatch_replay.by_table(steps, replay.warm_up[:, layer], placement, setup.ranks, setup.costs)
    if dispatch == "rule":
        return dispatch_replay.by_moonep_rule(steps, placement, setup.ranks)
    if dispatch == "balanced":
        return dispatch_replay.by_local_split(steps, placement, setup.ranks)
    warmed = np.concatenate((replay.warm_up[:, layer], steps))
    work = dispatch_replay.by_moonep(warmed, placement, setup.ranks, setup.nodes, setup.prefetch_slots, setup.costs)
    return Work(*(part[-len(steps) :] for part in work))
