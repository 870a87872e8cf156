"""The part of `plan_placement` that uses tokens: improve on the plan for the counts, where other tokens agree."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from sglang_ep.planning.loads import arrivals
from sglang_ep.planning.placement.budget import Choices, choose
from sglang_ep.planning.split import Ints
from sglang_ep.planning.traffic.layer_plan import LEAST_TOKENS, Evidence, Search, list_options, plan_layer
from sglang_ep.planning.traffic.layer_traffic import TimeModel
from sglang_ep.planning.traffic.moves import holders, keeps_groups, move_prices, within_groups

# From a current placement, there is a search for each of these: the part of the time that moving every slot must save.
_MOVE_PRICES = (1.0, 0.25, 0.06)
_MOST_THREADS = 8


def fresh_by_time(
    model: TimeModel, load: np.ndarray, tokens: list[Ints], planned: Ints, nodes: int, groups: int
) -> Ints:
    """Improve each layer's placement by its estimated time, where moves cost nothing.

    load: [layers, steps, experts]. tokens: each layer's, from `shuffled`. planned: [layers, slots] by counts.
    """

    def plan(steps: np.ndarray, tokens: Ints, start: Ints) -> Ints:
        if len(tokens) < LEAST_TOKENS or not steps.any():
            return start
        prices = within_groups(np.zeros((model.ranks, steps.shape[1])), start, nodes, groups)
        searches = [Search(start, prices, effort=0.25), Search(start, prices, hot=True)]
        return plan_layer(Evidence(model, steps, tokens), start, [], searches, lambda option: option.doubt).placement

    with planning_threads() as pool:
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
    with planning_threads() as pool:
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
    """List one layer's placements by their moves. load: [steps, experts]."""
    ranks, experts, evidence = model.ranks, load.shape[1], Evidence(model, load, tokens)
    # The plan for the counts has mended a placement that has an expert twice on a rank, or splits a group.
    start = old if _is_valid(old, ranks, experts, nodes, groups) else planned
    searches, each_slot = [], evidence.fitted.time(old) / len(old)
    for part in (*_MOVE_PRICES, tolerance):
        prices = move_prices(old, ranks, nodes, experts, 0.9 * part * each_slot, part * each_slot)
        searches.append(Search(start, within_groups(prices, start, nodes, groups), hot=part < 0.1, effort=0.5))
    unchanged, *others = list_options(evidence, old, [start, planned], searches)
    options = [unchanged, *sorted(others, key=lambda option: option.moves)]
    times = np.array([option.time + option.doubt * bool(option.search) for option in options]) * load.sum()
    moves, placements = np.array([option.moves for option in options]), [option.placement for option in options]
    return Choices(moves, times, int(start is not old)), np.array(placements)


def _is_valid(slots: Ints, ranks: int, experts: int, nodes: int, groups: int) -> bool:
    once = holders(slots, ranks, experts).sum() == len(slots) or math.ceil(len(slots) / ranks) > experts
    return bool(once) and keeps_groups(slots, experts, nodes, groups)


def planning_threads() -> ThreadPoolExecutor:
    """Return a pool to plan layers in. Threads suffice, since the searches release the GIL."""
    return ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
