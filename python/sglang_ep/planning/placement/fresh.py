"""The best placement that can be found with no regard to where the experts are."""

import numpy as np

from sglang_ep.jit import copy_into, entry, highest, inner, lean, next_random
from sglang_ep.planning.placement.layout import (
    NARROW,
    NONE,
    Floats,
    Layout,
    Options,
    Problem,
    descend,
    lay_out,
    new_layout,
    peak_of,
    put,
)
from sglang_ep.planning.split import EMPTY, Ints

# Fill a placement's empty slots: choose the replica counts, then assign the replicas, heaviest first.


# Dispatch shifts load between ranks that share an expert ("linked" ranks), so replicas should link many. They are
# placed as if this many times as heavy, and a rank that is already linked counts as this many shares fuller.
_LINK_PREFERENCE = 4.0
# With fewer slots a rank than this, the order of placing decides the balance, so it goes by weight alone.
_WIDTH_TO_SPARE = 5


@lean
def add_replicas(problem: Problem, domain: Ints, replicas: Ints) -> None:
    """Give each spare slot to the expert whose replicas are heaviest, which makes that as light as it can be.

    replicas: [experts] the counts to start from, and then the result.
    """
    weight, need = problem.weight, problem.floats[0][: len(domain)]
    for own in range(len(problem.price) // problem.domain_size):
        spare = problem.domain_size * problem.width
        for expert in range(len(domain)):
            is_member = domain[expert] == own
            need[expert] = (
                weight[expert] / replicas[expert] if is_member and replicas[expert] < problem.domain_size else -1
            )
            spare -= replicas[expert] * is_member
        for _ in range(spare):
            expert = highest(need)
            if need[expert] < 0:
                break
            replicas[expert] += 1
            need[expert] = weight[expert] / replicas[expert] if replicas[expert] < problem.domain_size else -1


@lean
def pack(problem: Problem, layout: Layout, placement: Ints, replicas: Ints) -> None:
    """Keep what `placement` has, as far as the domains and `replicas` allow, and put no expert twice on a rank."""
    (ranks, experts), width, domain = problem.price.shape, problem.width, layout.domain
    lay_out(problem, layout, placement)
    for slot in range(len(placement)):
        rank, expert = slot // width, placement[slot]
        if expert != EMPTY and (domain[expert] != rank // problem.domain_size or layout.holds[rank, expert] > 1):
            put(problem, layout, slot, NONE)
    share, key, load = problem.floats[0], problem.floats[1], problem.floats[2]
    free, linked, order = problem.ints[0], problem.ints[1][:ranks], problem.ints[2][:experts]
    for expert in range(experts):
        while layout.replicas[expert] > replicas[expert]:
            put(problem, layout, _on_busiest_rank(problem, layout, expert), NONE)
        share[expert] = problem.weight[expert] / replicas[expert]
        key[expert] = -share[expert] * (_LINK_PREFERENCE if replicas[expert] > 1 and width >= _WIDTH_TO_SPARE else 1)
    for rank in range(ranks):
        load[rank], free[rank], linked[rank] = 0, 0, rank
    for slot in range(len(placement)):
        expert = layout.expert[slot]
        if expert == EMPTY:
            free[slot // width] += 1
        else:
            load[slot // width] += share[expert]
            _link(linked, slot // width, layout.first[expert] // width)

    _sort_into(order, key)
    for expert in order:
        start = domain[expert] * problem.domain_size
        while layout.replicas[expert] < replicas[expert]:
            joined = linked[layout.first[expert] // width] if layout.first[expert] != EMPTY else EMPTY
            best, lightest = NONE, np.inf
            for rank in range(start, start + problem.domain_size):
                height = load[rank] + (_LINK_PREFERENCE * share[expert] if linked[rank] == joined else 0)
                if height < lightest and free[rank] and not layout.holds[rank, expert]:
                    best, lightest = rank, height
            if best == EMPTY:
                best = _make_room(problem, layout, expert, start, free)
            if joined != EMPTY:
                _link(linked, best, layout.first[expert] // width)
            put(problem, layout, _empty_slot(layout, best, width), expert)
            load[best] += share[expert]
            free[best] -= 1

    # Slots are left only if a rank has more of them than its domain has experts, and then must hold duplicates.
    for slot in range(len(placement)):
        if layout.expert[slot] == EMPTY:
            rank, rarest = slot // width, NONE
            for expert in range(experts):
                is_member = domain[expert] == rank // problem.domain_size
                if is_member and (rarest == EMPTY or layout.holds[rank, expert] < layout.holds[rank, rarest]):
                    rarest = expert
            put(problem, layout, slot, rarest)


@inner
def _sort_into(order: Ints, values: Floats) -> None:
    """Fill `order` with a stable `argsort` of as many values. It makes arrays, which `pack` itself may not."""
    copy_into(order, np.argsort(values[: len(order)], kind="mergesort"))


@lean
def _link(linked: Ints, rank: int, other: int) -> None:
    old, new = linked[rank], linked[other]
    if old != new:
        for index in range(len(linked)):
            if linked[index] == old:
                linked[index] = new


@lean
def _empty_slot(layout: Layout, rank: int, width: int) -> int:
    slot = rank * width
    while layout.expert[slot] != EMPTY:
        slot += 1
    return slot


@lean
def _on_busiest_rank(problem: Problem, layout: Layout, expert: int) -> int:
    best = slot = layout.first[expert]
    while slot != EMPTY:
        if layout.load[slot // problem.width] > layout.load[best // problem.width]:
            best = slot
        slot = layout.following[slot]
    return best


@lean
def _make_room(problem: Problem, layout: Layout, expert: int, start: int, free: Ints) -> int:
    """For when every rank with room has the expert already: free a slot on a full rank, and return that rank."""
    roomy, slot = start, start * problem.width
    for rank in range(start, start + problem.domain_size):
        if free[rank] > free[roomy]:
            roomy = rank
    while layout.holds[slot // problem.width, expert] or layout.holds[roomy, layout.expert[slot]]:
        slot += 1
    put(problem, layout, _empty_slot(layout, roomy, problem.width), layout.expert[slot])
    put(problem, layout, slot, NONE)
    free[roomy] -= 1
    free[slot // problem.width] += 1
    return slot // problem.width


# Search over the replica counts, by packing and descending with each.


# Closer to the bound than this is not worth the time.
CLOSE_ENOUGH = 1.0002
# The search over replica counts gets about this many steps of packing, so small problems are searched widely.
_WORK = 120_000
_MOST_TRIALS = 400
_SETBACK = 0.06


@lean
def lower_bounds(problem: Problem, domain: Ints, replicas: Ints) -> tuple[float, float]:
    """Return two bounds on the peak: the busiest domain's mean, and the heaviest replica that cannot be avoided.

    replicas: [experts], to be filled with the counts that have that replica.
    """
    busiest, heaviest = 0.0, 0.0
    for own in range(len(problem.price) // problem.domain_size):
        total = 0.0
        for expert in range(len(domain)):
            total += problem.weight[expert] * (domain[expert] == own)
            replicas[expert] = 1
        busiest = max(busiest, total)
    add_replicas(problem, domain, replicas)
    for expert in range(len(domain)):
        heaviest = max(heaviest, problem.weight[expert] / replicas[expert])
    return busiest / problem.domain_size, heaviest


def fresh_layout(problem: Problem, domain: Ints, options: Options) -> Layout:
    """Search for the best layout from nothing. The problem's prices must all be 0, so that moves are free."""
    layouts, empty = (new_layout(problem, domain), new_layout(problem, domain)), np.full_like(problem.rank_of, EMPTY)
    return layouts[_search(problem, layouts, empty, np.empty((3, len(domain)), np.int64), options)]


@entry
def _search(problem: Problem, layouts: tuple[Layout, Layout], empty: Ints, by_expert: Ints, options: Options) -> int:
    """Pack and descend with varied replica counts, and return the index of the layout that is best.

    by_expert: [3, experts] working memory.
    """
    domain, replicas, trial = layouts[0].domain, by_expert[0], by_expert[1]
    mean, heaviest = lower_bounds(problem, domain, trial)
    bound, best, lowest, soft_peak, state = max(mean, heaviest), 1, np.inf, np.inf, np.int64(1)
    # With few slots a rank, the greedy replica counts may pack badly. Give replicas to other experts, and pack again.
    trials = min(_WORK // (len(empty) * (len(problem.price) + 16)), _MOST_TRIALS)
    for done in range(trials + 1):
        layout = layouts[1 - best]
        pack(problem, layout, empty, trial)
        packed = _soft_peak(layout.load)
        # A worse packing is accepted if there are enough trials to improve on it again.
        promising = packed < soft_peak * (1 + _SETBACK * trials / _MOST_TRIALS)
        if promising:
            copy_into(replicas, trial)
            soft_peak = packed
        if promising or trials == _MOST_TRIALS:
            descend(problem, layout, options, bound, bound * CLOSE_ENOUGH, NARROW)
            if peak_of(layout) < lowest:
                best, lowest = 1 - best, peak_of(layout)
        # With few trials a small gain is unlikely to be found, so stop further from the bound.
        if done == trials or lowest <= bound * (CLOSE_ENOUGH + 0.02 / trials):
            break
        copy_into(trial, replicas)
        state = _pass_replicas(trial, domain, problem.domain_size, state, by_expert[2])
        if not state:
            break
    return best


@lean
def _pass_replicas(replicas: Ints, domain: Ints, most: int, state: int, spare: Ints) -> int:
    """Give one or two spare replicas to other experts at random. Returns the next random state, or 0 if none is."""
    givers = 0
    for expert in range(len(replicas)):
        spare[givers] = expert
        givers += replicas[expert] > 1
    if not givers:
        return 0
    for _ in range(2):
        state = next_random(state)
        giver, taker = spare[state % givers], state // givers % len(replicas)
        if replicas[giver] > 1 and replicas[taker] < most and domain[giver] == domain[taker]:
            replicas[giver] -= 1
            replicas[taker] += 1
        if state // 2**20 % 2:
            break
    return state


@lean
def _soft_peak(load: Floats) -> float:
    """Return a value near the peak load, which also falls when one of several equally busy ranks does."""
    total = 0.0
    for value in load:
        total += value**16
    return np.sqrt(np.sqrt(np.sqrt(np.sqrt(total))))
