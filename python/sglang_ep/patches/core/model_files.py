"""What our model files need of SGLang.

Gives our models the location of each tensor in a safetensors checkpoint, in place of its values.

Why: SGLang's readers map whole shards and keep every page that was touched, do not say which file a tensor came from,
and show the names only one at a time, so that a bad checkpoint is found when half of it has been written.

Drop when: SGLang lets a model read a checkpoint for itself.

Reads a DeepSeek-V4 config with transformers' own class, extended by what SGLang asks of it.

Why: SGLang's class is V3's under another name. It takes the keys of DeepSeek's releases, but not those that
transformers writes.

Drop when: SGLang uses transformers' class.

Gives DeepSeek-V4 our KV pool and its sizing, and registers the `compressed` attention backend.

Why: SGLang's pool holds packed FP8 rows that only its CUDA kernels read, and is refused on any other platform.

Drop when: SGLang has a V4 attention backend in plain torch.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from sglang.srt.configs.load_config import LoadFormat
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.model_executor.pool_configurator import DSV4PoolConfigurator
from sglang.srt.runtime_context import get_model

from sglang_ep import compat
from sglang_ep.launch.model_files import runs_our_file
from sglang_ep.layers.compressed import ATTENTION_BACKEND, SPARSE_RATIO, CompressedAttention, PagedRows, window_widths
from sglang_ep.models.deepseek_config import V4Config
from sglang_ep.models.loading.stored import list_tensors
from sglang_ep.patches import hooks

# A user who tunes SGLang's own reader gets that reader.
_READER_FLAGS = (
    "weight_loader_disable_mmap",
    "weight_loader_prefetch_checkpoints",
    "weight_loader_drop_cache_after_load",
)
_CONFIGURATOR = "sglang.srt.mem_cache.kv_cache_configurator"


def apply() -> None:
    hooks.around("sglang.srt.model_loader.loader.DefaultModelLoader._get_weights_iterator", _locate)

    registry = compat.find("_CONFIG_REGISTRY")
    if V4Config.model_type not in registry:
        raise KeyError(f"SGLang has no config class of its own for {V4Config.model_type}")
    registry[V4Config.model_type] = V4Config

    register_attention_backend(ATTENTION_BACKEND)(CompressedAttention)
    hooks.assign("sglang.srt.model_executor.pool_configurator.DSV4PoolConfigurator", PlainRowsPoolSizing)
    hooks.assign(f"{_CONFIGURATOR}.DeepSeekV4TokenToKVPool", PlainRowsPool)
    hooks.around(f"{_CONFIGURATOR}.reject_out_of_tree_path", _allow_our_pool)


def _locate(read: Callable[..., Any], loader: Any, source: Any, **options: Any) -> Any:
    if (
        source.model_config is None
        or not runs_our_file(source.model_config)
        or loader.load_config.load_format not in (LoadFormat.AUTO, LoadFormat.SAFETENSORS)
        or any(getattr(get_model(), name) for name in _READER_FLAGS)
    ):
        return read(loader, source, **options)
    folder, files, is_safetensors = loader._prepare_weights(
        source.model_or_path, source.revision, source.fall_back_to_pt, source.allow_patterns_overrides
    )
    if not is_safetensors:
        return read(loader, source, **options)
    return [(tensor.name, tensor) for tensor in list_tensors(Path(folder), map(Path, files))]


def _allow_our_pool(reject: Callable[..., None], platform: Any, *, subsystem: str) -> None:
    if subsystem != "the DeepSeek-V4 KV pool":
        reject(platform, subsystem=subsystem)


class PlainRowsPool(DeepSeekV4TokenToKVPool):
    def __init__(self, **options: object) -> None:
        super().__init__(**options)
        pools = [self.swa_kv_pool, *self.kv_pools.values(), *self.index_pools.values()]
        self.mem_usage = sum(buffer.nbytes for pool in pools for buffer in pool.kv_buffer) / 2**30

    def window(self, layer: int) -> list[torch.Tensor]:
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


class PlainRowsPoolSizing(DSV4PoolConfigurator):
    def __init__(self, configurator: KVCacheConfigurator) -> None:
        self._itemsize = configurator.kv_cache_dtype.itemsize
        super().__init__(configurator)

    def _get_bytes_per_swa_token(self) -> float:
        rows = (window_widths(ratio, self.attn_head_dim, self.indexer_head_dim) for ratio in self.stage_compress_ratios)
        return sum(map(sum, rows)) * self._itemsize

    def _compressed_bytes_per_full_token(self, ratio: int) -> float:
        return (self.attn_head_dim + self.indexer_head_dim * (ratio == SPARSE_RATIO)) * self._itemsize / ratio

    def _get_c128_state_fixed_bytes(self, max_running_requests: int) -> int:
        return 0
