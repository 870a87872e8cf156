"""Fill a placement's empty slots: choose the replica counts, then assign the replicas, heaviest first."""

import numpy as np

from sglang_ep.planning.compiled import inner, lean
from sglang_ep.planning.placement.layout import Layout, Problem, lay_out, put
from sglang_ep.planning.split import EMPTY, Ints

# Dispatch shifts load between ranks that share an expert ("linked" ranks), so replicas should link many. They are
# placed as if this many times as heavy, and a rank that is already linked counts as this many shares fuller.
_LINK_PREFERENCE = 4.0
# With fewer slots a rank than this, the order of placing decides the balance, so it goes by weight alone.
_WIDTH_TO_SPARE = 5


@inner
def greedy_replicas(problem: Problem, domain: Ints, least: Ints) -> Ints:
    """[experts] each spare slot goes to the expert whose replicas are heaviest. least: [experts] counts to start from.

    This makes the heaviest replica as light as it can be.
    """
    replicas, weight = least.copy(), problem.weight
    for own in range(len(problem.price) // problem.domain_size):
        members = np.flatnonzero(domain == own)
        need = weight[members] / replicas[members]
        for index, expert in enumerate(members):
            if replicas[expert] >= problem.domain_size:
                need[index] = -1
        for _ in range(problem.domain_size * problem.width - replicas[members].sum()):
            neediest = need.argmax()
            if need[neediest] < 0:
                break
            expert = members[neediest]
            replicas[expert] += 1
            need[neediest] = weight[expert] / replicas[expert] if replicas[expert] < problem.domain_size else -1
    return replicas


@inner
def pack(problem: Problem, placement: Ints, domain: Ints, replicas: Ints) -> Layout:
    """Keep what `placement` has, as far as `domain` and `replicas` allow, and put no expert twice on a rank."""
    layout, width = lay_out(problem, placement, domain), problem.width
    ranks, experts = problem.price.shape
    for slot, expert in enumerate(placement):
        rank = slot // width
        if expert != EMPTY and (domain[expert] != rank // problem.domain_size or layout.holds[rank, expert] > 1):
            put(problem, layout, slot, EMPTY)
    for expert in range(experts):
        while layout.replicas[expert] > replicas[expert]:
            put(problem, layout, _on_busiest_rank(problem, layout, expert), EMPTY)

    share = problem.weight / replicas
    load, free, linked = np.zeros(ranks), np.zeros(ranks, np.int64), np.arange(ranks)
    for slot, expert in enumerate(layout.expert):
        if expert == EMPTY:
            free[slot // width] += 1
        else:
            load[slot // width] += share[expert]
            _link(linked, slot // width, layout.first[expert] // width)

    urgency = share * np.where(replicas > 1, _LINK_PREFERENCE if width >= _WIDTH_TO_SPARE else 1.0, 1.0)
    for expert in np.argsort(-urgency, kind="mergesort"):
        start = domain[expert] * problem.domain_size
        while layout.replicas[expert] < replicas[expert]:
            joined = linked[layout.first[expert] // width] if layout.first[expert] != EMPTY else EMPTY
            best, lightest = EMPTY, np.inf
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
    for slot in np.flatnonzero(layout.expert == EMPTY):
        members = np.flatnonzero(domain == slot // width // problem.domain_size)
        put(problem, layout, slot, members[layout.holds[slot // width][members].argmin()])
    return layout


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


@inner
def _make_room(problem: Problem, layout: Layout, expert: int, start: int, free: Ints) -> int:
    """For when every rank with room has the expert already: free a slot on a full rank, and return that rank."""
    roomy = start + free[start : start + problem.domain_size].argmax()
    slot = start * problem.width
    while layout.holds[slot // problem.width, expert] or layout.holds[roomy, layout.expert[slot]]:
        slot += 1
    put(problem, layout, _empty_slot(layout, roomy, problem.width), layout.expert[slot])
    put(problem, layout, slot, EMPTY)
    free[roomy] -= 1
    free[slot // problem.width] += 1
    return slot // problem.width
