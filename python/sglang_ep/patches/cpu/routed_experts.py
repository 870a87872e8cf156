"""Keeps the routes for `--enable-return-routed-experts` in ordinary memory.

Why: SGLang registers that buffer with CUDA on any device that it does not know.

Drop when: SGLang asks the platform how to allocate on the host.
"""

from typing import Any

import torch
from sglang.srt.mem_cache.pool_host.common import ALLOC_MEMORY_FUNCS


def apply() -> None:
    ALLOC_MEMORY_FUNCS["cpu"] = _allocate


def _allocate(shape: tuple[int, ...], dtype: torch.dtype, **_: Any) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")
