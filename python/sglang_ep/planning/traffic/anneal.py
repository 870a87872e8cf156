"""Lower a layer's estimated time, plus the price of its moves, by simulated annealing."""

import math
from typing import NamedTuple

import numpy as np

from sglang_ep.jit.compiled import copy_into, entry, lean, next_random
from sglang_ep.planning.split import Ints
from sglang_ep.planning.traffic.estimate import (
    Held,
    Layer,
    TimeScratch,
    count_arrivals,
    find_visits,
    layer_time,
    list_copies,
    mean_time,
)


class Annealing(NamedTuple):
    """What may change, and how hard to try.

    prices: [ranks, experts + 1] of having each expert on each rank. movable: the slots that may change.
    spare: some experts have several slots. hot, cold: the first temperature and the last.
    """

    prices: np.ndarray
    movable: Ints
    spare: bool
    trials: int
    hot: float
    cold: float


@entry
def anneal(layer: Layer, held: Held, scratch: TimeScratch, search: Annealing, saved: Held, best: Ints) -> None:
    """Leave the best placement that is found in `best`, [slots]. saved: of the same shapes as `held`."""
    width, slots, empty = layer.width, layer.width * layer.unit, len(held.copies) - 1
    expert, prices, movable = held.expert, search.prices, search.movable
    now = lowest = layer_time(layer, held, scratch)
    paid, state = 0.0, 1
    copy_into(best, expert)
    _copy(held, saved)

    for trial in range(search.trials):
        state = next_random(state)
        a = movable[state % len(movable)]
        state = next_random(state)
        b = movable[state % len(movable)]
        state = next_random(state)
        kind = state % 8 if search.spare else 0
        # Slot a takes b's expert, and b takes a's. Or a spare slot b takes a's, and a takes any; or b alone takes any.
        at_a, at_b = expert[b], expert[a]
        if kind > 4:
            for _ in range(len(movable)):
                if held.copies[expert[b]] > 1 or expert[b] == empty:
                    break
                state = next_random(state)
                b = movable[state % len(movable)]
            state = next_random(state)
            a, at_a = (a if kind == 5 else b), state % len(held.copies)
            at_b = expert[a] if a != b else at_a
        was_a, was_b = expert[a], expert[b]
        if (at_a != was_b and held.copies[was_b] == 1 and was_b != empty) or (a != b and a // width == b // width):
            continue
        if (
            at_a == was_a
            or _has(expert, a // width, width, at_a, empty)
            or _has(expert, b // width, width, at_b, empty)
        ):
            continue
        more = prices[b // width, at_b] - prices[b // width, was_b]
        more += prices[a // width, at_a] - prices[a // width, was_a] if a != b else 0
        if more == math.inf:
            continue

        expert[a], expert[b] = at_a, at_b
        held.copies[at_a] += 1
        held.copies[was_b] -= 1
        list_copies(held)
        within_unit = at_a == was_b and a // slots == b // slots
        if within_unit:
            held.fixed[a], held.fixed[b] = held.fixed[b], held.fixed[a]
        else:
            for unit in range(len(held.visits)):
                changed = unit in (a // slots, b // slots)
                if at_a != was_b:
                    changed |= _is_in(held, at_a, unit, slots) or _is_in(held, was_b, unit, slots)
                if changed:
                    find_visits(layer, held, unit)
            count_arrivals(layer, held, scratch)
        new = mean_time(layer, held, scratch) + paid + more

        state = next_random(state)
        temperature = search.hot * (search.cold / search.hot) ** (trial / search.trials)
        if new < now - temperature * math.log(state / 2147483647):
            now, paid = new, paid + more
            _copy(held, saved)
            if now < lowest - 1e-9:
                lowest = now
                copy_into(best, expert)
        elif within_unit:
            held.fixed[a], held.fixed[b] = held.fixed[b], held.fixed[a]
            expert[a], expert[b] = was_a, was_b
        else:
            _copy(saved, held)


@lean
def _has(expert: Ints, rank: int, width: int, wanted: int, empty: int) -> bool:
    found = False
    for slot in range(rank * width, (rank + 1) * width):
        found |= expert[slot] == wanted
    return found and wanted != empty


@lean
def _is_in(held: Held, expert: int, unit: int, slots: int) -> bool:
    slot = held.first[expert]
    while slot >= 0 and slot // slots != unit:
        slot = held.following[slot]
    return slot >= 0


@lean
def _copy(source: Held, target: Held) -> None:
    """Copy all but the lists, which every trial makes anew."""
    copy_into(target.expert, source.expert)
    copy_into(target.copies, source.copies)
    copy_into(target.fixed, source.fixed)
    copy_into(target.free, source.free)
    copy_into(target.arrivals, source.arrivals)
    for unit in range(len(source.visits)):
        copy_into(target.visits[unit], source.visits[unit])
