"""Give one of SGLang's MoE layers prefetch rows, whatever its quantisation, without showing them to SGLang.

The layer's own tensors become views of the first rows. So its loader, EPLB and low-latency mode see the placed
rows alone, while a runner that is handed the *wide* layer sees all as ordinary experts.
"""

import copy
from dataclasses import replace
from typing import Any

import torch


def expert_tensors(layer: Any) -> dict[str, torch.Tensor]:
    """Everything that has a row for each local expert: weights, scales and zero points."""
    weights = {name: getattr(layer, name).data for name in ("w13_weight", "w2_weight")}
    return weights | dict(layer.named_per_expert_tensors(layer.num_local_experts))


def widen(layer: Any, slots: int, earlier: Any = None) -> Any:
    """After weight post-processing. earlier: the last result, whose memory is kept wherever the layer still uses it."""
    wide, rows = copy.copy(layer), layer.num_local_experts + slots
    wide._parameters, wide._buffers = dict(layer._parameters), dict(layer._buffers)
    for name, tensor in expert_tensors(layer).items():
        kept = getattr(earlier, name, None)
        if kept is not None and _starts(kept, tensor):
            storage = kept.data
        else:
            storage = _with_rows(tensor, rows, name) if slots else tensor
            layer.replace_expert_tensor(name, storage[: len(tensor)])
        setattr(wide, name, torch.nn.Parameter(storage, requires_grad=False) if name in layer._parameters else storage)
    wide.num_local_experts = rows
    if metas := getattr(layer, "humming_metas", None):
        # Humming compiles the number of experts into its kernels.
        wide.humming_metas = {name: replace(meta, num_experts=rows) for name, meta in metas.items()}
    return wide


def _starts(wide: torch.Tensor, tensor: torch.Tensor) -> bool:
    return len({(each.data_ptr(), each.dtype, each.shape[1:], each.stride()) for each in (wide, tensor)}) == 1


def _with_rows(tensor: torch.Tensor, rows: int, name: str) -> torch.Tensor:
    """The strides stay, since a runner may depend on them: DeepGEMM's scales can be transposed and padded."""
    span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape[1:], tensor.stride()[1:], strict=True))
    step = tensor.stride(0) if len(tensor) > 1 else max(tensor.stride(0), span)
    if step < span:
        raise ValueError(f"MoonEP cannot add prefetch rows to {name}, whose experts are interleaved in memory")
    memory = torch.zeros(rows * step * tensor.itemsize, dtype=torch.uint8, device=tensor.device)
    wide = memory.view(tensor.dtype).as_strided((rows, *tensor.shape[1:]), (step, *tensor.stride()[1:]))
    wide[: len(tensor)] = tensor
    return wide
