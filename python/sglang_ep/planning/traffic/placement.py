"""The part of `plan_placement` that uses tokens: improve on the plan for the counts, where other tokens agree."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from sglang_ep.planning.metrics import arrivals
from sglang_ep.planning.placement.budget import Choices, choose
from sglang_ep.planning.split import Ints
from sglang_ep.planning.traffic.layer_traffic import LayerTraffic, TimeModel
from sglang_ep.planning.traffic.moves import LEAST_TOKENS, SURE, Halves, holders, keep_rows, move_prices, within_groups

# From a current placement, there is a search for each of these: the part of the time that moving every slot must save.
_MOVE_PRICES = (1.0, 0.25, 0.06)
_MOST_THREADS = 8


def fresh_by_time(
    model: TimeModel, load: np.ndarray, tokens: list[Ints], planned: Ints, nodes: int, groups: int, effort: float = 1
) -> Ints:
    """load: [layers, experts]. tokens: each layer's, from `shuffled`. planned: [layers, slots] for the counts."""

    def plan(load: np.ndarray, tokens: Ints, start: Ints) -> Ints:
        if len(tokens) < LEAST_TOKENS or not load.any():
            return start
        prices = within_groups(np.zeros((model.ranks, len(load))), start, nodes, groups)
        fitted, judged, whole = Halves.of(model, tokens, load, load)
        # If a plan for half of the tokens is no gain on the others, they are too few, or are chosen by chance.
        if judged.time(fitted.improve(start, prices, hot=True, effort=effort / 4)) >= judged.time(start):
            return start
        return whole.improve(start, prices, hot=True, effort=effort)

    with _threads() as pool:
        return np.stack(list(pool.map(plan, load, tokens, planned)))


def moved_by_time(
    model: TimeModel,
    load: np.ndarray,
    tokens: list[Ints],
    planned: Ints,
    nodes: int,
    groups: int,
    *,
    current: Ints,
    tolerance: float,
    max_moves: float,
) -> Ints:
    """As `fresh_by_time`, but with the fewest moves from `current` that come within `tolerance` of the best time."""
    usable = [layer for layer, own in enumerate(tokens) if len(own) >= LEAST_TOKENS and load[layer].any()]
    search = partial(_options, model, nodes, groups, tolerance)
    with _threads() as pool:
        found = list(
            pool.map(search, load[usable], [tokens[layer] for layer in usable], planned[usable], current[usable])
        )
    left = max_moves - np.delete(arrivals(current, planned, model.ranks), usable, axis=0).sum()
    goal = sum(choices.peaks[choices.repair :].min() for choices, _ in found) / (1 - tolerance)
    result, chosen = planned.copy(), choose([choices for choices, _ in found], goal, left, must_repair=True)
    for layer, (_, placements), choice in zip(usable, found, chosen, strict=True):
        result[layer] = placements[choice]
    return result


def _options(
    model: TimeModel,
    nodes: int,
    groups: int,
    tolerance: float,
    load: np.ndarray,
    tokens: Ints,
    planned: Ints,
    old: Ints,
) -> tuple[Choices, Ints]:
    """List one layer's placements by their moves, and time them on the tokens that they were not fitted to."""
    ranks, experts = model.ranks, len(load)
    fitted, judged, _ = Halves.of(model, tokens, load, load)
    # The plan for the counts has mended a placement that has an expert twice on a rank, or splits a group.
    start = old if _is_valid(old, ranks, experts, nodes, groups) else planned
    plans, each_slot = [start, planned], fitted.time(old) / len(old)
    for part in (*_MOVE_PRICES, tolerance):
        prices = move_prices(old, ranks, nodes, experts, 0.9 * part * each_slot, part * each_slot)
        prices = within_groups(prices, start, nodes, groups)
        plans.append(keep_rows(old, fitted.improve(start, prices, hot=part < 0.1, effort=0.5), ranks))
    moves = arrivals(np.tile(old, (len(plans), 1)), plans, ranks).sum(axis=1)
    times = np.array([_surely(judged, plan, count) for plan, count in zip(plans, moves, strict=True)])
    times[1] = judged.time(planned)
    order, repair = np.argsort(moves, kind="stable"), int(start is not old)
    all_times = np.append(judged.time(old), times[order]) * load.sum()
    return Choices(np.append(0, moves[order]), all_times, repair), np.array([old, *np.array(plans)[order]])


def _surely(judged: LayerTraffic, plan: Ints, moves: int) -> float:
    return judged.time(plan) + SURE * judged.noise(moves / len(plan))


def _is_valid(slots: Ints, ranks: int, experts: int, nodes: int, groups: int) -> bool:
    once = holders(slots, ranks, experts).sum() == len(slots) or math.ceil(len(slots) / ranks) > experts
    return bool(once and (not groups or holders(slots // (experts // groups), nodes, groups).sum() == groups))


def _threads() -> ThreadPoolExecutor:
    """The search releases the GIL."""
    return ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
