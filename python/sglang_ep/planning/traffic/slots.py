"""Choose a layer's prefetch slots by its time."""

import numpy as np

from sglang_ep.planning.slots.policy import SlotPolicy
from sglang_ep.planning.split import Ints
from sglang_ep.planning.traffic.layer_traffic import TimeModel
from sglang_ep.planning.traffic.moves import SURE, Halves, holders, keep_rows, move_prices, price_of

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

    load: [experts] the routes a step. tokens: from `shuffled`. held: [ranks, width] with the slots last.
    planned: [ranks, B]. horizon: as `SlotPolicy.plan` takes it. Returns [ranks, B].
    """
    (ranks, width), placed = held.shape, held.shape[1] - planned.shape[1]
    fitted, judged, _ = Halves.of(model, tokens[:_MOST_TOKENS], load, load)
    near = policy.copy_cost / (1 if policy.shared else horizon) / (load.sum() / judged.top_k / ranks)
    homes = np.ascontiguousarray(held[:, :placed])
    prices = move_prices(
        homes, ranks, policy.nodes, len(load), near, np.inf if policy.within_node else near * policy.far
    )
    if not policy.shared:
        prices[holders(held, ranks, len(load))] = 0

    def cost(slots: Ints) -> float:
        rows = np.hstack((homes, slots)).ravel()
        return judged.time(rows) + price_of(rows, prices)

    old = held[:, placed:]
    best = min(planned, old, key=cost)
    movable = np.flatnonzero(np.arange(held.size) % width >= placed)
    found = fitted.improve(np.hstack((homes, best)).ravel(), prices, hot=False, effort=_EFFORT, movable=movable)
    found = found[movable].reshape(old.shape)
    # Only a shared slot is worth emptying.
    found = found if policy.shared else keep_rows(old, found, ranks)
    doubt = SURE * judged.noise((found != best).sum() / held.size) + policy.tolerance * judged.top_k
    return found if cost(found) + doubt < cost(best) else best
