"""Run a float32 model's plain RMSNorms and rotary embeddings on our kernels."""

import functools
from typing import Any

import torch
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.rotary_embedding import RotaryEmbedding

from sglang_ep.kernels.cpu.pointwise import rms_norm, rotate


def use_cpu_pointwise(model: torch.nn.Module) -> None:
    """Switch a loaded model's norms and rotary embeddings to our kernels.

    Each switched layer is called once, which compiles its kernel.
    """
    layer: Any
    for layer in model.modules():
        if type(layer) is RMSNorm and layer.weight.dtype == torch.float32 and layer.variance_size_override is None:
            layer.forward = functools.partial(_norm, layer)
            layer(torch.zeros(1, layer.hidden_size, dtype=torch.float32))
        elif (
            type(layer) is RotaryEmbedding
            and layer.cos_sin_cache.dtype == torch.float32
            and layer.is_neox_style
            and layer.rotary_dim == layer.head_size
        ):
            layer.forward = functools.partial(_rope, layer)
            head = torch.zeros(1, layer.head_size, dtype=torch.float32)
            layer(torch.zeros(1, dtype=torch.int64), head, head)


def _norm(layer: RMSNorm, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor | tuple[torch.Tensor, ...]:
    if args or kwargs or x.ndim != 2 or x.dtype != torch.float32:
        return layer.forward_native(x, *args, **kwargs)
    return rms_norm(x, layer.weight, layer.variance_epsilon)


def _rope(
    layer: RotaryEmbedding, positions: torch.Tensor, query: torch.Tensor, key: torch.Tensor, *args: Any, **kwargs: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    if args or kwargs or query.ndim != 2 or query.dtype != torch.float32:
        return layer.forward_native(positions, query, key, *args, **kwargs)
    return rotate(query, positions, layer.cos_sin_cache), rotate(key, positions, layer.cos_sin_cache)
