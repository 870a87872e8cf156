"""A server's plans by time: one layer's placement in a rebalance, and its prefetch slots."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sglang_ep.planning.loads import holders
from sglang_ep.planning.slots import SlotPolicy
from sglang_ep.planning.split import Ints
from sglang_ep.planning.traffic.layer_plan import Evidence, Option, plan_layer
from sglang_ep.planning.traffic.layer_traffic import Search, TimeModel
from sglang_ep.planning.traffic.moves import keep_rows, move_prices, within_groups
from sglang_ep.planning.transfers import layer_moves, link_time

# Besides its cost on the links, a move must save this part of the layer's time, over the number of slots.
LEAST_GAIN = 0.05
# There is a search at each of these multiples of a move's price, so that the cheapest part of a gain can be had alone.
_PRICES, _EFFORT = (1, 4), 0.15
# Counts vary by about their square root, and a difference of two doubled halves by up to twice that.
COUNT_NOISE = 2.5


class MoveCosts(NamedTuple):
    """What moving experts costs. The fields are `RebalancePolicy`'s of the same names."""

    move_cost: float
    far: float
    nodes: int
    groups: int | None = None

    def of(self, old: Ints, new: Ints, ranks: int) -> float:
        """Return the routes that the moves between two placements of a layer cost. All ranks move at once."""
        node_size = ranks // self.nodes
        return link_time(layer_moves(old, new, ranks, node_size), node_size, self.far) * self.move_cost / self.far


class TimedLayer(NamedTuple):
    """One layer's new placement and what it gains. The fields are those of `Findings`."""

    placement: Ints
    gain: float
    cost: float
    time: float
    saved: float


def rebalance_by_time(
    model: TimeModel, costs: MoveCosts, load: Ints, tokens: Ints, current: Ints, offered: Sequence[Ints], effort: float
) -> TimedLayer:
    """Choose among the current placement, those that are offered, and some searches'.

    load: [steps, experts], whose routes are expected to come once more. tokens: from `shuffled`.
    offered: the first is planned for the counts. effort: of the search far from the current placement; 0 for none.
    """
    ranks, experts, evidence = model.ranks, load.shape[1], Evidence(model, load, tokens)
    # Times are for each token of a rank, and costs are divided by these to match.
    a_rank, before = load.sum() / evidence.judged.top_k / ranks, evidence.judged.time(current)
    least = LEAST_GAIN * before / len(current) * (costs.move_cost > 0)
    # The search takes the moves to be spread over the ranks.
    far, start = costs.move_cost / ranks / a_rank, offered[0] if costs.groups else current
    prices = move_prices(current, ranks, costs.nodes, experts, least + far / costs.far, least + far)
    prices = within_groups(prices, start, costs.nodes, costs.groups)
    searches = [Search(start, prices * each, effort=_EFFORT) for each in _PRICES]
    searches += [Search(start, prices, hot=True, effort=effort)] if effort else []

    def hurdle(option: Option) -> float:
        """Return what an option has to gain. A gain within the judging's noise is none, unless moves are free."""
        if not option.moves or not costs.move_cost:
            return 0
        noise = math.hypot(option.doubt, COUNT_NOISE * math.sqrt(evidence.judged.top_k / a_rank))
        return max(costs.of(current, option.placement, ranks) / a_rank + least * option.moves, noise)

    options, chosen, placement = plan_layer(evidence, current, offered, searches, hurdle)
    quickest = min(options[1:], key=lambda option: option.time)
    gain, cost = (before - quickest.time) * a_rank, costs.of(current, quickest.placement, ranks)
    old, new = (evidence.as_recorded.time(each) * a_rank for each in (current, chosen.placement))
    return TimedLayer(placement, gain, cost, old, old - new)


# Choose a layer's prefetch slots by its time.


# Slots are planned every few steps, so with few tokens and a short search.
LEAST_TOKENS, _MOST_TOKENS, _SLOTS_EFFORT = 512, 4096, 0.03


def slots_by_time(
    policy: SlotPolicy,
    model: TimeModel,
    load: np.ndarray,
    tokens: Ints,
    held: Ints,
    planned: Ints,
    horizon: int,
) -> Ints:
    """Take the quickest of the slots as they are, those that are planned for the counts, and a search's.

    load: [steps, experts]. tokens: from `shuffled`. held: [ranks, width] with the slots last.
    planned: [ranks, B]. horizon: as `SlotPolicy.plan` takes it. Returns [ranks, B].
    """
    (ranks, width), placed = held.shape, held.shape[1] - planned.shape[1]
    evidence, experts = Evidence(model, load, tokens[:_MOST_TOKENS]), load.shape[1]
    top_k = evidence.judged.top_k
    near = policy.copy_cost / (1 if policy.shared else horizon) / (load.sum(axis=1).mean() / top_k / ranks)
    homes = np.ascontiguousarray(held[:, :placed])
    prices = move_prices(homes, ranks, policy.nodes, experts, near, np.inf if policy.within_node else near * policy.far)
    if not policy.shared:
        prices[holders(held, ranks, experts)] = 0

    def hurdle(option: Option) -> float:
        doubt = option.doubt + policy.tolerance * top_k if option.search else 0
        return float(prices[holders(option.placement, ranks, experts)].sum()) + doubt

    offered, movable = np.hstack((homes, planned)).ravel(), np.flatnonzero(np.arange(held.size) % width >= placed)
    search = Search(offered, prices, effort=_SLOTS_EFFORT, movable=movable)
    found = plan_layer(evidence, held.ravel(), [offered], [search], hurdle).placement[movable].reshape(planned.shape)
    # Only a shared slot is worth emptying.
    return found if policy.shared else keep_rows(held[:, placed:], found, ranks)
