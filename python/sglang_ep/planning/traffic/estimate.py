"""Estimate a layer's time in each of some steps, under the joint choice, quickly enough to search with.

Each expert has a bit for each sampled token, set if the token chose it. So the tokens that visit a unit are the OR of
its experts' bits. The time is in routes, for each token of a rank. The inner loops are over the steps, in float32, so
that they take several at once.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba.extending import intrinsic

from sglang_ep.jit import entry, inlined, lean
from sglang_ep.planning.split import Ints

# Later traffic will differ, so a rank or a link that is within about this fraction of the busiest counts too.
_RANK_SOFTNESS, _LINK_SOFTNESS = 0.025, 0.03
# A unit that has 10% more routes in a step has about 8% more tokens arriving.
_TOKENS_FOLLOW_ROUTES = 0.8
# The level to which an expert's routes fill its holders is exact for this many, and a little high for more.
_FILLING_ROUNDS = 3


class Layer(NamedTuple):
    """One layer's traffic. Its last expert stands for an empty slot.

    chose: [experts + 1, words] the bits. weight: [experts + 1, steps] the routes, over a mean step's tokens.
    size: [steps] each one's tokens, over the same. top_k: a token's routes. width: a rank's slots.
    unit: the ranks in one. price: of a crossing. shared: the shared experts that fill up the ranks.
    evening: as `TimeModel` has it. shares: [ranks] from `rank_shares`.
    """

    chose: Ints
    tokens: int
    weight: np.ndarray
    size: np.ndarray
    top_k: float
    width: int
    unit: int
    price: float
    shared: int
    evening: float
    shares: np.ndarray


class Held(NamedTuple):
    """A placement, and what follows from it.

    expert: [slots]. copies: [experts + 1]. visits: [units, words] the tokens of a unit's experts that have one copy.
    fixed: [slots] the part of its expert's routes that each must take. free: [experts + 1] the part that any copy may.
    arrivals: [units] the tokens that cross to each, for each token of a rank.
    first: [experts + 1], following: [slots] each expert's slots, as a list.
    """

    expert: Ints
    copies: Ints
    visits: Ints
    fixed: np.ndarray
    free: np.ndarray
    arrivals: np.ndarray
    first: Ints
    following: Ints


class TimeScratch(NamedTuple):
    """The estimate's working memory.

    bits: [units + 2, words]. by_rank: [ranks, steps]. by_unit: [units, steps]. work: [3, steps].
    times: [2, steps] the result: the busiest rank's part of each step's time, and the busiest link's.
    """

    bits: Ints
    by_rank: np.ndarray
    by_unit: np.ndarray
    work: np.ndarray
    times: np.ndarray


def hold(layer: Layer, slots: Ints) -> tuple[Held, TimeScratch]:
    """Allocate for a placement, which `layer_time` then takes in. slots: -1 for an empty one."""
    (experts, words), ranks = layer.chose.shape, len(slots) // layer.width
    expert, units = np.where(slots < 0, experts - 1, slots).astype(np.int64), ranks // layer.unit
    copies, visits = np.bincount(expert, minlength=experts), np.zeros((units, words), np.int64)
    fixed, free, arrivals = map(np.zeros, (len(slots), experts, units))
    held = Held(expert, copies, visits, fixed, free, arrivals, copies * 0, expert * 0)
    by_step = (np.zeros((rows, len(layer.size)), np.float32) for rows in (ranks, units, 3, 2))
    return held, TimeScratch(np.zeros((units + 2, words), np.int64), *by_step)


@entry
def layer_time(layer: Layer, held: Held, scratch: TimeScratch) -> float:
    """Return the mean step's time."""
    for unit in range(len(held.visits)):
        find_visits(layer, held, unit)
    list_copies(held)
    count_arrivals(layer, held, scratch)
    return mean_time(layer, held, scratch)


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
def count_arrivals(layer: Layer, held: Held, scratch: TimeScratch) -> None:
    """Find the `arrivals`, and which routes are `fixed` and which are `free`."""
    units, arrivals = len(held.visits), held.arrivals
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
            held.fixed[slot], slot = 1, held.following[slot]


@lean
def _add_replicated(layer: Layer, held: Held, scratch: TimeScratch, expert: int) -> None:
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
            quietest = unit if held.arrivals[unit] < held.arrivals[quietest] else quietest
            holders, last = holders + 1, unit
        slot = held.following[slot]

    tokens = elsewhere = 0
    for word in range(len(chose)):
        tokens += _ones(chose[word])
        elsewhere += _ones(chose[word] & ~once[word])
    slot, free = held.first[expert], 1.0
    while slot >= 0:
        unit, end, copies, only_here = slot // slots, slot, 0, 0
        while end >= 0 and end // slots == unit:
            end, copies = held.following[end], copies + 1
        visits = scratch.bits[unit]
        for word in range(len(chose) * (holders > 1)):
            only_here += _ones(chose[word] & visits[word] & ~twice[word])
        # A token that starts in another holder's unit has a choice after all.
        fixed = only_here / max(tokens, 1) * (1 - (holders - 1) / units)
        free -= fixed
        while slot != end:
            held.fixed[slot], slot = fixed / copies, held.following[slot]
    held.free[expert] = free

    held.arrivals[quietest] += elsewhere * (units - holders) / layer.tokens
    visits = scratch.bits[quietest]
    for word in range(len(chose)):
        visits[word] |= chose[word] & ~once[word]


@lean
def mean_time(layer: Layer, held: Held, scratch: TimeScratch) -> float:
    """Fill in `scratch.times`, and return their mean over the steps."""
    loads, (ranks, steps) = scratch.by_rank, scratch.by_rank.shape
    for rank in range(ranks):
        own, scale = loads[rank], ranks / layer.shares[rank]
        _set_scaled(own, layer.size, 0)
        for slot in range(rank * layer.width, (rank + 1) * layer.width):
            expert = held.expert[slot]
            part = held.fixed[slot] + held.free[expert] * (1 - layer.evening) / held.copies[expert]
            _add_scaled(own, layer.weight[expert], part * scale)
    for expert in range(len(held.free)):
        if held.free[expert] > 0:
            _fill(layer, held, scratch, expert)
    # The shared expert fills the ranks up to their mean.
    floor = layer.top_k + layer.shared if layer.shared else 0
    _soft_maximum(loads, floor, _RANK_SOFTNESS * layer.top_k, layer.size, scratch.work, scratch.times[0])
    _link_times(layer, held, scratch)
    total = 0.0
    for step in range(steps):
        total += scratch.times[0, step] + scratch.times[1, step]
    return total / steps


@lean
def _link_times(layer: Layer, held: Held, scratch: TimeScratch) -> None:
    units, routes, total, fewest = len(held.arrivals), scratch.work[0], 0.0, math.inf
    for unit in range(units):
        _set_scaled(routes, layer.size, 0)
        for rank in range(unit * layer.unit, (unit + 1) * layer.unit):
            _add_scaled(routes, scratch.by_rank[rank], 1)
        mean, time = 1e-9, layer.price * held.arrivals[unit]
        for each in routes:
            mean += each / len(routes)
        _set_scaled(scratch.by_unit[unit], layer.size, time * (1 - _TOKENS_FOLLOW_ROUTES))
        _add_scaled(scratch.by_unit[unit], routes, time * _TOKENS_FOLLOW_ROUTES / mean)
        total, fewest = total + time, min(fewest, time)
    # The unit that is visited least sends most.
    most_sent, softness = (total - fewest) / max(units - 1, 1), _LINK_SOFTNESS * total / units + 1e-9
    _soft_maximum(scratch.by_unit, most_sent, softness, layer.size, scratch.work, scratch.times[1])


@lean
def _fill(layer: Layer, held: Held, scratch: TimeScratch, expert: int) -> None:
    """Raise the least loaded of an expert's holders to one level, with its routes that even out the ranks."""
    level, total, speed = scratch.work[0], scratch.work[1], scratch.work[2]
    _set_scaled(level, layer.size, 1e9)
    for _ in range(min(held.copies[expert], _FILLING_ROUNDS)):
        _set_scaled(total, layer.weight[expert], held.free[expert] * layer.evening * len(layer.shares))
        _set_scaled(speed, layer.size, 1e-12)
        slot, last = held.first[expert], -1
        while slot >= 0:
            rank = slot // layer.width
            loads, share = scratch.by_rank[rank], np.float32(layer.shares[rank] * (rank != last))
            for step in range(len(level)):
                below = share if loads[step] <= level[step] else np.float32(0)
                total[step] += below * loads[step]
                speed[step] += below
            slot, last = held.following[slot], rank
        for step in range(len(level)):
            level[step] = min(level[step], total[step] / speed[step])
    slot = held.first[expert]
    while slot >= 0:
        _raise_to(scratch.by_rank[slot // layer.width], level)
        slot = held.following[slot]


@lean
def _soft_maximum(
    values: np.ndarray, other: float, softness: float, size: np.ndarray, work: np.ndarray, result: np.ndarray
) -> None:
    """Write each step's highest value, and a little more if others are near it.

    values: [n, steps]. other: one more value. That and `softness` are multiplied by each step's size.
    """
    others, total, reach = work[0], work[1], work[2]
    _set_scaled(others, size, other)
    _set_scaled(result, size, other)
    _set_scaled(total, size, 0)
    _set_scaled(reach, size, 8 * softness)
    for row in range(len(values)):
        _raise_to(result, values[row])
    for row in range(len(values) + 1):
        own = values[row] if row < len(values) else others
        for step in range(len(size)):
            # An eighth power stands for the exponential, which would take one step at a time.
            near = max(np.float32(1) + (own[step] - result[step]) / reach[step], np.float32(0))
            near *= near
            near *= near
            total[step] += near * near
    for step in range(len(size)):
        result[step] += reach[step] * (np.sqrt(np.sqrt(np.sqrt(total[step]))) - np.float32(1))


@inlined
def _set_scaled(target: np.ndarray, source: np.ndarray, factor: float) -> None:
    for step in range(len(target)):
        target[step] = source[step] * np.float32(factor)


@inlined
def _add_scaled(target: np.ndarray, source: np.ndarray, factor: float) -> None:
    for step in range(len(target)):
        target[step] += source[step] * np.float32(factor)


@inlined
def _raise_to(target: np.ndarray, level: np.ndarray) -> None:
    for step in range(len(target)):
        target[step] = max(target[step], level[step])
