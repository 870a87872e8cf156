"""Per-route bookkeeping for dispatch and combine. An id of -1 is a dead route, and is skipped everywhere."""

import numpy as np
from numba import njit


@njit(cache=True)
def count_routes(ids: np.ndarray, size: int) -> np.ndarray:
    """ids: [tokens, top_k] in [-1, size). Returns [size] how many live routes each id has."""
    counts = np.zeros(size, np.int64)
    for route in ids.ravel():
        if not -1 <= route < size:
            raise ValueError("A route names an expert slot that the layer does not have")
        if route >= 0:
            counts[route] += 1
    return counts


@njit(cache=True)
def assign_routes(slots: np.ndarray, placement: np.ndarray, share: np.ndarray, held: np.ndarray) -> np.ndarray:
    """Give each route the rank and physical row that the plan has for it, as `rank * rows + row`.

    slots: [tokens, top_k] placed slots; placement: [P] their logical experts.
    share: [experts, ranks] this rank's part of the plan, which is used up; held: [ranks, rows] logical experts.
    """
    ranks, rows = held.shape
    address = np.full(share.shape, -1)
    for rank in range(ranks):
        for row in range(rows - 1, -1, -1):
            if held[rank, row] >= 0:
                address[held[rank, row], rank] = rank * rows + row
    next_rank = np.zeros(len(share), np.int64)
    addresses = np.full(slots.shape, -1, np.int32)
    for token in range(slots.shape[0]):
        for choice in range(slots.shape[1]):
            if slots[token, choice] < 0:
                continue
            expert = placement[slots[token, choice]]
            while next_rank[expert] < ranks and share[expert, next_rank[expert]] == 0:
                next_rank[expert] += 1
            if next_rank[expert] == ranks or address[expert, next_rank[expert]] < 0:
                raise ValueError("The plan gives a route to no rank that holds its expert")
            share[expert, next_rank[expert]] -= 1
            addresses[token, choice] = address[expert, next_rank[expert]]
    return addresses


@njit(cache=True)
def split_by_rank(
    addresses: np.ndarray, weights: np.ndarray, ranks: int, rows: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """List each token once for every rank that has any of its routes.

    addresses, weights: [tokens, top_k]. Returns, in rank order: the tokens [sent]; their tickets
    [sent, 2, top_k], which are the rows on that rank and then the weights' bits; and [ranks] how many each gets.
    """
    tokens, top_k = addresses.shape
    wanted = np.zeros((ranks, tokens), np.bool_)
    for token in range(tokens):
        for address in addresses[token]:
            if not -1 <= address < ranks * rows:
                raise ValueError("A route names an expert slot that the layer does not have")
            if address >= 0:
                wanted[address // rows, token] = True
    rank_of, token_of = np.nonzero(wanted)
    tickets = np.empty((len(token_of), 2, top_k), np.int32)
    bits = weights.view(np.int32)
    for sent in range(len(token_of)):
        for choice in range(top_k):
            row = addresses[token_of[sent], choice] - rank_of[sent] * rows
            tickets[sent, 0, choice] = row if 0 <= row < rows else -1
            tickets[sent, 1, choice] = bits[token_of[sent], choice]
    return token_of.copy(), tickets, wanted.sum(axis=1)


@njit(cache=True)
def group_by_row(row_ids: np.ndarray, weights: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sort the live routes by physical row, keeping token order within a row.

    row_ids, weights: [tokens, top_k]. Returns each route's token and weight, [routes], and cu_seqlens, [rows].
    """
    counts = count_routes(row_ids, rows)
    ends = np.cumsum(counts)
    cursor = ends - counts
    token_of = np.empty(counts.sum(), np.int64)
    weight_of = np.empty(len(token_of), np.float32)
    for token in range(row_ids.shape[0]):
        for choice in range(row_ids.shape[1]):
            row = row_ids[token, choice]
            if row >= 0:
                token_of[cursor[row]], weight_of[cursor[row]] = token, weights[token, choice]
                cursor[row] += 1
    return token_of, weight_of, ends


@njit(cache=True, fastmath={"contract"})
def weighted_sum(values: np.ndarray, token_of: np.ndarray, weight_of: np.ndarray, tokens: int) -> np.ndarray:
    """values: [routes, hidden]; token_of, weight_of: [routes]. Returns each token's sum, float32 [tokens, hidden]."""
    out = np.zeros((tokens, values.shape[1]), np.float32)
    for route in range(len(token_of)):
        total, value, weight = out[token_of[route]], values[route], weight_of[route]
        for column in range(len(value)):
            total[column] += weight * value[column]
    return out
