"""The part of a rebalance that uses tokens: one layer's placement by its time, and by the cost of its moves."""

import math
from typing import NamedTuple

import numpy as np

from sglang_ep.planning.split import Ints
from sglang_ep.planning.traffic.layer_traffic import TimeModel
from sglang_ep.planning.traffic.moves import SURE, Halves, holders, keep_rows, move_prices, within_groups
from sglang_ep.planning.transfers import layer_moves, link_time

# Besides its cost, the part of the layer's time that moving every slot must save: as a rule, and when frugal.
_LEAST_GAIN, _LEAST_FRUGAL_GAIN = 0.01, 0.25
# Counts vary by about their square root, and a difference of two doubled halves by up to twice that.
COUNT_NOISE = 2.5


class MoveCosts(NamedTuple):
    """The fields of the same names of `RebalancePolicy`, and the `frugal` of its plan."""

    move_cost: float
    far: float
    nodes: int
    groups: int | None = None
    frugal: bool = False

    def of(self, old: Ints, new: Ints, ranks: int) -> float:
        """Return the routes that the moves between two placements of a layer cost. All ranks move at once."""
        node_size = ranks // self.nodes
        return link_time(layer_moves(old, new, ranks, node_size), node_size, self.far) * self.move_cost / self.far


class LayerPlan(NamedTuple):
    """The fields of the same names of `Findings`, for one layer."""

    placement: Ints
    gain: float
    cost: float
    time: float
    saved: float


def rebalance_by_time(
    model: TimeModel, costs: MoveCosts, load: Ints, tokens: Ints, current: Ints, planned: Ints
) -> LayerPlan:
    """Choose among the current placement, the one that is planned for the counts, and two searches'.

    load: [experts] the routes since the last rebalance, which are expected to come once more. tokens: from `shuffled`.
    """
    ranks, experts, half = model.ranks, len(load), np.random.default_rng(0).binomial(load, 0.5)
    fitted, judged, whole = Halves.of(model, tokens, half, load - half)
    # Times are for each token of a rank, and costs are divided by these to match.
    a_rank, (peak, _) = load.sum() / whole.top_k / ranks, judged.times(current)
    before = judged.time(current)
    least = (_LEAST_FRUGAL_GAIN if costs.frugal and costs.move_cost else _LEAST_GAIN) * before / len(current)
    # The search takes the moves to be spread over the ranks.
    far = costs.move_cost / ranks / a_rank
    prices = move_prices(current, ranks, costs.nodes, experts, least + far / costs.far, least + far)
    start = planned if costs.groups else current
    prices = within_groups(prices, start, costs.nodes, costs.groups)

    def burden(plan: Ints) -> float:
        """What a plan has to gain. A gain within the judging's noise is none, unless moves are free."""
        if (plan == current).all():
            return 0
        moves = int((holders(plan, ranks, experts) & ~holders(current, ranks, experts)).sum())
        noise = math.hypot(SURE * judged.noise(moves / len(plan)), COUNT_NOISE * math.sqrt(peak / a_rank))
        return max(costs.of(current, plan, ranks) / a_rank + least * moves, noise * (costs.move_cost > 0))

    searched = [fitted.improve(start, prices, hot=False, effort=0.3), fitted.improve(start, prices, hot=True)]
    plans = [current, planned, *(keep_rows(current, plan, ranks) for plan in searched)]
    times = np.array([judged.time(plan) for plan in plans])
    chosen = int((times + [burden(plan) for plan in plans]).argmin())
    best, quickest = plans[chosen], 1 + int(times[1:].argmin())
    if chosen:
        # The other half of the tokens has done its judging, and can now be fitted too.
        best = keep_rows(current, whole.improve(best, prices, hot=False, effort=0.3), ranks)
    gain, cost = (before - times[quickest]) * a_rank, costs.of(current, plans[quickest], ranks)
    return LayerPlan(best, gain, cost, before * a_rank, (before - times[chosen]) * a_rank)
