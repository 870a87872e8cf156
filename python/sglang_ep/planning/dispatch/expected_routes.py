"""Where the balancer's kernels would send a step's routes, given only their counts."""

import numpy as np

from sglang_ep.jit import cached, entry, next_random
from sglang_ep.planning.cost.measured import rank_shares
from sglang_ep.planning.dispatch.local_split import first_rows, share_out
from sglang_ep.planning.dispatch.plain import static_targets
from sglang_ep.planning.split import Ints

# Of more routes than this, the rest are shared evenly, which saves time and hardly changes a rank's load.
_MOST_DRAWN = 1024


def by_turns(counts: Ints, table: np.ndarray, turns: Ints, rows: int, seed: int) -> Ints:
    """Estimate the routes that the look-up sends to each row.

    Counts do not say which tokens the routes were, so each takes one of its expert's turns at random.
    counts: [layers, experts]. table: [layers, experts, most turns] rows, of which the first `turns` are in use.
    Returns [layers, rows].
    """
    by_row = np.zeros((len(counts), rows), np.int64)
    arrays = (np.array(array, np.int64, order="C") for array in (counts, table, np.broadcast_to(turns, counts.shape)))
    _take_turns(*arrays, 1 + seed * 7919 % (2**31 - 2), by_row)
    return by_row


@entry
def _take_turns(counts: Ints, table: Ints, turns: Ints, state: int, by_row: Ints) -> None:
    for layer in range(len(counts)):
        for expert in range(counts.shape[1]):
            routes, choices, differ = counts[layer, expert], turns[layer, expert], False
            for turn in range(choices):
                differ |= table[layer, expert, turn] != table[layer, expert, 0]
            if not differ:
                by_row[layer, table[layer, expert, 0]] += routes
                continue
            each = max(routes - _MOST_DRAWN, 0) // choices
            for turn in range(choices):
                by_row[layer, table[layer, expert, turn]] += each
            for _ in range(routes - each * choices):
                state = next_random(state)
                by_row[layer, table[layer, expert, state * choices >> 31]] += 1


def by_local_split(counts: Ints, held: Ints, node_size: int, slowness: tuple[float, ...] = ()) -> Ints:
    """Split each source's routes as the kernel would, and add them up by row.

    counts: [sources, experts] each rank's routes; or one row, if all ranks split the same. held: [ranks, width].
    Returns [ranks * width].
    """
    counts, held = (np.array(array, np.int64, order="C") for array in (counts, held))
    return _add_splits(counts, held, rank_shares(len(held), slowness), node_size)


@cached(nogil=True)
def _add_splits(counts: Ints, held: Ints, by_rank: np.ndarray, node_size: int) -> Ints:
    (sources, experts), ranks = counts.shape, len(held)
    rows, by_row = first_rows(held, experts), np.zeros(held.size, np.int64)
    fixed, holds = np.zeros((sources, ranks), np.int64), np.zeros((experts, ranks), np.bool_)
    routes, shared, count = np.zeros((sources, experts), np.int64), np.zeros(experts, np.int64), 0
    for expert in range(experts):
        holders, home = 0, 0
        for rank in range(ranks):
            holds[count, rank] = rows[expert, rank] >= 0
            if holds[count, rank]:
                holders, home = holders + 1, rank
        for source in range(sources):
            if holders > 1:
                routes[source, count] = counts[source, expert]
            else:
                fixed[source, home] += counts[source, expert]
                by_row[rows[expert, home]] += counts[source, expert]
        if holders > 1:
            shared[count], count = expert, count + 1
    for source in range(sources):
        own = source - (sources == 1)
        shares = share_out(routes[source, :count], fixed[source], holds[:count], by_rank, own, node_size)
        for index in range(count):
            for rank in range(ranks):
                if holds[index, rank]:
                    by_row[rows[shared[index], rank]] += shares[index, rank]
    return by_row


def warm_up_expected_routes() -> None:
    one = np.zeros((1, 1), np.int64)
    by_turns(one, one[None], one + 1, 1, 0)
    by_local_split(one, one, 1)
    static_targets(one[0], 1, 1)
