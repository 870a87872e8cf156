"""`plan_slots`: which experts to keep in one layer's prefetch slots, for steps that have not come yet."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sglang_ep.jit import cached, inlined, inner, lean, next_random
from sglang_ep.planning.checks import checked_nodes, load_steps, require_resident, whole_matrix, whole_number
from sglang_ep.planning.split import EMPTY, Ints, best_split
from sglang_ep.planning.transfers import nearest_holder

# Copies are judged on this many steps, in which each expert's load is this much higher or lower at random.
TRIAL_STEPS, _DRIFT = 8, 0.1
# A change that eases the strain by less than this fraction is not tried.
_LEAST_EASING = 0.01
# The fraction of the mean load that a copy must take off the busiest rank, times the ranks, even if it is free.
_LEAST_GAIN_EMPTY, _LEAST_GAIN_REPLACING = 0.001, 0.01

# A smooth measure of how well a layer's replicas let the split even out loads that nobody has seen yet.
#
# An expert that several ranks hold links them: routes can pass between them, the more easily the heavier it is. With
# L the Laplacian of those links, and `surplus` each rank's load over the mean if replicas share evenly, the measure is
#
#     strain = surplus' M surplus + noise * trace(M),  where M = inverse(I + L).
#
# The first term is what it takes to even out the expected load, and the second to pass on a random change. One more
# holder changes L by a matrix of rank one, so its effect has a closed form, and M never has to be inverted.


# A link's weight, for an expert whose load is a rank's mean. It is large, since passing routes on is nearly free.
_WEIGHT = 400.0


class ReplicaGraph(NamedTuple):
    """The ranks, linked by the experts that they share. Loads are in units of a rank's mean.

    load: [experts]. holders: [experts, ranks] the first `copies[expert]` are the ranks that hold it.
    inverse, squared: [ranks, ranks] M and its square. pull: [ranks] M times the surplus.
    """

    load: np.ndarray
    holders: Ints
    copies: Ints
    surplus: np.ndarray
    inverse: np.ndarray
    squared: np.ndarray
    pull: np.ndarray
    noise: float


@inner
def make_links(load: np.ndarray, held: Ints, noise: float) -> ReplicaGraph:
    """Build the graph of a layer's replicas.

    held: [ranks, width], -1 for empty. noise: the variance of a rank's load.
    """
    experts, ranks = len(load), len(held)
    holders, copies = np.zeros((experts, ranks), np.int64), np.zeros(experts, np.int64)
    links = ReplicaGraph(load, holders, copies, -np.ones(ranks), np.eye(ranks), np.eye(ranks), np.zeros(ranks), noise)
    for rank in range(ranks):
        for expert in held[rank]:
            if expert >= 0 and not copies[expert]:
                holders[expert, 0], copies[expert] = rank, 1
                links.surplus[rank] += load[expert]
    _update_pull(links)
    for rank in range(ranks):
        for expert in held[rank]:
            if expert >= 0 and not holds(links, expert, rank):
                toggle(links, expert, rank)
    return links


@inlined
def holds(links: ReplicaGraph, expert: int, rank: int) -> bool:
    found = False
    for index in range(links.copies[expert]):
        found |= links.holders[expert, index] == rank
    return found


@lean
def strain(links: ReplicaGraph) -> float:
    total = 0.0
    for rank in range(len(links.pull)):
        total += links.surplus[rank] * links.pull[rank] + links.noise * links.inverse[rank, rank]
    return total


@inlined
def strain_change(links: ReplicaGraph, expert: int, rank: int) -> float:
    """Return the change in strain if the rank gained the expert, or lost it. Some other rank must hold it."""
    shift, weight, others = _terms(links, expert, rank)
    # With u the rank's unit vector less the mean of the other holders': u' M u, u' M M u and u' M surplus.
    resistance, spread, slope = links.inverse[rank, rank], links.squared[rank, rank], links.pull[rank]
    for index in range(links.copies[expert]):
        one = links.holders[expert, index]
        if one == rank:
            continue
        resistance -= 2 * links.inverse[rank, one] / others
        spread -= 2 * links.squared[rank, one] / others
        slope -= links.pull[one] / others
        for second in range(links.copies[expert]):
            two = links.holders[expert, second]
            if two != rank:
                resistance += links.inverse[one, two] / others**2
                spread += links.squared[one, two] / others**2
    eased = weight / (1 + weight * resistance) * ((slope + shift * resistance) ** 2 + links.noise * spread)
    return shift * (2 * slope + shift * resistance) - eased


@inner
def toggle(links: ReplicaGraph, expert: int, rank: int) -> None:
    """Make the change that `strain_change` prices."""
    (shift, weight, others), ranks = _terms(links, expert, rank), len(links.pull)
    holders, towards = links.holders[expert], np.zeros(ranks)
    if others == links.copies[expert]:
        holders[others], links.copies[expert] = rank, others + 1
    else:
        for index in range(others):
            if holders[index] == rank:
                holders[index] = holders[others]
        links.copies[expert] = others
    towards[rank] = 1
    for index in range(others):
        towards[holders[index]] = -1 / others

    once, twice = _product(links.inverse, towards), _product(links.squared, towards)
    factor, length = weight / (1 + weight * (once * towards).sum()), (once * once).sum()
    for one in range(ranks):
        links.surplus[one] += shift * towards[one]
        for two in range(ranks):
            both = factor * once[one] * once[two]
            links.inverse[one, two] -= both
            links.squared[one, two] += both * factor * length - factor * (
                twice[one] * once[two] + once[one] * twice[two]
            )
    _update_pull(links)


@inlined
def _terms(links: ReplicaGraph, expert: int, rank: int) -> tuple[float, float, int]:
    """The load that comes to the rank, the weight that the links gain, and the number of other holders."""
    has = holds(links, expert, rank)
    others = links.copies[expert] - has
    shift = (-1 if has else 1) * links.load[expert] / (others + 1)
    return shift, _WEIGHT * shift * others, others


@inner
def _product(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Return `matrix @ vector`. BLAS rounds differently between hosts, and all ranks must plan alike."""
    result = np.zeros(len(vector))
    for one in range(len(vector)):
        for two in range(len(vector)):
            result[one] += matrix[one, two] * vector[two]
    return result


@inner
def _update_pull(links: ReplicaGraph) -> None:
    for rank, value in enumerate(_product(links.inverse, links.surplus)):
        links.pull[rank] = value


# Change the slots one at a time, each time as eases the strain most, and keep the changes that repay their cost.


class SlotCosts(NamedTuple):
    """What copies cost, in routes on the busiest rank in each step.

    tolerance: nothing changes if the busiest rank has been within this fraction of the mean.
    copy: of each copy that the busiest sender or receiver has within a node. far: how many times that between nodes.
    read: of each copy to the rank that gets the most.
    """

    tolerance: float
    copy: float
    far: float
    read: float
    node_size: int


def plan_slots(
    load: ArrayLike, resident: ArrayLike, prefetched: ArrayLike, *, nodes: int = 1, max_copies: int | None = None
) -> Ints:
    """Choose the slots' experts so that `split_routes` can even out steps like the recent ones, with few copies.

    This is what `--moonep-plan ahead` runs. Deterministic. The arguments are not changed.

    load: [experts] or [steps, experts] recent routes, of all ranks together.
    resident: [ranks, m] the logical experts placed on each rank.
    prefetched: [ranks, B] the logical experts in each rank's prefetch slots, -1 for empty. B may be 0.
    nodes: ranks form this many equal runs, and a copy comes from a resident expert in the same one.
    max_copies: the most slots that may change.

    Returns [ranks, B] the slots afterwards. Each entry that differs from `prefetched` is one copy.
    Raises ValueError, naming the argument, for a bad shape or value.
    """
    steps = load_steps("load", load, ("experts",))
    experts = steps.shape[1]
    resident = whole_matrix("resident", resident, "[ranks, m]", lowest=0, highest=experts - 1)
    prefetched = whole_matrix("prefetched", prefetched, "[ranks, B]", lowest=EMPTY, highest=experts - 1)
    if not (ranks := len(resident)) or len(prefetched) != ranks:
        raise ValueError(f"resident and prefetched need one row for each rank, got {ranks} and {len(prefetched)}")
    require_resident("load", np.array([steps.any(axis=0)], np.int64), resident)
    node_size = ranks // checked_nodes(nodes, ranks)
    most = prefetched.size if max_copies is None else whole_number("max_copies", max_copies, 0, 2**62)
    steps = np.array(steps, np.float64, order="C")
    return choose_slots(steps, resident, prefetched, node_size, most, SlotCosts(0.0, 0.0, 1.0, 0.0, node_size))[0]


@cached(nogil=True, error_model="numpy")
def choose_slots(
    steps: np.ndarray, resident: Ints, prefetched: Ints, reach: int, max_copies: int, costs: SlotCosts
) -> tuple[Ints, float]:
    """Run `plan_slots` with costs and no checks. reach: a copy stays within a run of this many ranks.

    Returns the slots, and their price: the busiest rank's load and the costs, over the mean rank's load.
    """
    (ranks, placed), mean = resident.shape, steps.sum() / len(steps) / len(resident)
    if mean == 0 or prefetched.size == 0:
        return prefetched, 1.0
    held, parts = np.hstack((resident, prefetched)), _in_parts(steps, mean)
    trials = _with_drift(parts)
    lowest = _peak(trials, held)
    # An empty slot displaces nothing, and so is filled for the loads that may come, too.
    if (lowest if prefetched.min() == EMPTY else _peak(parts, held)) <= 1 + costs.tolerance:
        return prefetched, 1.0

    load, noise = _mean_and_noise(parts, ranks)
    links, at_home = make_links(load, held, noise), np.zeros((len(load), ranks // reach), np.bool_)
    for rank in range(ranks):
        for expert in resident[rank]:
            at_home[expert, rank // reach] = True

    best, tried, arrivals = prefetched, np.zeros(prefetched.shape, np.bool_), np.zeros(ranks, np.int64)
    sent, received = np.zeros(ranks), np.zeros(ranks)
    least_gain, link_cost, judged, searching = 0.0, 0.0, 0, True
    while searching:
        rank, slot, expert = _best_change(links, held, tried, at_home)
        searching = rank != EMPTY and arrivals.sum() < max_copies and 1 + least_gain + link_cost < lowest
        if searching:
            tried[rank, slot], old = True, held[rank, placed + slot]
            if _replace(links, expert, old if _is_link(links, held, rank, placed + slot) else EMPTY, rank):
                held[rank, placed + slot] = expert
                arrivals[rank] += 1
                least_gain += (_LEAST_GAIN_EMPTY if old == EMPTY else _LEAST_GAIN_REPLACING) / ranks
                holder, _ = nearest_holder(resident, expert, rank, costs.node_size, sent)
                time = 1.0 if holder // costs.node_size == rank // costs.node_size else costs.far
                sent[holder] += time
                received[rank] += time
                link_cost = max(link_cost, max(sent[holder], received[rank]) * costs.copy / mean)
        # One copy does not lower the peak while a second rank is as busy, so the copies so far are judged together.
        # That takes most of the time, and so is done ever more seldom.
        if arrivals.sum() > judged + judged // 2 * searching:
            judged = arrivals.sum()
            price = _peak(trials, held) + least_gain + link_cost + arrivals.max() * costs.read / mean
            if price < lowest:
                best, lowest = held[:, placed:].copy(), price
    return best, lowest


@inner
def _in_parts(steps: np.ndarray, mean: float) -> np.ndarray:
    """At most `TRIAL_STEPS` sums of neighbouring steps, in which a rank's load is 1 on average."""
    parts = np.zeros((min(len(steps), TRIAL_STEPS), steps.shape[1]))
    for step in range(len(steps)):
        for expert in range(steps.shape[1]):
            parts[step * len(parts) // len(steps), expert] += steps[step, expert] * len(parts) / len(steps) / mean
    return parts


@inner
def _mean_and_noise(parts: np.ndarray, ranks: int) -> tuple[np.ndarray, float]:
    """Each expert's load, and the variance of a rank's load in one source's routes, which is what a split sees."""
    load, variance = np.zeros(parts.shape[1]), 0.0
    totals = [part.sum() for part in parts]
    for expert in range(len(load)):
        load[expert] = parts[:, expert].mean()
        variance += (_DRIFT * load[expert]) ** 2
        for index, total in enumerate(totals):
            variance += ranks * (parts[index, expert] - load[expert] * total / ranks) ** 2 / len(parts)
    return load, variance / ranks


@inner
def _with_drift(parts: np.ndarray) -> np.ndarray:
    trials, state = np.empty((TRIAL_STEPS, parts.shape[1])), 1
    for trial in range(TRIAL_STEPS):
        for expert in range(parts.shape[1]):
            state = next_random(state)
            trials[trial, expert] = parts[trial % len(parts), expert] * (1 + (_DRIFT if state % 2 else -_DRIFT))
    return trials


@inner
def _peak(steps: np.ndarray, held: Ints) -> float:
    """The busiest rank's load under the best split, over the mean rank's."""
    peaks, total = 0, 0
    for step in steps:
        split = best_split(held, step)
        peaks, total = peaks + split.cost.max(), total + split.cost.sum()
    return peaks * len(held) / max(total, 1)


@lean
def _is_link(links: ReplicaGraph, held: Ints, rank: int, row: int) -> bool:
    """Whether the rank would lose a shared expert with this row."""
    expert, rows = held[rank, row], 0
    for other in range(held.shape[1]):
        rows += held[rank, other] == expert
    return expert != EMPTY and rows == 1 and links.copies[expert] > 1


@lean
def _best_change(links: ReplicaGraph, held: Ints, tried: np.ndarray, at_home: np.ndarray) -> tuple[int, int, int]:
    """A rank, its slot and the expert for it, or EMPTY. The old expert's loss and the new one's gain are priced apart.

    tried: [ranks, B] the slots to leave alone. at_home: [experts, nodes].
    """
    (ranks, width), slots = held.shape, tried.shape[1]
    best, lowest = (EMPTY, EMPTY, EMPTY), 0.0
    for rank in range(ranks):
        spare, loss = EMPTY, np.inf
        for slot in range(slots):
            row = width - slots + slot
            own = strain_change(links, held[rank, row], rank) if _is_link(links, held, rank, row) else 0.0
            if not tried[rank, slot] and own < loss:
                spare, loss = slot, own
        node = rank * at_home.shape[1] // ranks
        for expert in range(len(at_home) if spare != EMPTY else 0):
            if at_home[expert, node] and links.load[expert] > 0 and not holds(links, expert, rank):
                change = loss + strain_change(links, expert, rank)
                if change < lowest:
                    best, lowest = (rank, spare, expert), change
    return best


@inner
def _replace(links: ReplicaGraph, expert: int, old: int, rank: int) -> bool:
    """Give the rank the expert in place of the old one, if that eases the strain enough."""
    before = strain(links)
    toggle(links, expert, rank)
    loss = 0.0 if old == EMPTY else strain_change(links, old, rank)
    # No link lowers the noise that all ranks share, so that part must not raise the bar.
    if strain(links) + loss > before - (before - links.noise) * _LEAST_EASING / len(links.pull):
        toggle(links, expert, rank)
        return False
    if old != EMPTY:
        toggle(links, old, rank)
    return True


# Choose a server's prefetch slots: `plan_slots`, with a price for each copy.


@dataclass(frozen=True, kw_only=True)
class SlotPolicy:
    """When a copy into a prefetch slot repays its cost. Costs are in routes.

    copy_cost: of one copy within a node. far: how many times that a copy between nodes costs.
    read_cost: what a slot that is in use costs its rank in each step.
    within_node: no copy may leave its node. shared: a filled slot is copied again at every step.
    """

    tolerance: float
    copy_cost: float
    far: float = 1
    read_cost: float = 0
    nodes: int = 1
    within_node: bool = False
    shared: bool = False

    def plan(self, loads: np.ndarray, resident: np.ndarray, prefetched: np.ndarray, horizon: int) -> np.ndarray:
        """Return one layer's new slots, [ranks, B].

        loads: [windows, experts] the routes a step, of late. resident: [ranks, m]. prefetched: [ranks, B].
        horizon: the steps that a copy is expected to serve, unless the slots are shared.
        """
        loads, ranks = np.array(loads[loads.any(axis=1)], np.float64, order="C"), len(resident)
        if not len(loads):
            return prefetched
        # In a shared slot, keeping an expert costs as much as changing it.
        slots = np.array(np.full_like(prefetched, -1) if self.shared else prefetched, np.int64, order="C")
        copy, node_size = self.copy_cost / (1 if self.shared else horizon), ranks // self.nodes
        costs = SlotCosts(float(self.tolerance), float(copy), float(self.far), float(self.read_cost), node_size)
        layer = loads, np.array(resident, np.int64, order="C"), slots
        near, price = choose_slots(*layer, node_size, slots.size, costs)
        # The search ranks changes by their gain alone, so it is run with and without the dearer links.
        one_far_copy = copy * self.far * ranks / loads.sum(axis=1).mean()
        if self.within_node or self.nodes == 1 or 1 + one_far_copy >= price:
            return near
        anywhere, other_price = choose_slots(*layer, ranks, slots.size, costs)
        return anywhere if other_price < price else near


def warm_up_slots() -> None:
    SlotPolicy(tolerance=0, copy_cost=0).plan(np.ones((1, 1)), np.zeros((1, 1)), np.full((1, 1), -1), 1)
