"""Find everything that SGLang's MoE layer keeps for each expert, whatever its quantisation and runner."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from sglang_ep.planning.cost.model_shape import MODELS, ModelShape

# SGLang sets this on a parameter that has an entry for every rank's experts.
ALL_RANKS_ATTRIBUTE = "_sglang_require_global_experts"


def expert_tensors(layer: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Each tensor that has a row for each local expert, once, by name and in the same order on every rank.

    Parameters are not enough: runners also keep transformed weights and scales as attributes, some in tuples.
    """
    named = {**vars(layer), **dict(layer.named_buffers(recurse=False)), **dict(layer.named_parameters(recurse=False))}
    found: dict[tuple[int, int], tuple[str, torch.Tensor]] = {}
    for name, tensor in (pair for key in sorted(named) for pair in _tensors_in(key, named[key])):
        per_expert = tensor.shape[:1] == (layer.num_local_experts,) and not getattr(tensor, ALL_RANKS_ATTRIBUTE, False)
        # With a stride of 0, all experts share one value.
        if per_expert and tensor.numel() and tensor.stride(0):
            found.setdefault((tensor.data_ptr(), tensor.nbytes), (name, tensor.detach()))
    return dict(found.values())


def shape_of(layer: Any) -> ModelShape:
    """Return what the costs depend on, from a layer as it has been loaded. The other fields are left as V3's."""
    hidden, width = layer.hidden_size, layer.intermediate_size_per_partition
    a_weight = sum(tensor[0].nbytes for tensor in expert_tensors(layer).values()) / (3 * hidden * width)
    precision = "fp4" if a_weight < 0.9 else "fp8" if a_weight < 1.5 else "16-bit"
    top_k = layer.top_k - layer.num_fused_shared_experts
    return replace(MODELS["v3"], top_k=top_k, hidden=hidden, width=width, precision=precision)


def _tensors_in(name: str, value: object) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from _tensors_in(f"{name}[{index}]", item)
