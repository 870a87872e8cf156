"""Where the balancer's kernels would send a step's routes, given only their counts."""

import numpy as np

from sglang_ep.planning.compile_cache import cached
from sglang_ep.planning.compiled import entry, next_random
from sglang_ep.planning.local_split import first_rows, share_out
from sglang_ep.planning.plain_dispatch import static_targets
from sglang_ep.planning.split import Ints

# Of more routes than this, the rest are shared evenly, which saves time and hardly changes a rank's load.
_MOST_DRAWN = 1024


def by_turns(counts: Ints, table: np.ndarray, turns: Ints, rows: int, seed: int) -> Ints:
    """Counts do not say which tokens the routes were, so each takes one of its expert's turns at random.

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


def by_local_split(counts: Ints, held: Ints, node_size: int) -> Ints:
    """counts: [sources, experts] each rank's routes; or one row, if all ranks split the same. held: [ranks, width].

    Returns [ranks * width] the routes in each row.
    """
    rows, by_row = first_rows(held, counts.shape[1]), np.zeros(held.size, np.int64)
    holds = rows >= 0
    shared = holds.sum(axis=1) > 1
    homes = holds[~shared].argmax(axis=1)
    by_row[rows[~shared, homes]] = counts[:, ~shared].sum(axis=0)
    fixed = np.zeros((len(held), len(counts)), np.int64)
    np.add.at(fixed, homes, counts[:, ~shared].T)
    split = np.zeros((shared.sum(), len(held)), np.int64)
    _add_splits(np.array(counts[:, shared], np.int64, order="C"), fixed.T.copy(), holds[shared], node_size, split)
    by_row[rows[shared][holds[shared]]] = split[holds[shared]]
    return by_row


@cached(nogil=True)
def _add_splits(routes: Ints, fixed: Ints, holds: np.ndarray, node_size: int, split: Ints) -> None:
    for source in range(len(routes)):
        shares = share_out(routes[source], fixed[source], holds, source - (len(routes) == 1), node_size)
        for expert in range(len(split)):
            for rank in range(split.shape[1]):
                split[expert, rank] += shares[expert, rank]


def warm_up_expected_routes() -> None:
    one = np.zeros((1, 1), np.int64)
    by_turns(one, one[None], one + 1, 1, 0)
    by_local_split(one, one, 1)
    static_targets(one[0], 1, 1)
