"""`LayerTraffic`: one layer's steps and sampled tokens, which placements are timed on and fitted to."""

import math
from typing import NamedTuple

import numpy as np

from sglang_ep.planning.cost.speeds import rank_shares
from sglang_ep.planning.split import EMPTY, Ints
from sglang_ep.planning.traffic.anneal import Annealing, anneal
from sglang_ep.planning.traffic.estimate import Layer, hold, layer_time

# More tokens than this hardly improve a plan, and the search takes time in proportion.
SAMPLED_TOKENS = 8192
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

    def improve(
        self, slots: Ints, prices: np.ndarray, *, hot: bool, effort: float = 1, movable: Ints | None = None
    ) -> Ints:
        """Search from a placement for a quicker one. Deterministic.

        prices: [ranks, experts] of having each expert on each rank; inf where it must not be.
        hot: look far from `slots` too. effort: 1 for a thorough search.
        movable: the only slots that may change, and may be left empty. By default all may change, and none is empty.
        """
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
        search = Annealing(prices, movable, spare > 0, int(trials) + 100, *temperatures)
        anneal(layer, held, scratch, search, saved, best := np.empty_like(held.expert))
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
    traffic.time(traffic.improve(np.arange(2), np.zeros((2, 2)), hot=False))
