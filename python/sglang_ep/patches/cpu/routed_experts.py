"""Keeps the routes for `--enable-return-routed-experts` in ordinary memory, and in 32 bits.

Why: SGLang registers that buffer with CUDA on any device that it does not know. Its gather of the routes takes
32 bits, where some routers in plain torch give 64.

Drop when: SGLang asks the platform how to allocate on the host, and casts the routes.
"""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.mem_cache.pool_host.common import ALLOC_MEMORY_FUNCS

from sglang_ep.patches import hooks


def apply() -> None:
    ALLOC_MEMORY_FUNCS["cpu"] = _allocate
    hooks.around("sglang.srt.state_capturer.routed_experts.RoutedExpertsCapturer.capture", _in_32_bits)


def _in_32_bits(capture: Callable[..., None], capturer: object, layer_id: int, topk_indices: torch.Tensor) -> None:
    capture(capturer, layer_id, topk_indices.to(torch.int32).contiguous())


def _allocate(shape: tuple[int, ...], dtype: torch.dtype, **_: Any) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")
