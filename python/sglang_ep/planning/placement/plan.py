"""`plan_placement`: check the arguments, search each layer, and choose among what the searches offer."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sglang_ep.planning.checks import checked_nodes, load_steps, non_negative, regular_array, whole_matrix, whole_number
from sglang_ep.planning.cost.crossings import unit_of
from sglang_ep.planning.dispatch.route_tokens import checked_crossing_cost
from sglang_ep.planning.placement.budget import Choices, choose
from sglang_ep.planning.placement.from_current import warm_up_from_current
from sglang_ep.planning.placement.layout import Floats
from sglang_ep.planning.placement.search import search_layer
from sglang_ep.planning.split import EMPTY, Ints
from sglang_ep.planning.traffic.layer_traffic import TimeModel, shuffled
from sglang_ep.planning.traffic.moves import holders, keep_rows, keeps_groups
from sglang_ep.planning.traffic.placement import fresh_by_time, moved_by_time

_MOST_SLOTS = 2**13
# From this many steps on, half are fitted and half are scored, so that no move is spent on fitting noise.
_STEPS_TO_HOLD_OUT = 32
_MOST_STEPS = 256


class _Found(NamedTuple):
    """What `search_layer` returns."""

    moves: Ints
    peaks: Floats
    placements: np.ndarray
    enough: float
    now: float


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

    planned = _by_counts(steps, slots, ranks, nodes, groups, old, tolerance, budget, split)
    if sample is None or not price or ranks == 1:
        return planned
    model = TimeModel(ranks, unit_of(ranks, nodes), price, int(bool(shared)))
    given = model, steps.swapaxes(0, 1), sample, planned, nodes, groups
    if old is None:
        return fresh_by_time(*given)
    return moved_by_time(*given, current=old, tolerance=tolerance, max_moves=budget)


def _by_counts(
    steps: np.ndarray,
    slots: int,
    ranks: int,
    nodes: int,
    groups: int,
    current: Ints | None,
    tolerance: float,
    budget: float,
    split: bool,
) -> Ints:
    layers, experts = steps.shape[1:]
    if current is None:
        placement = np.tile(_in_order(experts, slots, nodes if groups else 1), (layers, 1))
    else:
        placement = current.copy()
    start = placement[:, : 0 if current is None else slots].copy()
    mean_loads = steps.sum(axis=(0, 2), dtype=np.float64) / ranks

    split = bool(split and slots > experts and current is not None)
    steps = steps.sum(axis=0, keepdims=True, dtype=np.float64) if split else steps

    def search(layer: int, thorough: bool) -> _Found:
        samples = _samples(steps[:, layer], mean_loads[layer])
        return _Found(*search_layer(*samples, start[layer], slots, ranks, nodes, groups, tolerance, thorough, split))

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
        mends = peaks <= now + 1e-9 if keeps_groups(start[layer], experts, nodes, groups) else peaks < np.inf
        repair = 0 if moves[0] == 0 and peaks[0] >= now - 1e-9 else int(mends.argmax()) + int(mends.any())
        choices.append(Choices(np.append(0, moves), np.append(now, peaks) * mean_loads[layer], repair))
        goal += enough * mean_loads[layer]
    chosen = choose(choices, goal * (1 - 1e-9), budget, must_repair=groups > 0)
    for (layer, options), choice in zip(found.items(), chosen, strict=True):
        if choice:
            placement[layer] = keep_rows(start[layer], options.placements[choice - 1], ranks)
    return placement


def warm_up_placement() -> None:
    """Compile the planner, or load it from Numba's cache."""
    for current in (None, [[0, 1, 2, 3]]):
        plan_placement([[[3, 3, 1, 1]], [[4, 2, 1, 1]]], ranks=2, current=current)
    plan_placement([[3, 3, 1]], ranks=2, redundant=1, current=[[0, 1, 2, 0]], split=True)
    warm_up_from_current()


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


def _in_order(experts: int, slots: int, domains: int) -> Ints:
    """Return the experts in order within each domain. With one domain, that is SGLang's trivial placement."""
    return (np.arange(experts).reshape(domains, -1)[:, np.arange(slots // domains) % (experts // domains)]).ravel()


def _samples(steps: np.ndarray, mean_load: float) -> tuple[Floats, Floats]:
    """Divide steps, [steps, experts], into those to fit and those to score, as `search_layer` takes them."""
    if len(steps) > 1:
        steps = steps[steps.any(axis=1)]
    if len(steps) < _STEPS_TO_HOLD_OUT:
        whole = np.ascontiguousarray(steps.T / np.float64(mean_load), np.float64)
        return whole, whole
    totals = steps.sum(axis=0, dtype=np.float64) / mean_load
    # By the golden ratio, so that no period in the traffic lines up with the choice.
    order = np.argsort(np.arange(len(steps)) * 0.6180339887498949 % 1)
    samples = []
    for half in np.array_split(order, 2):
        sample = steps[half[:: -(-len(half) // _MOST_STEPS)]].T.astype(np.float64, order="C")
        sizes = sample.sum(axis=0)
        sample *= totals.sum() / sizes.sum()
        # Keep how the sampled steps vary, but correct each expert's total to its total over all steps.
        samples.append(sample + np.outer(totals - sample.sum(axis=1), sizes / sizes.sum()))
    return samples[0], samples[1]
