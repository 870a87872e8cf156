"""Attention in which each token has its own list of cache rows. Plain torch, so it runs on any device.

A row is gathered once for all of a token's heads, and tokens go in tiles, which bounds the memory.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

_TILE_ELEMENTS = 2**22


class Keys(NamedTuple):
    """cache: [rows, D]. rows: [tokens, N], all valid. seen: [tokens] how many of each token's rows count."""

    cache: torch.Tensor
    rows: torch.Tensor
    seen: torch.Tensor


def attend(query: torch.Tensor, key_sets: Sequence[Keys], sinks: torch.Tensor, scale: float) -> torch.Tensor:
    """One softmax over all the sets and a sink, which has no value. A key is its own value.

    query: [tokens, heads, D]; sinks: [heads]. Returns [tokens, heads, D].
    """
    out = torch.empty_like(query)
    heads, depth = query.shape[1:]
    widths = [keys.rows.shape[1] for keys in key_sets]
    for tile in _tiles(len(query), sum(widths) * (depth + heads)):
        scaled = query[tile].float() * scale
        gathered = [_gather(keys.cache, keys.rows[tile]) for keys in key_sets]
        scores = [
            _hide_unseen(scaled @ values.mT, keys.seen[tile, None])
            for values, keys in zip(gathered, key_sets, strict=True)
        ]
        sink = sinks.float().view(1, heads, 1).expand(len(scaled), -1, -1)
        *shares, _ = torch.cat([*scores, sink], dim=-1).softmax(dim=-1).split_with_sizes([*widths, 1], dim=-1)
        out[tile] = sum(share @ values for share, values in zip(shares, gathered, strict=True))
    return out


def best_entries(
    query: torch.Tensor,
    head_weights: torch.Tensor,
    cache: torch.Tensor,
    rows: torch.Tensor,
    request_of: torch.Tensor,
    seen: torch.Tensor,
    count: int,
) -> torch.Tensor:
    """The rows whose keys score highest, best first, where a score is the sum of head_weight * relu(query . key).

    query: [tokens, heads, D]; head_weights: [tokens, heads]; cache: [rows, D]; rows: [requests, N], N >= count.
    request_of, seen: [tokens] each one's request, and how many of that one's rows it may see.
    Returns [tokens, count]. Rows that the token may not see come last.
    """
    best = rows.new_empty((len(query), count))
    heads, depth = query.shape[1:]
    for tile in _tiles(len(query), rows.shape[1] * (depth + heads)):
        first, last = request_of[tile][[0, -1]].tolist()
        # A prefill's tile is mostly of one request, whose keys are then gathered only once.
        candidates = rows[first, None] if first == last else rows[request_of[tile]]
        candidates = candidates[:, : max(int(seen[tile].max()), count)]
        affinity = (query[tile].float() @ _gather(cache, candidates).squeeze(0).mT).relu_()
        scores = _hide_unseen((head_weights[tile, None].float() @ affinity).squeeze(1), seen[tile])
        best[tile] = candidates.expand_as(scores).gather(1, scores.topk(count).indices)
    return best


def _tiles(tokens: int, elements_each: int) -> Iterator[slice]:
    step = max(_TILE_ELEMENTS // elements_each, 1)
    return (slice(start, start + step) for start in range(0, tokens, step))


def _gather(cache: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return cache.index_select(0, rows.flatten()).view(*rows.shape, cache.shape[1]).float()


def _hide_unseen(scores: torch.Tensor, seen: torch.Tensor) -> torch.Tensor:
    return scores.masked_fill_(torch.arange(scores.shape[-1], device=scores.device) >= seen[..., None], -torch.inf)
