"""What each way of balancing sends over the links in prefill, found on the tokens of a few layers.

The replay of a load has only counts. It gives each step's balance, and this adds what only tokens can show.
"""

from typing import NamedTuple

import numpy as np

from sglang_ep.config import BALANCED
from sglang_ep.planning.cost.crossings import unit_of
from sglang_ep.planning.cost.model import Costs
from sglang_ep.planning.metrics import arrivals
from sglang_ep.planning.split import Ints
from sglang_ep.planning.traffic.layer_traffic import TimeModel
from sglang_ep.planning.traffic.placement import planning_threads
from sglang_ep.planning.traffic.rebalance import MoveCosts, rebalance_by_time
from sglang_ep.planning.transfers import layer_moves, link_time
from sglang_ep.simulator.crossings import send
from sglang_ep.simulator.waterfill import filled

# Planning by time takes long, so so many layers stand for all, with this part of a server's effort.
LAYERS, _EFFORT = 3, 0.3


class LayerTokens(NamedTuple):
    """layer: among the MoE layers. load: [steps, experts]. fitted, scored: [tokens, top_k]."""

    layer: int
    load: np.ndarray
    fitted: Ints
    scored: Ints


class Carried(NamedTuple):
    """crossings: a token's mean. busiest: those on the busiest link, for each token of a rank.

    peak: the busiest rank's routes, over those of the replay. moves, link_time: what a layer takes to get from its
    placement for the counts to that by time, as `Rebalanced` has them.
    """

    crossings: float
    busiest: float
    peak: float = 1.0
    moves: float = 0.0
    link_time: float = 0.0


class Carrying:
    """For one number of ranks. routes: a layer's, between two rebalances."""

    def __init__(self, layers: list[LayerTokens], ranks: int, nodes: int, costs: Costs, routes: int) -> None:
        self._layers, self._ranks, self._nodes, self._costs, self._routes = layers, ranks, nodes, costs, routes
        self._timed: dict[tuple[bytes, bool, int], Ints] = {}

    def of(
        self,
        placement: Ints,
        dispatch: str,
        fills: bool = False,
        slots: np.ndarray | None = None,
        by_time: bool = False,
        groups: int | None = None,
    ) -> Carried:
        """Count for a placement, [layers, slots], that was fitted to the counts.

        fills: with the shared expert. slots: [layers, ranks, B] the prefetched experts.
        by_time: the server would fit it to the tokens too, and keep so many groups within their nodes.
        """
        ranks, layers, figures = self._ranks, [own.layer for own in self._layers], []
        counted, node_size = placement[layers], ranks // self._nodes
        timed = self._by_time(counted, fills, groups or 0) if by_time else counted
        for own, before, after in zip(self._layers, counted, timed, strict=True):
            moves = arrivals(before[None], after[None], ranks).sum()
            time = link_time(layer_moves(before, after, ranks, node_size), node_size, self._costs.far)
            if slots is not None:
                before, after = (_with_slots(each, slots[own.layer]) for each in (before, after))
            sent, peak = send(own.scored, after, ranks, self._nodes, dispatch, self._costs.crossing, fills), 1.0
            if dispatch == BALANCED:
                # The replay has the local split, on the placement for the counts.
                replayed = send(own.scored, before, ranks, self._nodes, dispatch).by_rank
                peak = (sent.by_rank.max() - fills) / (filled(replayed, replayed.mean()) if fills else replayed).max()
            figures.append((sent.crossings, sent.busiest, peak, moves, time))
        return Carried(*np.mean(figures, axis=0).tolist())

    def _by_time(self, placement: Ints, fills: bool, groups: int) -> Ints:
        if (key := (placement.tobytes(), fills, groups)) in self._timed:
            return self._timed[key]
        model = TimeModel(self._ranks, unit_of(self._ranks, self._nodes), self._costs.crossing, fills)
        costs = MoveCosts(self._costs.move, self._costs.far, self._nodes, groups)

        def plan(own: LayerTokens, current: Ints) -> Ints:
            load = own.load * (self._routes / own.load.sum())
            return rebalance_by_time(model, costs, load, own.fitted, current, [current], _EFFORT).placement

        with planning_threads() as pool:
            self._timed[key] = np.stack(list(pool.map(plan, self._layers, placement)))
        return self._timed[key]


def _with_slots(placement: Ints, slots: np.ndarray) -> Ints:
    """An empty slot repeats its rank's first expert, which changes no choice."""
    placed = placement.reshape(len(slots), -1)
    return np.hstack((placed, np.where(slots < 0, placed[:, :1], slots))).ravel()
