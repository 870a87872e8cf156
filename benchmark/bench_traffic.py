"""Estimate a prefill layer's speed over plain SGLang at its best, from real tokens' routes.

    python -m benchmark.bench_traffic ROUTES.npz [MORE.npz ...] [--score OTHER.npz] [--tokens 700]
    python -m benchmark.bench_traffic --drawn V3_FOLDER

Each file has `topk_ids` and `seq_lens`. Alternate requests are fitted and scored, unless --score names other traffic.
Routes and crossings are counted. The times are V3's on nodes of H100s, so they are estimates.
"""

import argparse
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmark.loads import PAIRS, read_load, read_requests, sglang_placement, timed
from sglang_ep import plan_placement
from sglang_ep.config import BALANCED
from sglang_ep.formats.trace import count_routes
from sglang_ep.planning.cost.crossings import even_crossings, unit_of
from sglang_ep.planning.cost.model import CostModel, gpu_costs
from sglang_ep.planning.cost.model_shape import MODELS
from sglang_ep.planning.cost.timings import GPUS, NODE_SIZE
from sglang_ep.planning.loads import SAMPLED_TOKENS
from sglang_ep.planning.placement.rebalance import RebalancePolicy
from sglang_ep.planning.traffic.layer_traffic import TimeModel
from sglang_ep.simulator.crossings import DYNAMIC, STATIC, send
from sglang_ep.simulator.methods import LP_US
from sglang_ep.simulator.tokens import Router, draw_tokens

V3, STEP_TOKENS = MODELS["v3"], 4096
# A layer's attention and all else, which overlap can hide travel behind: two fifths of a step on one node.
REST_US = 2900


class Layout(NamedTuple):
    nodes: int
    ranks: int
    replicas: int
    waterfill: bool


# A model with few experts has 8 ranks, however many nodes these stand for.
SMALL = [(1, 8, 0, True), (1, 8, 8, True), (2, 8, 8, True), (4, 8, 0, False), (4, 8, 8, False), (4, 8, 8, True)]
LARGE = [(1, 8, 0, True), (1, 8, 32, True), (2, 16, 16, True), (4, 32, 0, False), (4, 32, 32, False), (4, 32, 32, True)]


class Figures(NamedTuple):
    """Means over the layers. crossings: on the busiest link. The rest are times; even: with a perfect balance."""

    crossings: float
    balancedness: float
    plain: float
    overlapped: float
    even: float


def measure(tokens: np.ndarray, placement: np.ndarray, layout: Layout, dispatch: str, cost: float = 0) -> Figures:
    """tokens: [tokens, layers, top_k]. placement: [layers, slots]."""
    (nodes, ranks, _, waterfill), top_k = layout, tokens.shape[2]
    model, units = CostModel.of(GPUS["h100"], V3, "prefill", nodes), ranks // unit_of(ranks, nodes)
    # Even routes take as long to carry as V3's do.
    as_v3 = even_crossings(V3.experts, V3.top_k, units) / even_crossings(placement.max() + 1, top_k, units)
    active, mean, layers = np.full(ranks, V3.experts / nodes / NODE_SIZE), STEP_TOKENS * V3.top_k, []
    for own, slots in zip(tokens.swapaxes(0, 1), placement, strict=True):
        sent = send(own, slots, ranks, nodes, dispatch, cost, waterfill)
        # The shared expert's time is left out on both sides, but for how unevenly it is dealt.
        routes, crossings = mean * (1 + (sent.by_rank - sent.by_rank.mean()) / top_k), sent.busiest * as_v3
        plain, even = (model.layer_time(each, active, crossings) for each in (routes, np.full(ranks, mean)))
        overlapped = min(plain, model.overlapped_time(routes, active, REST_US, crossings))
        layers.append((sent.busiest, mean / routes.max(), plain, overlapped, even))
    return Figures(*np.mean(layers, axis=0))


def sglang_settings(load: np.ndarray, scored: np.ndarray, layout: Layout, groups: int | None) -> Iterator[Figures]:
    kinds = {None, groups if layout.nodes > 1 else None}
    for replicas, kept in product({0, layout.replicas}, kinds):
        nodes = layout.nodes if kept else 1
        placement = sglang_placement(load, ranks=layout.ranks, redundant=replicas, nodes=nodes, groups=kept)
        for dispatch, fills in product((STATIC, DYNAMIC), {False, layout.waterfill}):
            yield measure(scored, placement, layout._replace(waterfill=fills), dispatch)
        if replicas:
            # LPLB splits the routes about as the local split does, and takes time to solve for that.
            solved = measure(scored, placement, layout._replace(waterfill=False), BALANCED)
            yield solved._replace(**{name: getattr(solved, name) + LP_US for name in ("plain", "overlapped", "even")})


def compare(load: np.ndarray, fitted: np.ndarray, scored: np.ndarray, layout: Layout, groups: int | None) -> str:
    stock = list(sglang_settings(load, scored, layout, groups))
    best, quickest = min(stock, key=lambda each: each.plain), Figures(*np.min(stock, axis=0))
    options = {"ranks": layout.ranks, "redundant": layout.replicas, "nodes": layout.nodes}
    counted, cost = plan_placement(load, **options), gpu_costs(layout.nodes).crossing
    by_counts = measure(scored, counted, layout._replace(waterfill=False), BALANCED)
    ours = measure(
        scored, plan_placement(load, **options, tokens=fitted, shared=layout.waterfill), layout, BALANCED, cost
    )
    hidden = gpu_costs(layout.nodes).under_overlap().crossing
    placement = plan_placement(load, **options, tokens=fitted, shared=layout.waterfill, crossing_cost=hidden)
    at_first = measure(scored, placement, layout, BALANCED, hidden)
    overlapped = [quickest.overlapped / each.overlapped for each in (at_first, ours)]
    return (
        f"crossings {ours.crossings / best.crossings:.2f}, balancedness {ours.balancedness:.3f}, "
        f"speed {best.plain / ours.plain:.3f} (by counts alone {best.plain / by_counts.plain:.3f}), "
        f"over a perfect balance {quickest.even / ours.plain:.3f}, "
        f"with overlap {overlapped[0]:.3f} (at the full price {overlapped[1]:.3f})"
    )


def planning_seconds(before: np.ndarray, load: np.ndarray, tokens: np.ndarray, layout: Layout) -> float:
    """Time a rebalance from a placement for the counts `before`, for the most layers of V3 that one rank plans."""
    (nodes, ranks, replicas, waterfill), costs = layout, gpu_costs(layout.nodes)
    model, own = TimeModel(ranks, unit_of(ranks, nodes), costs.crossing, waterfill), -(-V3.moe_layers // ranks)
    policy = RebalancePolicy(ranks, costs.move, nodes, split=True, far=costs.far, time_model=model)
    layers = np.arange(own) % len(load)
    current = plan_placement(before[layers], ranks=ranks, redundant=replicas, nodes=nodes)
    given = load[layers][None].repeat(8, axis=0), current, tokens[:SAMPLED_TOKENS, layers].swapaxes(0, 1)
    return timed(policy.plan, *given, repeats=2)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("routes", type=Path, nargs="*")
    parser.add_argument("--score", type=Path)
    parser.add_argument("--drawn", type=Path, help="draw V3's tokens from its loads: they have only its groups")
    parser.add_argument("--tokens", type=int, default=SAMPLED_TOKENS, help="to fit on")
    parser.add_argument("--layer-step", type=int, default=6)
    parser.add_argument("--no-waterfill", action="store_true", help="for a model that has no shared expert")
    args, rng = parser.parse_args(), np.random.default_rng(0)
    layers = slice(args.layer_step // 2, None, args.layer_step)
    if bool(args.routes) == bool(args.drawn):
        parser.error("give either routes or --drawn")
    if args.drawn:
        router, loads = Router(V3.top_k, V3.groups, V3.top_groups), [read_load(args.drawn, name) for name in PAIRS[0]]
        fitted, scored = (
            np.stack([draw_tokens(own, router, count, rng) for own in load[layers]], axis=1)
            for load, count in zip(loads, (args.tokens, 4 * SAMPLED_TOKENS), strict=True)
        )
        load, layouts, groups = loads[0][layers], LARGE, V3.groups
    else:
        requests = read_requests(args.routes)
        halves = (requests, read_requests([args.score])) if args.score else (requests[::2], requests[1::2])
        fitted, scored = (rng.permutation(np.concatenate(half)[:, layers]) for half in halves)
        fitted, layouts, groups = fitted[: args.tokens], SMALL, None
        load = count_routes(fitted, max(fitted.max(), scored.max()) + 1)
    for layout in dict.fromkeys(Layout(*each[:3], each[3] and not args.no_waterfill) for each in layouts):
        print(f"{layout}: {compare(load, fitted, scored, layout, groups)}", flush=True)
    if args.drawn:
        seconds = planning_seconds(load, loads[1][layers], scored, layout := Layout(*LARGE[-1]))
        print(f"A rebalance takes one of {layout.ranks} ranks {seconds:.1f} s to plan")


if __name__ == "__main__":
    main()
