"""Lower the busiest rank's cost in one batch: choose which replicas get routes, and then which experts to copy."""

import numpy as np
from numpy.typing import NDArray

from sglang_ep.jit import cached, lean
from sglang_ep.planning.split import (
    EMPTY,
    Ints,
    Split,
    add_routes,
    clone,
    is_replicated,
    level,
    nearest_split,
    occupy,
    route_table,
    vacate,
)

# Choose which replicas get routes, when each one that gets any costs its rank a read of the weights.
#
# That problem is NP-hard, so this is a local search from two starts: the given split, and a greedy one.


_MAX_SWEEPS = 8


@lean
def _unassign(split: Split, expert: int) -> int:
    routes = 0
    row = split.first[expert]
    while row != EMPTY:
        routes += split.routes[row]
        add_routes(split, row, -split.routes[row])
        row = split.following[row]
    return routes


@lean
def _assign(split: Split, expert: int, routes: int, ceiling: int, rows: Ints) -> None:
    """Put routes on as few of the expert's lightest holders as stay under the ceiling, or come closest to it.

    rows: [ranks] scratch.
    """
    holders = 0
    row = split.first[expert]
    while row != EMPTY:
        place = holders
        while place > 0 and split.cost[split.rank[rows[place - 1]]] > split.cost[split.rank[row]]:
            rows[place] = rows[place - 1]
            place -= 1
        rows[place] = row
        holders += 1
        row = split.following[row]

    used = 1
    total = routes + split.cost[split.rank[rows[0]]] + split.expert_cost
    while used < holders and total > used * ceiling:
        entry = split.cost[split.rank[rows[used]]] + split.expert_cost
        if (entry + 1) * used > total:
            break
        total += entry
        used += 1
    for place in range(used):
        height = total // used + int(place < total % used)
        row = rows[place]
        add_routes(split, row, height - split.cost[split.rank[row]] - split.expert_cost)


@cached()
def _reassign_all(split: Split, rows: Ints) -> None:
    """Assign the routes of every replicated expert again, the expert with the most routes first."""
    routes = np.zeros(len(split.first), np.int64)
    for expert in range(len(routes)):
        if is_replicated(split, expert):
            routes[expert] = _unassign(split, expert)
    mean = -(-(split.cost.sum() + routes.sum() + (routes > 0).sum() * split.expert_cost) // len(split.cost))
    while routes.max() > 0:
        largest = routes.argmax()
        _assign(split, largest, routes[largest], max(mean, split.cost.max()), rows)
        routes[largest] = 0


@cached()
def _descend(split: Split, rows: Ints) -> tuple[int, int]:
    """Reassign one expert's routes at a time, while that helps. Returns the peak cost and the total."""
    for _ in range(_MAX_SWEEPS):
        before = (split.cost.max(), split.cost.sum())
        level(split)
        for expert in range(len(split.first)):
            if is_replicated(split, expert):
                routes = _unassign(split, expert)
                _assign(split, expert, routes, split.cost.max(), rows)
        if (split.cost.max(), split.cost.sum()) >= before:
            break
    return split.cost.max(), split.cost.sum()


@cached()
def balance(split: Split) -> Ints:
    """Lower the busiest rank's cost without copying any expert. Returns `level`'s pools, [ranks]."""
    if split.expert_cost > 0:
        rows = np.empty(len(split.cost), np.int64)
        fresh = clone(split)
        _reassign_all(fresh, rows)
        if _descend(fresh, rows) < _descend(split, rows):
            for row in range(len(split.routes)):
                add_routes(split, row, fresh.routes[row] - split.routes[row])
    return level(split)


# MoonEP's own rule: exact balance from scratch, each rank borrowing from a single donor.


@cached(nogil=True)
def moonep_rule(at_home: Ints) -> Ints:
    """Move routes until all ranks have the mean load, to within one route.

    at_home: [experts, ranks] the routes on the ranks where their experts are resident. Returns the same shape.
    A rank borrows once, from one donor, so it never needs more prefetch slots than a donor has experts.
    """
    ranks = at_home.shape[1]
    surplus = at_home.sum(axis=0)
    total = surplus.sum()
    for rank in range(ranks):
        surplus[rank] -= total // ranks + int(rank < total % ranks)

    donor_of = np.full(ranks, -1)
    quota = np.zeros(ranks, np.int64)
    while surplus.max() > 0:
        donor, receiver = surplus.argmax(), surplus.argmin()
        # The receiver is filled completely, even if that leaves the donor to borrow in its turn.
        donor_of[receiver], quota[receiver] = donor, -surplus[receiver]
        surplus[donor] += surplus[receiver]
        surplus[receiver] = 0

    routes = at_home.copy()
    left = at_home.copy()
    while quota.max() > 0:
        receiver = quota.argmax()
        donor = donor_of[receiver]
        expert = left[:, donor].argmax()
        moved = min(quota[receiver], left[expert, donor])
        quota[receiver] -= moved
        left[expert, donor] -= moved
        routes[expert, donor] -= moved
        routes[expert, receiver] += moved
    return routes


# Choose the few experts to copy into prefetch slots, when the replicas that exist are not enough.


_RECEIVERS_TRIED = 3
_EXPERTS_TRIED = 2
# Trying each copy takes time in proportion to the ranks. On more than this many, copies are made in batches.
_MANY_RANKS = 32


@cached()
def _unevenness(split: Split, target: int) -> tuple[int, float]:
    """Return the ranks' summed cost above the target, and their summed squared costs to break ties."""
    excess, squares = 0, 0.0
    for cost in split.cost:
        excess += max(cost - target, 0)
        squares += float(cost) ** 2
    return excess, squares


@cached()
def _spare_row(split: Split, rank: int, slots: int, just_filled: NDArray[np.bool_]) -> int:
    """The prefetch row to overwrite: a free one, else the least used. EMPTY if all were filled in this step."""
    best, best_use = EMPTY, 0
    for row in range((rank + 1) * split.width - slots, (rank + 1) * split.width):
        use = -1 if split.expert[row] == EMPTY else split.routes[row]
        if not just_filled[row] and (best == EMPTY or use < best_use):
            best, best_use = row, use
    return best


@cached()
def _may_copy(split: Split, expert: int, rank: int, slots: int, node_size: int) -> bool:
    """Whether the rank lacks the expert, and its node has it resident."""
    in_node = False
    row = split.first[expert]
    while row != EMPTY:
        holder = split.rank[row]
        if holder == rank:
            return False
        in_node |= holder // node_size == rank // node_size and row % split.width < split.width - slots
        row = split.following[row]
    return in_node


@cached()
def _best_copy(
    split: Split, pool: Ints, target: int, slots: int, node_size: int, just_filled: NDArray[np.bool_]
) -> tuple[Split, Ints, int]:
    """Try copying the busiest pool's busiest experts to the lightest ranks. pool: [ranks], from `level`.

    Returns the best split, its pools, and the row that was filled: EMPTY if no copy helps.
    """
    busiest = pool[split.cost.argmax()]
    pool_routes = np.zeros(len(split.first), np.int64)
    for row in range(len(split.expert)):
        if split.routes[row] > 0 and pool[split.rank[row]] == busiest:
            pool_routes[split.expert[row]] += split.routes[row]

    best, best_pool, best_row = split, pool, EMPTY
    best_score = (_unevenness(split, target)[0], 0.0)
    untried = split.cost.copy()
    receivers = 0
    while receivers < _RECEIVERS_TRIED:
        rank = untried.argmin()
        if untried[rank] >= split.cost.max():
            break
        untried[rank] = split.cost.max()
        row = _spare_row(split, rank, slots, just_filled)
        if row == EMPTY or pool[rank] == busiest:
            continue
        candidates = pool_routes.copy()
        tried = 0
        while tried < _EXPERTS_TRIED and candidates.max() > 0:
            expert = candidates.argmax()
            candidates[expert] = 0
            if not _may_copy(split, expert, rank, slots, node_size):
                continue
            tried += 1
            trial = clone(split)
            vacate(trial, row)
            occupy(trial, row, expert)
            trial_pool = balance(trial)
            score = _unevenness(trial, target)
            if score < best_score:
                best, best_pool, best_row, best_score = trial, trial_pool, row, score
        receivers += int(tried > 0)
    return best, best_pool, best_row


@lean
def _copy_for_many(
    split: Split, target: int, slots: int, node_size: int, just_filled: NDArray[np.bool_], served: Ints
) -> int:
    """Give half of the ranks above the target one copy each, the busiest first, with no trial. Returns the copies.

    served: [ranks] zeros, as working memory.
    """
    over, copies = 0, 0
    for cost in split.cost:
        over += cost > target
    for _ in range(over // 2 + 1):
        donor, giver, row = EMPTY, EMPTY, EMPTY
        for rank in range(len(served)):
            if not served[rank] and (donor == EMPTY or split.cost[rank] > split.cost[donor]):
                donor = rank
        served[donor] = 1
        for own in range(donor * split.width, (donor + 1) * split.width):
            if giver == EMPTY or split.routes[own] > split.routes[giver]:
                giver = own
        lightest, expert = min(split.cost[donor] - split.expert_cost, target), split.expert[giver]
        for rank in range(donor // node_size * node_size, (donor // node_size + 1) * node_size):
            spare = _spare_row(split, rank, slots, just_filled) if split.cost[rank] < lightest else EMPTY
            if spare != EMPTY and split.routes[spare] == 0 and _may_copy(split, expert, rank, slots, node_size):
                row, lightest = spare, split.cost[rank]
        if row != EMPTY and split.cost[donor] > target and split.routes[giver]:
            routes = min(split.routes[giver], (split.cost[donor] - lightest) // 2)
            vacate(split, row)
            occupy(split, row, expert)
            add_routes(split, giver, -routes)
            add_routes(split, row, routes)
            just_filled[row], copies = True, copies + 1
    return copies


@cached()
def _exact_slots(counts: Ints, resident: Ints, prefetched: Ints, node_size: int) -> Ints:
    """The slots, [ranks, B], that MoonEP's rule asks for within each node, as far as they fit."""
    at_home = nearest_split(counts, resident, node_size, 0)
    balance(at_home)
    table = route_table(at_home)
    filled = prefetched.copy()
    for start in range(0, len(counts), node_size):
        wanted = moonep_rule(table[:, start : start + node_size].copy())
        for rank in range(start, start + node_size):
            needed = wanted[:, rank - start].copy()
            for expert in resident[rank]:
                needed[expert] = 0
            kept = np.zeros(filled.shape[1], np.bool_)
            for slot in range(len(kept)):
                expert = filled[rank, slot]
                if expert != EMPTY and needed[expert] > 0:
                    kept[slot], needed[expert] = True, 0
            for slot in range(len(kept)):
                if not kept[slot] and needed.max() > 0:
                    filled[rank, slot] = needed.argmax()
                    needed[filled[rank, slot]] = 0
    return filled


@cached()
def _lowest_peak(split: Split, node_size: int) -> int:
    """Return the lowest peak that any copies could reach.

    Copies stay within a node, and so do the routes of experts that no other node has.
    """
    kept = np.zeros(len(split.cost) // node_size, np.int64)
    for row in split.first:
        node, routes = split.rank[row] // node_size, 0
        while row != EMPTY and split.rank[row] // node_size == node:
            routes += split.routes[row]
            row = split.following[row]
        kept[node] += routes * (row == EMPTY)
    return max(kept.max() // node_size, split.routes.sum() // len(split.cost))


@cached()
def choose_copies(
    counts: Ints,
    resident: Ints,
    prefetched: Ints,
    split: Split,
    pool: Ints,
    target: int,
    copy_cost: float,
    node_size: int,
) -> tuple[Ints, Split]:
    """Copy greedily until the target is met, then keep as many of the copies, in order, as are worth their cost.

    One copy does not lower the peak while a second rank is as busy, so copies are judged together.
    counts: [ranks, experts]; resident: [ranks, m]; prefetched: [ranks, B]; split, pool: balanced with those.
    Returns the slots afterwards, [ranks, B], and a balanced split over them.
    """
    residents, slots = resident.shape[1], prefetched.shape[1]
    best_slots, best_split, best_price = prefetched, split, float(split.cost.max())
    filled = prefetched.copy()
    just_filled = np.zeros(len(split.expert), np.bool_)
    floor = _lowest_peak(split, node_size)
    while split.cost.max() > target and floor + (just_filled.sum() + 1) * copy_cost <= best_price:
        many = clone(split) if len(split.cost) > _MANY_RANKS else split
        if len(split.cost) > _MANY_RANKS and _copy_for_many(
            many, target, slots, node_size, just_filled, np.zeros_like(split.cost)
        ):
            split, pool = many, balance(many)
        else:
            split, pool, row = _best_copy(split, pool, target, slots, node_size, just_filled)
            if row == EMPTY:
                break
            just_filled[row] = True
        for rank in range(len(filled)):
            for slot in range(slots):
                row = rank * split.width + residents + slot
                if just_filled[row]:
                    filled[rank, slot] = split.expert[row]
        price = split.cost.max() + just_filled.sum() * copy_cost
        if price <= best_price and split.cost.max() < best_split.cost.max():
            best_slots, best_split, best_price = filled.copy(), split, price

    if split.cost.max() > target and floor + copy_cost <= best_price:
        filled = _exact_slots(counts, resident, prefetched, node_size)
        split = nearest_split(counts, np.hstack((resident, filled)), node_size, split.expert_cost)
        balance(split)
        price = split.cost.max() + (filled != prefetched).sum() * copy_cost
        if price <= best_price and split.cost.max() < best_split.cost.max():
            return filled, split
    return best_slots, best_split
