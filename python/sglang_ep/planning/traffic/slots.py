"""Choose a layer's prefetch slots by its time."""

import numpy as np

from sglang_ep.planning.slots.policy import SlotPolicy
from sglang_ep.planning.split import Ints
from sglang_ep.planning.traffic.layer_plan import Evidence, Option, Search, plan_layer
from sglang_ep.planning.traffic.layer_traffic import TimeModel
from sglang_ep.planning.traffic.moves import holders, keep_rows, move_prices, price_of

# Slots are planned every few steps, so with few tokens and a short search.
LEAST_TOKENS, _MOST_TOKENS, _EFFORT = 512, 4096, 0.03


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
        return price_of(option.placement, prices) + doubt

    offered, movable = np.hstack((homes, planned)).ravel(), np.flatnonzero(np.arange(held.size) % width >= placed)
    search = Search(offered, prices, effort=_EFFORT, movable=movable)
    found = plan_layer(evidence, held.ravel(), [offered], [search], hurdle).placement[movable].reshape(planned.shape)
    # Only a shared slot is worth emptying.
    return found if policy.shared else keep_rows(held[:, placed:], found, ranks)
