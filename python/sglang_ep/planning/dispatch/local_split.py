"""The local split: one rank evens out its own routes over the ranks, by choosing among each expert's replicas.

If every rank's part is even then so is their sum, and so the ranks need exchange no counts.

`kernels/triton/local_split.py` gives the same answers on a GPU. For that, every sum here is of integers, whose order
does not matter, and every float32 operation is a single one that IEEE 754 defines exactly.
"""

import numpy as np
from numpy.typing import ArrayLike

from sglang_ep.jit import cached
from sglang_ep.planning.checks import checked_nodes, require_resident, whole_matrix, whole_number
from sglang_ep.planning.cost.measured import rank_shares
from sglang_ep.planning.split import EMPTY, Ints

ROUNDS = 20
# While the rounds run, all of the rank's routes together are this many units.
UNITS = 2**24
# The resolution of one expert's shares within a round.
SHARE_UNITS = 2**20
# In rounding, the parts of a route that are told apart, and those added for the rank's own node and again for itself.
PARTS, NEARER = 64, 4
# So that units x routes x PARTS fits in int64.
_MOST_ROUTES = 2**32


def split_routes(counts: ArrayLike, resident: ArrayLike, *, rank: int | None = None, nodes: int = 1) -> Ints:
    """Share each expert's routes among the ranks that hold it, so that the ranks' loads are nearly as even as can be.

    This is what `--ep-dispatch-algorithm balanced` does with a prefill batch where crossings have no price.
    Deterministic.

    counts: [experts] one source rank's routes.
    resident: [ranks, m] the logical experts on each rank, -1 for an empty slot.
    rank, nodes: the source, and the equal runs that the ranks form. Ties go to the source, and then to its node.

    Returns [experts, ranks] how many routes each rank computes.
    Raises ValueError, naming the argument, for a bad shape or value.
    """
    if np.ndim(counts) != 1 or not np.size(counts):
        raise ValueError(f"counts must have shape [experts], with at least one, got {np.shape(counts)}")
    (routes,) = whole_matrix("counts", np.asarray(counts)[None], "[experts]", lowest=0, highest=_MOST_ROUTES)
    held = checked_resident(resident, len(routes), nodes)
    ranks = len(held)
    source = EMPTY if rank is None else whole_number("rank", rank, 0, ranks - 1)
    require_resident("counts", routes[None], held)

    holds = first_rows(held, len(routes)) >= 0
    shared = holds.sum(axis=1) > 1
    split = routes[:, None] * (holds & ~shared[:, None])
    fixed, node_size = split.sum(axis=0), ranks // int(nodes)
    split[shared] = share_out(routes[shared], fixed, holds[shared], rank_shares(ranks), source, node_size)
    return split


def checked_resident(resident: ArrayLike, experts: int, nodes: int) -> Ints:
    held = whole_matrix("resident", resident, "[ranks, m]", lowest=EMPTY, highest=experts - 1)
    if not (ranks := len(held)):
        raise ValueError("resident needs at least one rank")
    checked_nodes(nodes, ranks)
    return held


@cached(nogil=True)
def first_rows(held: Ints, experts: int) -> Ints:
    """Find where each rank holds each expert.

    held: [ranks, width] logical experts, -1 for none.
    Returns [experts, ranks] the first row, as `rank * width + row`, in which each rank has each expert, or -1.
    """
    ranks, width = held.shape
    rows = np.full((experts, ranks), EMPTY)
    for rank in range(ranks):
        for row in range(width - 1, -1, -1):
            if held[rank, row] != EMPTY:
                rows[held[rank, row], rank] = rank * width + row
    return rows


@cached(nogil=True, error_model="numpy")
def share_out(
    routes: Ints, fixed: Ints, holds: np.ndarray, rank_shares: np.ndarray, source: int, node_size: int
) -> Ints:
    """Divide one source's routes to the replicated experts among their holders.

    routes: [n] those of the experts that several ranks hold. holds: bool [n, ranks].
    fixed: [ranks] the routes to all other experts. rank_shares: from the function of that name.
    source: a rank, or -1 for none. Returns [n, ranks].
    """
    experts, ranks = holds.shape
    one, two = np.float32(1), np.float32(2)
    unit = np.float32(UNITS) / np.float32(max(routes.sum() + fixed.sum(), 1))
    mean = np.float32(UNITS // ranks)
    shares, loads = np.zeros((experts, ranks), np.int64), np.zeros(ranks, np.int64)
    weights = np.ones(ranks, np.float32)
    # The first pass only shares each expert evenly.
    for done in range(ROUNDS + 1):
        for rank in range(ranks):
            if done:
                ratio = min(mean * rank_shares[rank] / np.float32(loads[rank] + 1), two)
                # Part of the last round's weight is kept, which speeds up the ranks that few replicas link.
                weights[rank] = ratio * ratio * np.sqrt(ratio * weights[rank])
            loads[rank] = int(np.float32(fixed[rank]) * unit)
        for expert in range(experts):
            highest, total = np.float32(2**-100), 0
            for rank in range(ranks):
                if holds[expert, rank]:
                    highest = max(highest, np.float32(shares[expert, rank] + 1) * weights[rank])
            scale = np.float32(SHARE_UNITS) / highest
            for rank in range(ranks):
                if holds[expert, rank]:
                    shares[expert, rank] = int(np.float32(shares[expert, rank] + 1) * weights[rank] * scale)
                    total += shares[expert, rank]
            scale = np.float32(routes[expert]) * unit / max(np.float32(total), one)
            for rank in range(ranks):
                shares[expert, rank] = int(np.float32(shares[expert, rank]) * scale)
                loads[rank] += shares[expert, rank]
    for expert in range(experts):
        _round(routes[expert], shares[expert], holds[expert], expert, source, node_size)
    return shares


@cached(error_model="numpy")
def _round(routes: int, shares: Ints, holds: np.ndarray, expert: int, source: int, node_size: int) -> None:
    """Turn one expert's shares into whole routes, in place. Those left over go to the largest remainders."""
    ranks, total, left = len(shares), 0, routes
    for rank in range(ranks):
        total += shares[rank] + holds[rank]
    claims = np.full(ranks, -1)
    for rank in range(ranks):
        if holds[rank]:
            parts = (shares[rank] + 1) * routes * PARTS // total
            nearness = int(rank == source) + int(source >= 0 and rank // node_size == source // node_size)
            # The last term differs for every rank, and passes exact ties round from expert to expert.
            claims[rank] = (parts % PARTS + NEARER * nearness) * ranks + (rank + expert + source + 1) % ranks
            shares[rank] = parts // PARTS
            left -= shares[rank]
    for _ in range(left):
        rank = int(claims.argmax())
        shares[rank] += 1
        claims[rank] = -1
