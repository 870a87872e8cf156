"""How a model is built.

Leaves the model's head counts and widths as its config gives them.

Why: on a CPU, SGLang pads them for its own engine's kernels, and only that engine's loaders pad the weights to match.
A model with fewer KV heads than ranks, or with narrow experts, would fail to load.

Drop when: SGLang pads only under its own CPU engine.

Builds rotary embeddings on the CPU with SGLang's general factory.

Why: its CPU factory accepts only DeepSeek's YaRN, and asserts on plain RoPE.

Drop when: `get_rope_cpu` handles every kind.

Registers the `portable` attention backend, and has SGLang's DeepSeek files use absorbed MLA with it and with
`torch_native`.

Why: `torch_native` loops over requests in Python, cannot pad a DP batch on the CPU, and fails on the non-absorbed
path.

Drop when: SGLang has a batched attention backend for any CPU.

Builds SGLang's MoE layer with our CPU runner, in every model file that asks which layer class to use.

Why: SGLang's runners need a GPU, and its torch fallback cannot skip a route.

Drop when: SGLang asks the platform for the method of unquantised experts.

Builds our models unquantised whatever the checkpoint's format, with matrices that follow its precision.

Why: SGLang's quantised layers need an accelerator, so our loader dequantises instead. And a float32 model that was
narrowed only after loading would need twice its final memory.

Drop when: SGLang's quantisation methods run on any CPU.
"""

import logging
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.rotary_embedding import get_rope
from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry
from sglang.srt.models.deepseek_common.attention_forward_methods.forward_methods import AttnForwardMethod
from sglang.srt.runtime_context import process_model_config

from sglang_ep.config import LaunchError
from sglang_ep.cpu.attention import CpuAttention
from sglang_ep.cpu.platform import ATTENTION_BACKEND
from sglang_ep.cpu.tuning import follow_checkpoint_precision
from sglang_ep.kernels.cpu.storage import storage_dtype
from sglang_ep.launch.model_files import runs_our_file
from sglang_ep.layers.moe.cpu_method import CpuExpertMethod
from sglang_ep.patches import hooks

# The constructor arguments of FusedMoE that change the maths, and the only values that the runner computes.
_PLAIN_SWIGLU = {
    "quant_config": None,
    "with_bias": False,
    "activation": "silu",
    "is_gated": True,
    "apply_router_weight_on_input": False,
    "no_combine": False,
    "use_presharded_weights": False,
    "gemm1_alpha": None,
    "gemm1_beta": None,
    "gemm1_clamp_limit": None,
    "use_weight_loader_fused": False,
}
logger = logging.getLogger(__name__)

_LOADER = "sglang.srt.model_loader.loader"


def apply() -> None:
    hooks.replace(
        "sglang.srt.configs.update_config.adjust_config_with_unaligned_cpu_tp", lambda model_config, *_: model_config
    )

    hooks.replace("sglang.srt.layers.rotary_embedding.factory.get_rope_cpu", _get_rope)

    register_attention_backend(ATTENTION_BACKEND)(CpuAttention)
    for backend in (ATTENTION_BACKEND, "torch_native"):
        AttentionBackendRegistry.register(backend, lambda attention, batch: AttnForwardMethod.MLA)
    # The length of the dummy requests that pad a DP batch.
    TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda backend: 1

    hooks.replace("sglang.srt.layers.moe.ep_moe.layer.get_moe_impl_class", lambda *_, **__: _build_moe_layer)

    hooks.around(f"{_LOADER}._get_quantization_config", _unquantised)
    hooks.around("sglang.srt.model_executor.model_runner.ModelRunner.check_quantized_moe_compatibility", _any_blocks)
    hooks.after(f"{_LOADER}._initialize_model", _follow_precision)


def _get_rope(*args: Any) -> Any:
    *without_device, _ = args
    return get_rope(*without_device)


def _build_moe_layer(**options: Any) -> FusedMoE:
    for name, supported in _PLAIN_SWIGLU.items():
        if options.get(name, supported) != supported:
            raise LaunchError(f"The CPU platform cannot run experts that are built with {name}={options[name]!r}")
    model_dtype = options.get("params_dtype") or torch.get_default_dtype()
    dtype = storage_dtype(model_dtype, process_model_config().hf_text_config.dtype)
    return FusedMoE(**options, quant_method=CpuExpertMethod(dtype))


def _unquantised(get_config: Callable[..., Any], model_config: Any, *args: Any, **kwargs: Any) -> Any:
    if not runs_our_file(model_config):
        return get_config(model_config, *args, **kwargs)
    if model_config.quantization:
        logger.info("The CPU platform dequantises %s weights as it loads them", model_config.quantization)
    return None


def _any_blocks(check: Callable[..., None], runner: Any) -> None:
    """Once it is dequantised, a rank's part of an expert need not be whole blocks."""
    if not runs_our_file(runner.model_config):
        check(runner)


def _follow_precision(model: torch.nn.Module, model_config: Any, *_: Any, **__: Any) -> None:
    if runs_our_file(model_config) and model_config.dtype == torch.float32:
        follow_checkpoint_precision(model)
