"""Attention on the CPU, in decode and in prefill."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from numba import prange
from torch.nn.functional import scaled_dot_product_attention

from sglang_ep.jit import cached
from sglang_ep.kernels.cpu.storage import as_array, as_float32, prefetch, widen

# Attention for one new token a request, reading the KV cache in place: all requests in one call.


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


# Causal attention for runs of new tokens after a cached prefix, batched over requests of like size.


@dataclass(frozen=True)
class Bucket:
    """Requests padded to one shape. It depends on the batch alone, so all layers share it.

    queries: [requests, Q] rows of the batch; locations: [requests, L] rows of the cache; padding repeats the last.
    real: [requests, Q] which queries are not padding.
    mask: [requests, 1, Q, L], added to the scores; None where there is no prefix and plain causality will do.
    """

    queries: torch.Tensor
    locations: torch.Tensor
    real: torch.Tensor
    mask: torch.Tensor | None


def plan_buckets(
    req_to_token: torch.Tensor, requests: torch.Tensor, prefix_lens: list[int], extend_lens: list[int]
) -> list[Bucket]:
    """Group requests whose lengths are within a factor of two, so that one long prompt pads no short ones.

    req_to_token: [pool, context] cache rows; requests: [batch] rows of it.
    """
    alike = defaultdict(list)
    for index, (in_cache, new) in enumerate(zip(prefix_lens, extend_lens, strict=True)):
        if new > 0:
            alike[in_cache == 0, new.bit_length(), (in_cache + new).bit_length()].append(index)

    prefixes, extends = torch.tensor(prefix_lens), torch.tensor(extend_lens)
    starts = extends.cumsum(0) - extends
    buckets = []
    for (no_prefix, _, _), members in alike.items():
        prefix, extend = prefixes[members, None], extends[members, None]
        offsets = torch.arange(int(extend.max()))
        positions = torch.arange(int((prefix + extend).max()))
        clamped = offsets.minimum(extend - 1)
        mask = None
        if not no_prefix:
            unseen = positions > (prefix + clamped)[:, None, :, None]
            mask = torch.zeros(unseen.shape, dtype=torch.float32).masked_fill_(unseen, -torch.inf)
        locations = req_to_token[requests[members, None], positions.minimum(prefix + extend - 1)]
        buckets.append(Bucket(starts[members, None] + clamped, locations.long(), offsets < extend, mask))
    return buckets


def extend_attention(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    buckets: list[Bucket],
    scale: float,
    value_dim: int,
) -> torch.Tensor:
    """query: [tokens, heads, D]; keys, values: [cache, kv_heads, D or more], the new tokens included.

    Returns float32 [tokens, heads, value_dim], from the first `value_dim` columns of `values`.
    """
    out = torch.zeros((*query.shape[:2], value_dim), dtype=torch.float32)
    for bucket in buckets:
        key = _heads_first(keys, bucket.locations)
        mixed = scaled_dot_product_attention(
            _heads_first(query, bucket.queries),
            key,
            key if values is keys else _heads_first(values, bucket.locations),
            attn_mask=bucket.mask,
            is_causal=bucket.mask is None,
            scale=scale,
            enable_gqa=True,
        )
        out[bucket.queries[bucket.real]] = mixed.transpose(1, 2)[bucket.real][..., :value_dim]
    return out


def _heads_first(source: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """source: [*, heads, D]; rows: [requests, L]. Returns float32 [requests, heads, L, D]."""
    return source.index_select(0, rows.flatten()).unflatten(0, rows.shape).transpose(1, 2).float()
