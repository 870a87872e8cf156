"""V4's cache as plain float rows, where SGLang packs FP8 ones. `patches/core/model_files.py` builds a pool of them.

A token's window row also holds its raw compressor inputs. All state is then in pages, so prefix hits, chunked
prefill and retraction need nothing further.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch

from sglang_ep.layers.compressed import SPARSE_RATIO

# What a model's layer passes to the backend, beside its queries and keys.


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


# V4's cache as plain float rows, where SGLang packs FP8 ones.


def window_widths(ratio: int, head_dim: int, index_dim: int) -> list[int]:
    """The parts of a window row: the key, the compressor's inputs, and the indexer's."""
    return [head_dim, raw_width(ratio, head_dim), raw_width(ratio, index_dim) if ratio == SPARSE_RATIO else 0]


class PagedRows:
    """A buffer for each layer, [pages, page_size * width], which is the shape that SGLang transfers."""

    def __init__(self, size: int, page_size: int, widths: Sequence[int], dtype: torch.dtype, device: str) -> None:
        self.size, self.page_size = size, page_size
        # One extra page, since padding tokens write to page 0.
        pages = -(-size // page_size) + 1
        self.kv_buffer = [torch.zeros(pages, page_size * width, dtype=dtype, device=device) for width in widths]

    def rows(self, layer: int) -> torch.Tensor:
        return self.kv_buffer[layer].view(-1, self.kv_buffer[layer].shape[1] // self.page_size)

    def contiguous_page_row_buffers(self) -> list[torch.Tensor]:
        return self.kv_buffer


class CompressedPool(Protocol):
    """What attention reads of the pool. `window` gives the three parts of `window_widths`, each [rows, width]."""

    compression_ratios: Sequence[int]
    present_ratios: Sequence[int]
    sliding_window: int

    def window(self, layer: int) -> list[torch.Tensor]: ...
    def entries(self, layer: int) -> torch.Tensor: ...
    def index_keys(self, layer: int) -> torch.Tensor: ...
    def translate_loc_from_full_to_swa(self, locations: torch.Tensor, /) -> torch.Tensor: ...
