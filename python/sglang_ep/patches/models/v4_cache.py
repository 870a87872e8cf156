"""Gives DeepSeek-V4 our KV pool and its sizing, and registers the `compressed` attention backend.

Why: SGLang's pool holds packed FP8 rows that only its CUDA kernels read, and is refused on any other platform.

Drop when: SGLang has a V4 attention backend in plain torch.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.layers.attention.attention_registry import register_attention_backend

from sglang_ep.layers.compressed import ATTENTION_BACKEND
from sglang_ep.layers.compressed.backend import CompressedAttention
from sglang_ep.layers.compressed.pool import CompressedPool, CompressedPoolSizing
from sglang_ep.patches import hooks

_CONFIGURATOR = "sglang.srt.mem_cache.kv_cache_configurator"


def apply() -> None:
    register_attention_backend(ATTENTION_BACKEND)(CompressedAttention)
    hooks.assign("sglang.srt.model_executor.pool_configurator.DSV4PoolConfigurator", CompressedPoolSizing)
    hooks.assign(f"{_CONFIGURATOR}.DeepSeekV4TokenToKVPool", CompressedPool)
    hooks.around(f"{_CONFIGURATOR}.reject_out_of_tree_path", _allow_our_pool)


def _allow_our_pool(reject: Callable[..., None], platform: Any, *, subsystem: str) -> None:
    if subsystem != "the DeepSeek-V4 KV pool":
        reject(platform, subsystem=subsystem)
