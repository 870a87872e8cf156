"""Estimate a layer's time under the joint choice, quickly enough to search with.

Each expert has a bit for each sampled token, set if the token chose it. So the tokens that visit a unit are the OR of
its experts' bits. The time is in routes, for each token of a rank.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba.extending import intrinsic

from sglang_ep.jit.compiled import entry, lean
from sglang_ep.planning.split import Ints

# Later traffic will differ, so a rank or a link that is within about this fraction of the busiest counts too.
_RANK_SOFTNESS, _LINK_SOFTNESS = 0.05, 0.03


class Layer(NamedTuple):
    """One layer's traffic. Its last expert stands for an empty slot.

    chose: [experts + 1, words] the bits. weight: [experts + 1] routes a token. width: a rank's slots.
    unit: the ranks in one. price: of a crossing. shared: the shared experts that fill up the ranks.
    evening: as `TimeModel` has it. shares: [ranks] from `rank_shares`.
    """

    chose: Ints
    tokens: int
    weight: np.ndarray
    width: int
    unit: int
    price: float
    shared: int
    evening: float
    shares: np.ndarray


class Held(NamedTuple):
    """A placement, and what follows from it.

    expert: [slots]. copies: [experts + 1]. visits: [units, words] the tokens of a unit's experts that have one copy.
    fixed: [slots] the routes that each must take. free: [experts + 1] those that any copy may.
    first: [experts + 1], following: [slots] each expert's slots, as a list.
    """

    expert: Ints
    copies: Ints
    visits: Ints
    fixed: np.ndarray
    free: np.ndarray
    first: Ints
    following: Ints


class Scratch(NamedTuple):
    """bits: [units + 2, words]. by_rank: [ranks]. by_unit: [units]."""

    bits: Ints
    by_rank: np.ndarray
    by_unit: np.ndarray


def hold(layer: Layer, slots: Ints) -> tuple[Held, Scratch]:
    """Allocate for a placement, which `layer_time` then takes in. slots: -1 for an empty one."""
    (experts, words), ranks = layer.chose.shape, len(slots) // layer.width
    expert, units = np.where(slots < 0, experts - 1, slots).astype(np.int64), ranks // layer.unit
    copies, visits = np.bincount(expert, minlength=experts), np.zeros((units, words), np.int64)
    held = Held(expert, copies, visits, np.zeros(len(slots)), np.zeros(experts), copies * 0, expert * 0)
    return held, Scratch(np.zeros((units + 2, words), np.int64), np.zeros(ranks), np.zeros(units))


@entry
def layer_time(layer: Layer, held: Held, scratch: Scratch) -> tuple[float, float]:
    """Return the busiest rank's part of the time, and the busiest link's."""
    for unit in range(len(held.visits)):
        find_visits(layer, held, unit)
    list_copies(held)
    links = link_time(layer, held, scratch)
    return rank_time(layer, held, scratch.by_rank), links


@intrinsic
def _ones(_: Any, word: Any) -> Any:
    return word(word), lambda _, builder, __, arguments: builder.ctpop(arguments[0])


@lean
def find_visits(layer: Layer, held: Held, unit: int) -> None:
    visits, slots = held.visits[unit], layer.width * layer.unit
    for word in range(len(visits)):
        visits[word] = 0
    for slot in range(unit * slots, (unit + 1) * slots):
        if held.copies[held.expert[slot]] == 1:
            chose = layer.chose[held.expert[slot]]
            for word in range(len(visits)):
                visits[word] |= chose[word]


@lean
def list_copies(held: Held) -> None:
    for expert in range(len(held.first)):
        held.first[expert] = -1
    for slot in range(len(held.expert) - 1, -1, -1):
        held.following[slot], held.first[held.expert[slot]] = held.first[held.expert[slot]], slot


@lean
def link_time(layer: Layer, held: Held, scratch: Scratch) -> float:
    """Also finds which routes are `fixed`, and which are `free`."""
    units, arrivals = len(held.visits), scratch.by_unit
    for unit in range(units):
        visits, grown, tokens = held.visits[unit], scratch.bits[unit], 0
        for word in range(len(visits)):
            tokens += _ones(visits[word])
            grown[word] = visits[word]
        # Those that start in the unit do not cross.
        arrivals[unit] = tokens * (units - 1) / layer.tokens
    for expert in range(len(held.first)):
        held.free[expert] = 0
        if held.copies[expert] > 1 and expert < len(held.first) - 1:
            _add_replicated(layer, held, scratch, expert)
            continue
        slot = held.first[expert]
        while slot >= 0:
            held.fixed[slot], slot = layer.weight[expert], held.following[slot]
    total, fewest = 0.0, math.inf
    for tokens in arrivals:
        total, fewest = total + tokens, min(fewest, tokens)
    # The unit that is visited least sends most.
    most_sent = (total - fewest) / max(units - 1, 1)
    return layer.price * _soft_maximum(arrivals, most_sent, _LINK_SOFTNESS * total / units + 1e-9)


@lean
def _add_replicated(layer: Layer, held: Held, scratch: Scratch, expert: int) -> None:
    """Its routes go where their tokens go anyway, and otherwise to the holder that has the fewest crossings."""
    units, slots, chose = len(held.visits), layer.width * layer.unit, layer.chose[expert]
    once, twice = scratch.bits[units], scratch.bits[units + 1]
    slot, holders, last = held.first[expert], 0, -1
    quietest = slot // slots
    while slot >= 0:
        unit = slot // slots
        if unit != last:
            visits, kept = scratch.bits[unit], -(holders > 0)
            for word in range(len(chose)):
                twice[word] = (twice[word] | once[word] & visits[word]) & kept
                once[word] = once[word] & kept | visits[word]
            quietest = unit if scratch.by_unit[unit] < scratch.by_unit[quietest] else quietest
            holders, last = holders + 1, unit
        slot = held.following[slot]

    tokens = elsewhere = 0
    for word in range(len(chose)):
        tokens += _ones(chose[word])
        elsewhere += _ones(chose[word] & ~once[word])
    slot, free = held.first[expert], layer.weight[expert]
    while slot >= 0:
        unit, end, copies, only_here = slot // slots, slot, 0, 0
        while end >= 0 and end // slots == unit:
            end, copies = held.following[end], copies + 1
        visits = scratch.bits[unit]
        for word in range(len(chose) * (holders > 1)):
            only_here += _ones(chose[word] & visits[word] & ~twice[word])
        # A token that starts in another holder's unit has a choice after all.
        fixed = layer.weight[expert] * only_here / max(tokens, 1) * (1 - (holders - 1) / units)
        free -= fixed
        while slot != end:
            held.fixed[slot], slot = fixed / copies, held.following[slot]
    held.free[expert] = free

    scratch.by_unit[quietest] += elsewhere * (units - holders) / layer.tokens
    visits = scratch.bits[quietest]
    for word in range(len(chose)):
        visits[word] |= chose[word] & ~once[word]


@lean
def rank_time(layer: Layer, held: Held, loads: np.ndarray) -> float:
    """loads: [ranks] is left with their times, before the shared expert fills them up."""
    ranks, width, top_k = len(loads), layer.width, 0.0
    for rank in range(ranks):
        load = 0.0
        for slot in range(rank * width, (rank + 1) * width):
            expert = held.expert[slot]
            load += held.fixed[slot]
            if held.free[expert] > 0:
                load += held.free[expert] * (1 - layer.evening) / held.copies[expert]
        loads[rank] = load * ranks / layer.shares[rank]
    for expert in range(len(held.free)):
        top_k += layer.weight[expert]
        if held.free[expert] > 0:
            _fill(held, expert, held.free[expert] * layer.evening * ranks, width, layer.shares, loads)
    return _soft_maximum(loads, top_k + layer.shared if layer.shared else 0, _RANK_SOFTNESS * top_k)


@lean
def _fill(held: Held, expert: int, routes: float, width: int, shares: np.ndarray, loads: np.ndarray) -> None:
    """Raise the least loaded of an expert's holders to one level."""
    level, before = math.inf, len(loads) + 1
    while True:
        total, speed, below, slot, last = routes, 0.0, 0, held.first[expert], -1
        while slot >= 0:
            rank = slot // width
            if rank != last and loads[rank] <= level:
                total, speed, below = total + loads[rank] * shares[rank], speed + shares[rank], below + 1
            slot, last = held.following[slot], rank
        if not 0 < below < before:
            break
        level, before = total / speed, below
    slot = held.first[expert]
    while slot >= 0:
        loads[slot // width], slot = max(loads[slot // width], level), held.following[slot]


@lean
def _soft_maximum(values: np.ndarray, other: float, softness: float) -> float:
    highest = other
    for value in values:
        highest = max(highest, value)
    total = math.exp((other - highest) / softness)
    for value in values:
        total += math.exp((value - highest) / softness)
    return highest + softness * math.log(total)
