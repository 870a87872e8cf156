"""Fill a placement's empty slots: choose the replica counts, then assign the replicas, heaviest first."""

import numpy as np

from sglang_ep.jit.compiled import copy_into, highest, inner, lean
from sglang_ep.planning.placement.layout import NONE, Floats, Layout, Problem, Scratch, lay_out, put
from sglang_ep.planning.split import EMPTY, Ints

# Dispatch shifts load between ranks that share an expert ("linked" ranks), so replicas should link many. They are
# placed as if this many times as heavy, and a rank that is already linked counts as this many shares fuller.
_LINK_PREFERENCE = 4.0
# With fewer slots a rank than this, the order of placing decides the balance, so it goes by weight alone.
_WIDTH_TO_SPARE = 5


@lean
def add_replicas(problem: Problem, domain: Ints, replicas: Ints, scratch: Floats) -> None:
    """Give each spare slot to the expert whose replicas are heaviest, which makes that as light as it can be.

    replicas: [experts] the counts to start from, and then the result.
    """
    weight, need = problem.weight, scratch[0][: len(domain)]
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
def pack(problem: Problem, layout: Layout, placement: Ints, replicas: Ints, scratch: Scratch) -> None:
    """Keep what `placement` has, as far as the domains and `replicas` allow, and put no expert twice on a rank."""
    (ranks, experts), width, domain = problem.price.shape, problem.width, layout.domain
    lay_out(problem, layout, placement)
    for slot in range(len(placement)):
        rank, expert = slot // width, placement[slot]
        if expert != EMPTY and (domain[expert] != rank // problem.domain_size or layout.holds[rank, expert] > 1):
            put(problem, layout, slot, NONE)
    share, key, load = scratch.floats[0], scratch.floats[1], scratch.floats[2]
    free, linked, order = scratch.ints[0], scratch.ints[1][:ranks], scratch.ints[2][:experts]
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
