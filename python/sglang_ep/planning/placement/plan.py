"""`plan_placement`: check the arguments, search each layer, and choose among what the searches offer."""

import heapq
import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sglang_ep.jit import cached
from sglang_ep.planning.checks import checked_nodes, load_steps, non_negative, regular_array, whole_matrix, whole_number
from sglang_ep.planning.cost.crossings import unit_of
from sglang_ep.planning.dispatch.route_tokens import checked_crossing_cost
from sglang_ep.planning.loads import arrivals, holders
from sglang_ep.planning.placement.layout import Floats
from sglang_ep.planning.placement.search import Found, Request, search_layer
from sglang_ep.planning.split import EMPTY, Ints
from sglang_ep.planning.traffic.layer_plan import LEAST_TOKENS, Evidence, list_options, plan_layer
from sglang_ep.planning.traffic.layer_traffic import Search, TimeModel, shuffled
from sglang_ep.planning.traffic.moves import keep_rows, move_prices, within_groups

_MOST_SLOTS = 2**13


def plan_placement(
    load: ArrayLike,
    *,
    ranks: int,
    redundant: int = 0,
    nodes: int = 1,
    groups: int | None = None,
    current: ArrayLike | None = None,
    tolerance: float = 0.005,
    max_moves: int | None = None,
    split: bool = False,
    tokens: ArrayLike | None = None,
    shared: bool = False,
    crossing_cost: float | None = None,
) -> Ints:
    """Choose each layer's replicas and their ranks, so that the busiest rank is as light as can be.

    Deterministic. The arguments are not changed. An expert's load is taken to split evenly over its replicas.
    With `tokens`, the plan is for the routing of `route_tokens`, and lightens the busiest link too.

    load: [layers, experts] or [steps, layers, experts]. A layer with no load stays as it is.
    nodes: the ranks form this many equal runs, and moves within one are preferred.
    groups: the experts form this many equal runs, and each is kept within one node.
    current: [layers, experts + redundant] where the experts are now. One that stays on a rank keeps its slot.
    tolerance: the balancedness, or with tokens the part of the time, given up to save moves from `current`.
    max_moves: the most experts, over all layers, that may arrive on a rank that lacked them.
    split: routes will be split over replicas as `balanced` does, so move from `current` only what that cannot even out.
    tokens: [tokens, layers, top_k] a sample of the routers' choices, -1 for none. A row need not be the same token in
    each layer. shared, crossing_cost: as `route_tokens` takes them. They matter only with tokens.

    Returns int [layers, experts + redundant]: the logical expert in each slot, rank by rank.
    Raises ValueError, naming the argument, for a bad shape or value.
    """
    steps = load_steps("load", load)
    layers, experts = steps.shape[1:]
    ranks = whole_number("ranks", ranks, 1, _MOST_SLOTS)
    slots = experts + whole_number("redundant", redundant, 0, _MOST_SLOTS - experts)
    if spare := slots % ranks:
        nearest = " or ".join(str(count) for count in (redundant - spare, redundant - spare + ranks) if count >= 0)
        raise ValueError(f"{experts} experts plus redundant={redundant} do not divide by ranks={ranks}; try {nearest}")
    nodes = checked_nodes(nodes, ranks)
    if groups is not None and (experts % whole_number("groups", groups, 1, experts) or groups % nodes):
        raise ValueError(f"groups={groups} must divide the {experts} experts, and be a multiple of nodes={nodes}")
    groups = int(groups) if groups and nodes > 1 else 0
    tolerance = min(non_negative("tolerance", tolerance, highest=1), 0.999)
    if max_moves is not None and current is None:
        raise ValueError("max_moves needs current, since moves are counted from it")
    budget = math.inf if max_moves is None else whole_number("max_moves", max_moves, 0, 2**62)
    price = checked_crossing_cost(crossing_cost, nodes)
    sample = None if tokens is None else _checked_tokens(tokens, layers, experts)
    old = None if current is None else _checked(current, layers, experts, slots)

    split = bool(split and slots > experts and old is not None)
    request = Request(experts, slots, ranks, nodes, groups, tolerance, budget, split)
    planned = _by_counts(request, steps, old)
    if sample is None or not price or ranks == 1:
        return planned
    model = TimeModel(ranks, unit_of(ranks, nodes), price, int(bool(shared)))
    return _by_time(request, model, steps, sample, planned, old)


def warm_up_placement() -> None:
    """Compile the planner, or load it from Numba's cache."""
    for current in (None, [[0, 1, 2, 3]]):
        plan_placement([[[3, 3, 1, 1]], [[4, 2, 1, 1]]], ranks=2, current=current)
    plan_placement([[3, 3, 1]], ranks=2, redundant=1, current=[[0, 1, 2, 0]], split=True)
    # With groups, the search also imports SciPy.
    plan_placement([[1, 1]], ranks=2, nodes=2, groups=2, current=[[0, 1]])


def _checked(current: ArrayLike, layers: int, experts: int, slots: int) -> Ints:
    placement = whole_matrix("current", current, "[layers, experts + redundant]", lowest=0, highest=experts - 1)
    if placement.shape != (layers, slots):
        raise ValueError(f"current must have shape {(layers, slots)} for this load, got {placement.shape}")
    if not (held := holders(placement, layers, experts)).all():
        layer, expert = np.argwhere(~held)[0]
        raise ValueError(f"current has no slot for expert {expert} in layer {layer}")
    return placement


def _checked_tokens(tokens: ArrayLike, layers: int, experts: int) -> list[Ints]:
    """Return each layer's sample, shuffled."""
    array = regular_array("tokens", tokens, "[tokens, layers, top_k]")
    if array.ndim != 3 or array.shape[1] != layers:
        raise ValueError(f"tokens must have shape [tokens, {layers}, top_k] for this load, got {array.shape}")
    by_layer = array.swapaxes(0, 1)
    return [shuffled(whole_matrix("tokens", own, "", lowest=EMPTY, highest=experts - 1)) for own in by_layer]


# Spend moves on the layers where they gain the most.


class Choices(NamedTuple):
    """One layer's choices: the moves of each, rising from 0, and its summed peaks. Choice 0 changes nothing.

    repair: the first choice that fixes an invalid current placement, or 0 if that is valid.
    """

    moves: Ints
    peaks: Floats
    repair: int


def _choose(layers: Sequence[Choices], goal: float, max_moves: float, *, must_repair: bool) -> list[int]:
    """Pick each layer's choice, so that the peaks add up to the goal in few moves, or as near as `max_moves` allows."""
    chosen, left = [0] * len(layers), max_moves
    for index in np.argsort([layer.moves[layer.repair] for layer in layers], kind="stable"):
        if (moves := layers[index].moves[layers[index].repair]) <= left:
            chosen[index], left = layers[index].repair, left - moves
    excess = _improve(layers, chosen, goal, left)
    if excess > 0 and max_moves < math.inf and not must_repair:
        # There are too few moves for the goal, so those spent on repairs may do more for the balance elsewhere.
        unrepaired = [0] * len(layers)
        if _improve(layers, unrepaired, goal, max_moves) < excess:
            return unrepaired
    return chosen


def _improve(layers: Sequence[Choices], chosen: list[int], goal: float, left: float) -> float:
    """Advance `chosen` in place, spending at most `left` moves. Returns how far above the goal the peaks end."""

    def next_step(index: int) -> None:
        """Queue the later choice that gains the most for each further move."""
        (moves, peaks, _), now = layers[index], chosen[index]
        later, merit = _best_step(moves, peaks, now, float(left), excess)
        if later > now:
            heapq.heappush(queue, (-merit, index, later))

    queue: list[tuple[float, int, int]] = []
    excess = sum(layer.peaks[choice] for layer, choice in zip(layers, chosen, strict=True)) - goal
    for index in range(len(layers)):
        next_step(index)
    while queue and excess > 0:
        _, index, later = heapq.heappop(queue)
        (moves, peaks, _), now = layers[index], chosen[index]
        if moves[later] - moves[now] <= left:
            left -= moves[later] - moves[now]
            excess -= peaks[now] - peaks[later]
            chosen[index] = later
        next_step(index)
    return excess


@cached()
def _best_step(moves: Ints, peaks: Floats, now: int, left: float, wanted: float) -> tuple[int, float]:
    best, highest = now, 0.0
    for later in range(now + 1, len(moves)):
        merit = min(peaks[now] - peaks[later], wanted) / max(moves[later] - moves[now], 0.5)
        if merit > highest and moves[later] - moves[now] <= left:
            best, highest = later, merit
    return best, highest


# Plan from the counts.


def _by_counts(request: Request, steps: np.ndarray, current: Ints | None) -> Ints:
    placement = np.tile(_in_order(request), (steps.shape[1], 1)) if current is None else current.copy()
    start = placement[:, :0] if current is None else current
    mean_loads, budget = steps.sum(axis=(0, 2), dtype=np.float64) / request.ranks, request.max_moves
    steps = steps.sum(axis=0, keepdims=True, dtype=np.float64) if request.split else steps

    def search(layer: int, thorough: bool) -> Found:
        return search_layer(request, steps[:, layer], mean_loads[layer], start[layer], thorough)

    found = {layer: search(layer, budget == math.inf) for layer in np.flatnonzero(mean_loads).tolist()}
    # A thorough search only adds options with many moves, so it is run only if the budget has moves to spare.
    if sum(options.moves[-1] for options in found.values()) < budget < math.inf:
        unsure = [layer for layer, options in found.items() if options.peaks[-1] > options.enough]
        found |= {layer: search(layer, True) for layer in unsure}
    if current is None:
        for layer, options in found.items():
            placement[layer] = options.placements[-1]
        return placement

    choices, goal = [], 0.0
    for layer, (moves, peaks, _, enough, now) in found.items():
        # Every option is valid. So if none equals the current placement, that is invalid and needs a repair.
        mends = peaks <= now + 1e-9 if _keeps_groups(request, current[layer]) else peaks < np.inf
        repair = 0 if moves[0] == 0 and peaks[0] >= now - 1e-9 else int(mends.argmax()) + int(mends.any())
        choices.append(Choices(np.append(0, moves), np.append(now, peaks) * mean_loads[layer], repair))
        goal += enough * mean_loads[layer]
    chosen = _choose(choices, goal * (1 - 1e-9), budget, must_repair=request.groups > 0)
    for (layer, options), choice in zip(found.items(), chosen, strict=True):
        if choice:
            placement[layer] = keep_rows(current[layer], options.placements[choice - 1], request.ranks)
    return placement


def _in_order(request: Request) -> Ints:
    """Return the experts in order within each domain. With one domain, that is SGLang's trivial placement."""
    domains = np.arange(request.experts).reshape(request.nodes if request.groups else 1, -1)
    return domains[:, np.arange(request.slots // len(domains)) % domains.shape[1]].ravel()


def _keeps_groups(request: Request, slots: Ints) -> bool:
    """Whether each group of experts is in one node only."""
    experts, nodes, groups = request.experts, request.nodes, request.groups
    return not groups or bool(holders(slots // (experts // groups), nodes, groups).sum() == groups)


# Improve on the plan for the counts by each layer's estimated time, where other tokens than those fitted agree.


# From a current placement, there is a search for each of these: the part of the time that moving every slot must save.
_MOVE_PRICES = (1.0, 0.25, 0.06)
_MOST_THREADS = 8


def _by_time(
    request: Request, model: TimeModel, steps: np.ndarray, tokens: list[Ints], planned: Ints, current: Ints | None
) -> Ints:
    """From `current`, take the fewest moves that come within the tolerance of the best time."""

    def evidence(layer: int) -> Evidence:
        return Evidence(model, steps[:, layer], tokens[layer])

    usable = [layer for layer, own in enumerate(tokens) if len(own) >= LEAST_TOKENS and steps[:, layer].any()]
    # Threads suffice, since the searches release the GIL.
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        if current is None:
            plans = pool.map(lambda layer: _quickest(request, evidence(layer), planned[layer]), usable)
        else:
            found = list(
                pool.map(lambda layer: _options(request, evidence(layer), planned[layer], current[layer]), usable)
            )
            left = request.max_moves - np.delete(arrivals(current, planned, request.ranks), usable, axis=0).sum()
            goal = sum(choices.peaks[choices.repair :].min() for choices, _ in found) / (1 - request.tolerance)
            chosen = _choose([choices for choices, _ in found], goal, left, must_repair=True)
            plans = (placements[choice] for (_, placements), choice in zip(found, chosen, strict=True))
    for layer, placement in zip(usable, plans, strict=True):
        planned[layer] = placement
    return planned


def _quickest(request: Request, evidence: Evidence, planned: Ints) -> Ints:
    """Search one layer's placements where moves cost nothing."""
    prices = within_groups(np.zeros((request.ranks, request.experts)), planned, request.nodes, request.groups)
    searches = [Search(planned, prices, effort=0.25), Search(planned, prices, hot=True)]
    return plan_layer(evidence, planned, [], searches, lambda option: option.doubt).placement


def _options(request: Request, evidence: Evidence, planned: Ints, old: Ints) -> tuple[Choices, Ints]:
    """List one layer's placements by their moves."""
    experts, slots, ranks, nodes, groups = request[:5]
    # The plan for the counts has mended a placement that has an expert twice on a rank, or splits a group.
    once = holders(old, ranks, experts).sum() == slots or slots // ranks > experts
    start = old if once and _keeps_groups(request, old) else planned
    searches, each_slot = [], evidence.fitted.time(old) / slots
    for part in (*_MOVE_PRICES, request.tolerance):
        prices = move_prices(old, ranks, nodes, experts, 0.9 * part * each_slot, part * each_slot)
        searches.append(Search(start, within_groups(prices, start, nodes, groups), hot=part < 0.1, effort=0.5))
    unchanged, *others = list_options(evidence, old, [start, planned], searches)
    options = [unchanged, *sorted(others, key=lambda option: option.moves)]
    times = np.array([option.time + option.doubt * bool(option.search) for option in options]) * evidence.steps.sum()
    moves, placements = np.array([option.moves for option in options]), [option.placement for option in options]
    return Choices(moves, times, int(start is not old)), np.array(placements)
