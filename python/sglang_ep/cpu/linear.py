"""Run a model's dense layers and LM head on the experts' matmul kernel."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.quantization.unquant import UnquantizedEmbeddingMethod, UnquantizedLinearMethod
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from sglang_ep.kernels.cpu.matmul import grouped_linear, linear
from sglang_ep.kernels.cpu.precision import fits, require_fit
from sglang_ep.layers.linear import GroupedLinear


class CpuLinearMethod(UnquantizedLinearMethod):
    def apply(
        self, layer: LinearBase | ParallelLMHead, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        product = linear(x, layer.weight)
        return product if bias is None else product.add_(bias)


class CpuEmbeddingMethod(UnquantizedEmbeddingMethod):
    def __init__(self, model_dtype: torch.dtype) -> None:
        self._model_dtype = model_dtype

    def embedding(self, layer: VocabParallelEmbedding, input_: torch.Tensor) -> torch.Tensor:
        return super().embedding(layer, input_).to(self._model_dtype)


def use_cpu_matmul(model: torch.nn.Module, model_dtype: torch.dtype, storage: torch.dtype) -> set[torch.dtype]:
    """Switch a loaded model over, keeping in `storage` each weight that it holds exactly. Returns the dtypes in use."""
    dtypes = set()
    for name, module in model.named_modules():
        if isinstance(module, GroupedLinear):
            module.forward = functools.partial(grouped_linear, weight=module.weight)  # type: ignore[method-assign]
            dtypes.add(module.weight.dtype)
        if type(getattr(module, "quant_method", None)) not in (
            UnquantizedLinearMethod,
            UnquantizedEmbeddingMethod,
        ):
            continue
        layer: Any = module
        if isinstance(layer, LinearBase | ParallelLMHead):
            layer.quant_method = CpuLinearMethod()
        elif isinstance(layer, VocabParallelEmbedding):
            layer.quant_method = CpuEmbeddingMethod(model_dtype)
        else:
            continue
        # A draft gets its embedding and head from the target later.
        if (weight := layer.weight) is None:
            continue
        if not hasattr(weight, "precision") and weight.dtype != storage and fits(weight.data, storage):
            weight.data = weight.data.to(storage)
            weight.weight_loader = functools.partial(_load_unrounded, weight.weight_loader, f"{name}.weight")
        dtypes.add(weight.dtype)
    return dtypes


def _load_unrounded(
    load: Callable[..., None], name: str, parameter: torch.Tensor, tensor: torch.Tensor, *shard: int | str
) -> None:
    require_fit(tensor, parameter.dtype, name)
    load(parameter, tensor, *shard)
