"""Causal attention for runs of new tokens after a cached prefix, batched over requests of like size."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch.nn.functional import scaled_dot_product_attention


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
    for index, (cached, new) in enumerate(zip(prefix_lens, extend_lens, strict=True)):
        if new > 0:
            alike[cached == 0, new.bit_length(), (cached + new).bit_length()].append(index)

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
