"""`LayerTraffic`: one layer's steps and sampled tokens, which placements are timed on and fitted to."""

import math
from typing import NamedTuple

import numpy as np

from sglang_ep.jit import copy_into, entry, lean, next_random
from sglang_ep.planning.cost.measured import rank_shares
from sglang_ep.planning.loads import SAMPLED_TOKENS
from sglang_ep.planning.split import EMPTY, Ints
from sglang_ep.planning.traffic.estimate import (
    Held,
    Layer,
    TimeScratch,
    count_arrivals,
    find_visits,
    hold,
    layer_time,
    list_copies,
    mean_time,
)
from sglang_ep.planning.traffic.moves import keep_rows

# A thorough search makes so many trials for each pair of slots, unless they would take more than about a second.
_TRIALS_A_PAIR, _MOST_NANOSECONDS = 25, 1e9
# Temperatures, as parts of an expert's mean routes a token, for a crossing that costs one route.
_HOT, _WARM, _COLD = 0.25, 0.03, 0.003


class TimeModel(NamedTuple):
    """What a layer's time depends on besides its traffic.

    unit: the ranks in one. price: of a crossing, in routes. shared: the shared experts that fill up the ranks.
    slowness: as `rank_shares` takes it. evening: of the routes that have a free choice, the part that is counted on to
    even out the ranks. The rest is in reserve.
    """

    ranks: int
    unit: int
    price: float
    shared: int = 0
    slowness: tuple[float, ...] = ()
    evening: float = 0.7


class Search(NamedTuple):
    """One search to run, from the placement `start`.

    prices: [ranks, experts] of having each expert on each rank; inf where it must not be.
    hot: look far from `start` too. effort: 1 for a thorough search.
    movable: the only slots that may change, and may be left empty. By default all may change, and none is empty.
    """

    start: Ints
    prices: np.ndarray
    hot: bool = False
    effort: float = 1
    movable: Ints | None = None


class LayerTraffic:
    """Times and improves placements of one layer. Times are in routes, for each token of a rank."""

    def __init__(self, model: TimeModel, steps: np.ndarray, tokens: Ints) -> None:
        """Take the ranks' loads from `steps`, [steps, experts], and the crossings from `tokens`, [tokens, top_k].

        Every step must have a route. A token has -1 for none.
        """
        self.model, self.tokens, experts = model, len(tokens), steps.shape[1]
        chose = np.zeros((experts + 1, -(-len(tokens) // 64) * 64), np.bool_)
        chose[tokens, np.arange(len(tokens))[:, None]] = True
        chose[experts] = False
        self._chose, self.top_k = np.packbits(chose, axis=1).view(np.int64), float((tokens >= 0).sum() / len(tokens))
        steps = steps / steps.sum(axis=1).mean()
        self._size, self._weight = steps.sum(axis=1).astype(np.float32), np.zeros((experts + 1, len(steps)), np.float32)
        self._weight[:experts] = steps.T * self.top_k

    def times(self, slots: Ints) -> np.ndarray:
        """Estimate the busiest rank's time and the busiest link's, [2, steps]. slots: each one's expert, or -1."""
        held, scratch = hold(layer := self._layer(slots), slots)
        layer_time(layer, held, scratch)
        return scratch.times.astype(np.float64)

    def time(self, slots: Ints) -> float:
        """Estimate the mean step's time under a placement."""
        return float(self.times(slots).sum(axis=0).mean())

    def noise(self, changed: float) -> float:
        """Estimate by how much the sample may misjudge the gain from changing this fraction of the slots."""
        return self.model.price * math.sqrt(self.model.ranks / self.model.unit * changed / self.tokens)

    def improve(self, search: Search) -> Ints:
        """Search from a placement for a quicker one. Deterministic."""
        slots, prices, hot, effort, movable = search
        layer, model, experts = self._layer(slots), self.model, len(self._weight) - 1
        (held, scratch), (saved, _) = hold(layer, slots), hold(layer, slots)
        units, spare, free = model.ranks // model.unit, len(slots) - experts, np.arange(len(slots))
        prices = np.pad(prices, ((0, 0), (0, 1)), constant_values=np.inf if movable is None else 0)
        movable = free if movable is None else movable.astype(np.int64)

        passes = 2 * len(slots) / units + 3 * units + 9 * min(spare, experts)
        nanoseconds = passes * layer.chose.shape[1] / 4 + 20 * (len(slots) + 8 * model.ranks + 9 * min(spare, experts))
        trials = min(_TRIALS_A_PAIR * len(slots) * len(movable), _MOST_NANOSECONDS / nanoseconds) * effort
        scale = self.top_k / experts * math.sqrt(max(model.price, 1))
        temperatures = scale * (_HOT if hot else _WARM), scale * _COLD
        annealing = Annealing(prices, movable, spare > 0, int(trials) + 100, *temperatures)
        anneal(layer, held, scratch, annealing, saved, best := np.empty_like(held.expert))
        return np.where(best == experts, EMPTY, best)

    def _layer(self, slots: Ints) -> Layer:
        ranks, unit, price, shared, slowness, evening = self.model
        costs = float(price), shared, float(evening), rank_shares(ranks, slowness).astype(np.float64)
        width = len(slots) // ranks
        return Layer(self._chose, self.tokens, self._weight, self._size, self.top_k, width, unit, *costs)


def shuffled(tokens: np.ndarray) -> Ints:
    """Take the tokens that have a route, in an order that means nothing. tokens: [tokens, top_k]."""
    routed = np.flatnonzero((tokens >= 0).any(axis=1))
    return tokens[np.random.default_rng(0).permutation(routed)[:SAMPLED_TOKENS]].astype(np.int64)


def warm_up_traffic() -> None:
    traffic = LayerTraffic(TimeModel(2, 1, 1), np.ones((1, 2)), np.zeros((1, 1), np.int64))
    found = traffic.improve(Search(np.arange(2), np.zeros((2, 2))))
    traffic.time(keep_rows(np.arange(2), found, 2))


# Lower a layer's estimated time, plus the price of its moves, by simulated annealing.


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
