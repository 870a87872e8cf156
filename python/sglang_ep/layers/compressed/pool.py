"""SGLang's V4 pool with plain float rows in place of its packed FP8 ones, and the sizing to match.

A token's window row also holds its raw compressor inputs. All state is then in pages, so prefix hits, chunked
prefill and retraction need nothing further.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.model_executor.pool_configurator import DSV4PoolConfigurator

from sglang_ep.layers.compressed import SPARSE_RATIO
from sglang_ep.layers.compressed.inputs import raw_width

if TYPE_CHECKING:
    from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator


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


class CompressedPool(DeepSeekV4TokenToKVPool):
    def __init__(self, **options: object) -> None:
        super().__init__(**options)
        pools = [self.swa_kv_pool, *self.kv_pools.values(), *self.index_pools.values()]
        self.mem_usage = sum(buffer.nbytes for pool in pools for buffer in pool.kv_buffer) / 2**30

    def window(self, layer: int) -> list[torch.Tensor]:
        """The three parts of `window_widths`, each [rows, width]."""
        rows = self.swa_kv_pool.rows(layer - self._stage_start)
        return list(rows.split_with_sizes(self._window_widths(self.compression_ratios[layer]), dim=1))

    def entries(self, layer: int) -> torch.Tensor:
        item = self.layer_mapping[layer]
        return item.compress_kv_pool.rows(item.compress_layer_id)

    def index_keys(self, layer: int) -> torch.Tensor:
        return self.index_pools[SPARSE_RATIO].rows(self.layer_mapping[layer].compress_layer_id)

    def pd_kv_layout(self) -> str:
        """Pages are copied as bytes, so a decode server refuses a prefill server whose layout string differs."""
        return f"sglang-ep rows of {self._window_widths(SPARSE_RATIO)} in {self.dtype}"

    def _window_widths(self, ratio: int) -> list[int]:
        return window_widths(ratio, self.qk_nope_head_dim + self.qk_rope_head_dim, self.indexer_head_dim)

    def _make_kv_pool(self, *, size: int, page_size: int, layer_num: int, **_: object) -> PagedRows:
        widths = [self.qk_nope_head_dim + self.qk_rope_head_dim] * layer_num
        if page_size == self.swa_page_size:
            ratios = self.compression_ratios[self._stage_start : self._stage_end]
            widths = [sum(self._window_widths(ratio)) for ratio in ratios]
        return PagedRows(size, page_size, widths, self.dtype, self.device)

    def _make_indexer_pool(
        self, size: int, page_size: int, dtype: torch.dtype, width: int, layers: int, device: str, *_: Any, **__: Any
    ) -> PagedRows:
        return PagedRows(size, page_size, [width] * layers, dtype, device)

    def _init_paged_compress_states(self, enable_memory_saver: bool) -> None:
        self.compress_state_pools = self.indexer_compress_state_pools = [None] * len(self.compression_ratios)


class CompressedPoolSizing(DSV4PoolConfigurator):
    def __init__(self, configurator: "KVCacheConfigurator") -> None:
        self._itemsize = configurator.kv_cache_dtype.itemsize
        super().__init__(configurator)

    def _get_bytes_per_swa_token(self) -> float:
        rows = (window_widths(ratio, self.attn_head_dim, self.indexer_head_dim) for ratio in self.stage_compress_ratios)
        return sum(map(sum, rows)) * self._itemsize

    def _compressed_bytes_per_full_token(self, ratio: int) -> float:
        return (self.attn_head_dim + self.indexer_head_dim * (ratio == SPARSE_RATIO)) * self._itemsize / ratio

    def _get_c128_state_fixed_bytes(self, max_running_requests: int) -> int:
        return 0
