"""Put our kernels and their weights' precision into a model on the CPU."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe import get_moe_a2a_backend
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.quantization.unquant import UnquantizedEmbeddingMethod, UnquantizedLinearMethod
from sglang.srt.layers.rotary_embedding import RotaryEmbedding
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from sglang.srt.runtime_context import get_parallel

from sglang_ep.cpu.memory import keep_freed_memory
from sglang_ep.kernels.cpu.matmul import grouped_linear, linear
from sglang_ep.kernels.cpu.pointwise import rms_norm, rotate
from sglang_ep.kernels.cpu.storage import SUPPORTED_DTYPES, fits, require_fit
from sglang_ep.kernels.cpu.warm_up import one_compiler_at_a_time, warm_up_matmul
from sglang_ep.layers.linear import GroupedLinear
from sglang_ep.layers.moe.cpu_method import runs_on_cpu
from sglang_ep.layers.moe.cpu_runner import warm_up_runner

logger = logging.getLogger(__name__)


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


def _use_cpu_matmul(model: torch.nn.Module, model_dtype: torch.dtype, storage: torch.dtype) -> set[torch.dtype]:
    """Run the dense layers on the experts' kernel, in `storage` where that is exact. Returns the dtypes in use."""
    dtypes = set()
    for name, module in model.named_modules():
        if isinstance(module, GroupedLinear):
            module.forward = partial(grouped_linear, weight=module.weight)  # type: ignore[method-assign]
            dtypes.add(module.weight.dtype)
        layer: Any = module
        is_plain = type(getattr(layer, "quant_method", None)) in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod)
        if is_plain and isinstance(layer, LinearBase | ParallelLMHead):
            layer.quant_method = CpuLinearMethod()
        elif is_plain and isinstance(layer, VocabParallelEmbedding):
            layer.quant_method = CpuEmbeddingMethod(model_dtype)
        else:
            continue
        # A draft gets its embedding and head from the target later.
        if (weight := layer.weight) is None:
            continue
        if not hasattr(weight, "precision") and weight.dtype != storage and fits(weight.data, storage):
            weight.data = weight.data.to(storage)
            weight.weight_loader = partial(_load_unrounded, weight.weight_loader, f"{name}.weight")
        dtypes.add(weight.dtype)
    return dtypes


def _load_unrounded(
    load: Callable[..., None], name: str, parameter: torch.Tensor, tensor: torch.Tensor, *shard: int | str
) -> None:
    require_fit(tensor, parameter.dtype, name)
    load(parameter, tensor, *shard)


def _use_cpu_pointwise(model: torch.nn.Module) -> None:
    """Switch a float32 model's plain norms and rotary embeddings to our kernels.

    Each switched layer is called once, which compiles its kernel.
    """
    layer: Any
    for layer in model.modules():
        if type(layer) is RMSNorm and layer.weight.dtype == torch.float32 and layer.variance_size_override is None:
            layer.forward = partial(_norm, layer)
            layer(torch.zeros(1, layer.hidden_size, dtype=torch.float32))
        elif (
            type(layer) is RotaryEmbedding
            and layer.cos_sin_cache.dtype == torch.float32
            and layer.is_neox_style
            and layer.rotary_dim == layer.head_size
        ):
            layer.forward = partial(_rope, layer)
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


class Precision:
    """The one dtype of some parameters. Once they have values it can only widen, so nothing is ever rounded."""

    def __init__(self, name: str, parameters: Sequence[torch.Tensor]) -> None:
        self._name, self._parameters = name, parameters
        self._dtype: torch.dtype | None = None

    def hold(self, dtypes: set[torch.dtype]) -> None:
        """Make room for values of these dtypes."""
        first, *others = dtypes | {self._dtype} if self._dtype else dtypes
        dtype = first if not others and first in SUPPORTED_DTYPES else torch.float32
        if dtype == self._dtype:
            return
        if self._dtype:
            logger.info("%s now takes float32, since %s would round its new values", self._name, self._dtype)
        for parameter in self._parameters:
            parameter.data = parameter.data.to(dtype) if self._dtype else torch.empty_like(parameter, dtype=dtype)
        self._dtype = dtype


def follow_checkpoint_precision(model: torch.nn.Module) -> None:
    """Let our loader keep a float32 model's matrices in the checkpoint's precision, from the first byte it writes."""
    module: Any
    for name, module in model.named_modules():
        if isinstance(module, LinearBase | VocabParallelEmbedding | GroupedLinear) and module.weight is not None:
            weight: Any = module.weight
            weight.precision = Precision(name, [weight])
    # One dtype for all layers, since EPLB moves every layer's experts through the same buffers.
    weights = [weight for module in filter(runs_on_cpu, model.modules()) for weight in module.parameters()]
    experts = Precision("Every expert", weights)
    for weight in weights:
        weight.precision = experts


def tune_model(model: torch.nn.Module) -> None:
    """Get a loaded model ready to serve: our kernels in place and compiled, and the set-up logged."""
    log = logger.info if get_parallel().tp_rank == 0 else logger.debug
    layers: list[FusedMoE] = list(filter(runs_on_cpu, model.modules()))
    if not layers:
        if not get_moe_a2a_backend().is_none():
            raise RuntimeError(f"{type(model).__name__} did not take sglang-ep's MoE runner, which all-to-all needs")
        log(
            "%s does not take sglang-ep's MoE runner, so it runs on SGLang's torch fallbacks",
            type(model).__name__,
        )
        return

    model_dtype, storage = layers[0].params_dtype, layers[0].w13_weight.dtype
    log("Compiling the CPU kernels for %s weights; after the first launch they come from a cache", storage)
    weight_dtypes = _use_cpu_matmul(model, model_dtype, storage)
    with one_compiler_at_a_time():
        warm_up_matmul(weight_dtypes)
        _use_cpu_pointwise(model)
        warm_up_runner(storage)
    keep_freed_memory()
