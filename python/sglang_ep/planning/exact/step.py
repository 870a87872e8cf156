"""`plan_step`: who computes which routes of one batch in one layer, and which experts to copy for it."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from sglang_ep.jit.cache import cached
from sglang_ep.planning.checks import checked_nodes, non_negative, whole_matrix, whole_number
from sglang_ep.planning.exact.active_experts import balance
from sglang_ep.planning.exact.copies import choose_copies
from sglang_ep.planning.exact.locality import stay_near
from sglang_ep.planning.exact.shares import source_share
from sglang_ep.planning.flow import lower_peak
from sglang_ep.planning.split import EMPTY, Ints, column_sums, nearest_split, route_table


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
    unplaced = _first_unplaced(counts, resident)
    if unplaced != EMPTY:
        raise ValueError(f"expert {unplaced} has routes in counts, but is resident on no rank")
    checked_nodes(nodes, ranks)

    node_size = ranks // int(nodes)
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
def _first_unplaced(counts: Ints, resident: Ints) -> int:
    unserved = column_sums(counts)
    for expert in resident.ravel():
        unserved[expert] = 0
    return int(unserved.argmax()) if unserved.max() > 0 else EMPTY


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
