"""`route_tokens`: where the balancer sends one rank's prefill batch."""

import numpy as np
from numpy.typing import ArrayLike

from sglang_ep.planning.checks import non_negative, require_resident, whole_matrix, whole_number
from sglang_ep.planning.cost.crossings import unit_of
from sglang_ep.planning.cost.measured import rank_shares
from sglang_ep.planning.cost.model import gpu_costs
from sglang_ep.planning.dispatch.joint_choice import ChoiceSetting, choose_rows, crossing_price, offer_rows, state_of
from sglang_ep.planning.dispatch.local_split import checked_resident, split_routes
from sglang_ep.planning.split import EMPTY, Ints

# The kernels keep a row in 16 bits.
MOST_ROWS = 2**15


def route_tokens(
    topk_ids: ArrayLike,
    resident: ArrayLike,
    *,
    rank: int,
    nodes: int = 1,
    shared: bool = False,
    crossing_cost: float | None = None,
) -> Ints:
    """Choose the rank that computes each route, so that the busiest rank and the busiest link have little to do.

    This is what `--ep-dispatch-algorithm balanced` does with a prefill batch, on the device, where all ranks have
    batches of one size. Deterministic.

    topk_ids: [tokens, top_k] one source rank's batch, -1 for no route.
    resident: [ranks, m] the logical experts on each rank, -1 for an empty slot.
    rank, nodes: the source, and the equal runs that the ranks form. A token crosses once to each other node that
    computes it, or with one node, to each other rank.
    shared: every rank has the shared expert, and any may compute a token's.
    crossing_cost: in routes; by default DeepSeek-V3's on that many nodes of H100s. With 0 and no shared expert, each
    rank gets the routes that `split_routes` gives it.

    Returns int [tokens, top_k] each route's rank, or -1. If `shared`, one more column has the shared expert's.
    Raises ValueError, naming the argument, for a bad shape or value.
    """
    ids = whole_matrix("topk_ids", topk_ids, "[tokens, top_k]", lowest=EMPTY, highest=MOST_ROWS - 1)
    held = checked_resident(resident, MOST_ROWS, nodes)
    if held.size > MOST_ROWS:
        raise ValueError(f"resident must not have more than {MOST_ROWS} slots, got {held.shape}")
    (ranks, width), experts = held.shape, max(int(held.max(initial=0)), int(ids.max(initial=0))) + 1
    source, node_size = whole_number("rank", rank, 0, ranks - 1), ranks // int(nodes)
    cost = checked_crossing_cost(crossing_cost, int(nodes))
    counts = np.bincount(ids[ids >= 0], minlength=experts)
    require_resident("topk_ids", counts[None], held)

    if not cost and not shared:
        # An expert's routes go to its replicas in token order, the lowest rank's first.
        quotas, to = split_routes(counts, held, rank=source, nodes=nodes), np.full(ids.size, EMPTY)
        routed = np.argsort(ids, axis=None, kind="stable")[ids.size - counts.sum() :]
        to[routed] = np.tile(np.arange(ranks), experts).repeat(quotas.ravel())
        return to.reshape(ids.shape)
    offers, width = offer_rows(held, experts, source, node_size), max(width, 1)
    unit, price = unit_of(ranks, int(nodes)), crossing_price(cost)
    setting = ChoiceSetting(source, ranks, width, unit, price, int(bool(shared)), state_of(offers))
    to = choose_rows(ids.astype(np.int32), offers, rank_shares(ranks), setting).astype(np.int64)
    to[:, :-1] //= width
    return to if shared else to[:, :-1].copy()


def checked_crossing_cost(cost: float | None, nodes: int) -> float:
    return gpu_costs(nodes).crossing if cost is None else non_negative("crossing_cost", cost, highest=2**20)


def warm_up_routing() -> None:
    route_tokens([[0]], [[0]], rank=0)
