"""What a model's layer passes to the backend, beside its queries and keys."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from sglang_ep.layers.compressed import SPARSE_RATIO


class Compression(NamedTuple):
    """raw: [tokens, raw_width] each token's values and gates for the entries that it is part of.

    pool: from raw [entries, pooled_tokens, raw_width] and each entry's first position [entries], to [entries, D].
    """

    raw: torch.Tensor
    pool: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class Selection(NamedTuple):
    """The indexer, which picks `kept` entries for each token.

    query: [tokens, heads, D]; head_weights: [tokens, heads].
    """

    keys: Compression
    query: torch.Tensor
    head_weights: torch.Tensor
    kept: int


def blocks_pooled(ratio: int) -> int:
    """How many blocks of `ratio` tokens go into one entry."""
    return 2 if ratio == SPARSE_RATIO else 1


def raw_width(ratio: int, head_dim: int) -> int:
    """A value and a gate for each entry that a token is part of."""
    return 2 * blocks_pooled(ratio) * head_dim if ratio else 0
