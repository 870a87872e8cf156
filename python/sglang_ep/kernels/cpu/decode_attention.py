"""Attention for one new token a request, reading the KV cache in place: all requests in one call."""

import numpy as np
import torch
from numba import prange

from sglang_ep.jit.cache import cached
from sglang_ep.kernels.cpu.prefetch import prefetch
from sglang_ep.kernels.cpu.storage import as_array, as_float32, widen

_REORDER = {"reassoc", "contract"}
_TOKENS_AHEAD = 2


def decode_attention(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    locations: np.ndarray,
    ends: np.ndarray,
    scale: float,
    value_dim: int,
) -> torch.Tensor:
    """query: [requests, heads, D]; keys, values: contiguous [cache, kv_heads, D or more].

    locations: the cache rows of all requests, end to end; ends: [requests] where each request's rows end.
    Only the first `value_dim` columns of `values` are read. Returns float32 [requests, heads, value_dim].
    """
    out = torch.zeros((*query.shape[:2], value_dim), dtype=torch.float32)
    threads = torch.get_num_threads()
    arrays = as_float32(query), as_array(keys), as_array(values)
    _decode_attention(*arrays, locations, ends, np.float32(scale), out.numpy(), threads)
    return out


@cached(fastmath=_REORDER)
def _attend(
    query: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    rows: np.ndarray,
    scale: float,
    out: np.ndarray,
    first: int,
    last: int,
) -> None:
    """Heads `first` to `last` of one request. query: [heads, D]; rows: [length]; out: [heads, value_dim].

    Tokens are the outer loop, since a token's heads are contiguous in the cache and consecutive tokens may not be.
    """
    kv_heads = np.arange(first, last) // (len(query) // keys.shape[1])
    scores = np.empty((last - first, len(rows)), np.float32)
    for position, row in enumerate(rows):
        upcoming = rows[min(position + _TOKENS_AHEAD, len(rows) - 1)]
        for head in range(first, last):
            prefetch(keys[upcoming, kv_heads[head - first]])
            q, key = query[head], keys[row, kv_heads[head - first]]
            score = np.float32(0)
            for column in range(len(q)):
                score += q[column] * widen(key[column])
            scores[head - first, position] = score * scale
    for of_head in scores:
        top, total = of_head.max(), np.float32(0)
        for position in range(len(rows)):
            of_head[position] = np.exp(of_head[position] - top)
            total += of_head[position]
        of_head /= total
    for position, row in enumerate(rows):
        upcoming = rows[min(position + _TOKENS_AHEAD, len(rows) - 1)]
        for head in range(first, last):
            prefetch(values[upcoming, kv_heads[head - first]])
            mixed, value, weight = out[head], values[row, kv_heads[head - first]], scores[head - first, position]
            for column in range(len(mixed)):
                mixed[column] += weight * widen(value[column])


@cached(parallel=True)
def _decode_attention(
    query: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    locations: np.ndarray,
    ends: np.ndarray,
    scale: float,
    out: np.ndarray,
    threads: int,
) -> None:
    requests, heads = query.shape[:2]
    parts = min(threads, heads)
    for task in prange(parts * requests):
        part, request = divmod(np.int64(task), requests)
        rows = locations[ends[request - 1] if request else 0 : ends[request]]
        if len(rows):
            first, last = heads * part // parts, heads * (part + 1) // parts
            _attend(query[request], keys, values, rows, scale, out[request], first, last)
