"""`plan_step`: who computes which routes of one batch in one layer, and which experts to copy for it."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from sglang_ep.jit import cached, lean
from sglang_ep.planning.checks import checked_nodes, non_negative, require_resident, whole_matrix, whole_number
from sglang_ep.planning.exact.copies import balance, choose_copies
from sglang_ep.planning.split import (
    EMPTY,
    Ints,
    Split,
    drain,
    is_replicated,
    lower_peak,
    nearest_split,
    route_table,
)

# Among the splits with the same peak, one that keeps routes on their own rank, and then in their own node.


@cached()
def stay_near(counts: Ints, balanced: Split, node_size: int) -> Split:
    """Split again, moving only enough routes to match `balanced`'s peak: evening out lighter ranks saves no time."""
    ranks, width, peak = len(counts), balanced.width, balanced.cost.max()
    held, reading = balanced.expert.copy(), np.zeros(ranks, np.int64)
    if balanced.expert_cost:
        # Use only the rows that have routes in `balanced`, and charge for reading each up front.
        for row in range(len(held)):
            if balanced.routes[row]:
                reading[balanced.rank[row]] += balanced.expert_cost
            else:
                held[row] = EMPTY
    split = nearest_split(counts, held.reshape(ranks, width), node_size, 0)
    split.cost[:] += reading

    # The first pass leaves out routes that are on their source rank, so that they are the last to be moved.
    for sign in (-1, 1):
        _add_own_routes(split, counts, sign)
        _drain_near(split, peak, node_size)
    return split


@lean
def _add_own_routes(split: Split, counts: Ints, sign: int) -> None:
    """Add (sign 1) or remove (-1) each replica's routes from its own rank, without changing the ranks' costs."""
    for row in range(len(split.expert)):
        if split.expert[row] != EMPTY and is_replicated(split, split.expert[row]):
            split.routes[row] += sign * counts[split.rank[row], split.expert[row]]


@cached()
def _drain_near(split: Split, ceiling: int, node_size: int) -> None:
    ranks = len(split.cost)
    if node_size < ranks:
        for node in range(ranks // node_size):
            drain(split, ceiling, np.arange(ranks) // node_size != node)
    drain(split, ceiling, np.zeros(ranks, np.bool_))


# Divide a step's plan between the ranks that the routes come from.


@cached()
def source_share(counts: Ints, routes: Ints, source: int, node_size: int) -> Ints:
    """Where one source sends its routes: to itself first, then within its node, then anywhere.

    counts: [ranks, experts]; routes: [experts, ranks]. Returns [experts, ranks].
    Every source computes the same matching, so their shares add up to `routes`.
    """
    ranks, experts = counts.shape
    share = np.zeros((experts, ranks), np.int64)
    supply = np.empty(ranks, np.int64)
    demand = np.empty(ranks, np.int64)
    for expert in range(experts):
        if counts[source, expert] == 0:
            continue
        # Most experts are computed on one rank, and need no matching.
        takers = 0
        for rank in range(ranks):
            takers += routes[expert, rank] > 0
        if takers == 1:
            for rank in range(ranks):
                share[expert, rank] = counts[source, expert] * (routes[expert, rank] > 0)
            continue
        for rank in range(ranks):
            supply[rank], demand[rank] = counts[rank, expert], routes[expert, rank]
        for span in (1, node_size, ranks):
            for start in range(0, ranks, span):
                sender, receiver = start, start
                while sender < start + span and receiver < start + span:
                    moved = min(supply[sender], demand[receiver])
                    supply[sender] -= moved
                    demand[receiver] -= moved
                    if sender == source:
                        share[expert, receiver] += moved
                    if supply[sender] == 0:
                        sender += 1
                    else:
                        receiver += 1
    return share


@dataclass(frozen=True, eq=False)
class StepPlan:
    """routes: [experts, ranks] how many routes each rank computes.
    prefetched: [ranks, B] the logical expert in each prefetch slot afterwards, -1 for empty.
    """

    routes: Ints
    prefetched: Ints
    _counts: Ints = field(repr=False)
    _node_size: int = field(repr=False)

    def sent_by(self, rank: int) -> Ints:
        """[experts, ranks] one source rank's own share of `routes`. The shares add up to `routes`."""
        source = whole_number("rank", rank, 0, len(self._counts) - 1)
        return source_share(self._counts, self.routes, source, self._node_size)


def plan_step(
    counts: ArrayLike,
    resident: ArrayLike,
    prefetched: ArrayLike,
    *,
    tolerance: float = 0.02,
    copy_cost: float = 0,
    expert_cost: float = 0,
    nodes: int = 1,
) -> StepPlan:
    """Split each expert's routes over its replicas, copying experts only where that is not enough.

    Deterministic, so every rank computes the same plan from the same counts. The arguments are not changed.

    counts: [ranks, experts] the live routes from each source rank.
    resident: [ranks, m] the logical experts placed on each rank.
    prefetched: [ranks, B] the logical experts in each rank's prefetch slots, -1 for empty. B may be 0.
    tolerance: no copy is made once the busiest rank is within this fraction of the mean.
    copy_cost: the routes that a copy must take off the busiest rank to be worth making.
    expert_cost: what reading one active expert costs a rank, in routes; rounded up to a whole route.
    nodes: ranks form this many equal runs, and copies stay within one.

    Raises ValueError, naming the argument, for a bad shape or value.
    """
    counts = whole_matrix("counts", counts, "[ranks, experts]", lowest=0)
    ranks, experts = counts.shape
    if ranks == 0 or experts == 0:
        raise ValueError(f"counts needs at least one rank and one expert, got shape {counts.shape}")
    resident = whole_matrix("resident", resident, "[ranks, m]", lowest=0, highest=experts - 1)
    prefetched = whole_matrix("prefetched", prefetched, "[ranks, B]", lowest=EMPTY, highest=experts - 1)
    for name, table in (("resident", resident), ("prefetched", prefetched)):
        if len(table) != ranks:
            raise ValueError(f"{name} has {len(table)} rows, but counts has {ranks} ranks")
    require_resident("counts", counts, resident)

    node_size = ranks // checked_nodes(nodes, ranks)
    routes, slots = plan_checked_step(
        counts,
        resident,
        prefetched,
        non_negative("tolerance", tolerance),
        non_negative("copy_cost", copy_cost),
        math.ceil(non_negative("expert_cost", expert_cost, highest=2**31)),
        node_size,
    )
    return StepPlan(routes, slots, counts, node_size)


@cached()
def plan_checked_step(
    counts: Ints,
    resident: Ints,
    prefetched: Ints,
    tolerance: float,
    copy_cost: float,
    expert_cost: int,
    node_size: int,
) -> tuple[Ints, Ints]:
    """`plan_step`'s routes and slots, for arguments that are known to be right."""
    ranks = len(counts)
    held = np.hstack((resident, prefetched)) if prefetched.size else resident
    split = nearest_split(counts, held, node_size, expert_cost)
    if prefetched.size == 0 and expert_cost == 0:
        lower_peak(split)
        return route_table(stay_near(counts, split, node_size)), prefetched
    pool = balance(split)

    slots = prefetched
    total = split.cost.sum()
    target = max(-(-total // ranks), int(min(total, total * (1 + tolerance) / ranks)))
    if prefetched.size > 0 and split.cost.max() > target:
        slots, split = choose_copies(counts, resident, prefetched, split, pool, target, copy_cost, node_size)

    split = stay_near(counts, split, node_size)

    # A later copy can leave an earlier one with no routes. That slot then keeps its old expert.
    slot_routes = split.routes.reshape(ranks, split.width)[:, resident.shape[1] :]
    return route_table(split), np.where(slot_routes > 0, slots, prefetched)
