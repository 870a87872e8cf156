"""Per-route bookkeeping for the CPU runner. An id of -1 is a dead route, and is skipped everywhere."""

import numpy as np

from sglang_ep.jit.cache import cached


@cached()
def group_by_row(row_ids: np.ndarray, weights: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sort the live routes by physical row, keeping token order within a row.

    row_ids, weights: [tokens, top_k]. Returns each route's token and weight, [routes], and cu_seqlens, [rows].
    """
    counts = np.zeros(rows, np.int64)
    for row in row_ids.ravel():
        if not -1 <= row < rows:
            raise ValueError("A route names an expert slot that the layer does not have")
        if row >= 0:
            counts[row] += 1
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


@cached(fastmath={"contract"})
def weighted_sum(values: np.ndarray, token_of: np.ndarray, weight_of: np.ndarray, tokens: int) -> np.ndarray:
    """values: [routes, hidden]; token_of, weight_of: [routes]. Returns each token's sum, float32 [tokens, hidden]."""
    out = np.zeros((tokens, values.shape[1]), np.float32)
    for route in range(len(token_of)):
        total, value, weight = out[token_of[route]], values[route], weight_of[route]
        for column in range(len(value)):
            total[column] += weight * value[column]
    return out
