"""Builds SGLang's MoE layer with our CPU runner, in every model file that asks which layer class to use.

Why: SGLang's runners need a GPU, and its torch fallback cannot skip a route.

Drop when: SGLang asks the platform for the method of unquantised experts.
"""

from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.runtime_context import process_model_config

from sglang_ep.config import LaunchError
from sglang_ep.kernels.cpu.storage import storage_dtype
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


def apply() -> None:
    hooks.replace("sglang.srt.layers.moe.ep_moe.layer.get_moe_impl_class", lambda *_, **__: _build)


def _build(**options: Any) -> FusedMoE:
    for name, supported in _PLAIN_SWIGLU.items():
        if options.get(name, supported) != supported:
            raise LaunchError(f"The CPU platform cannot run experts that are built with {name}={options[name]!r}")
    model_dtype = options.get("params_dtype") or torch.get_default_dtype()
    dtype = storage_dtype(model_dtype, process_model_config().hf_text_config.dtype)
    return FusedMoE(**options, quant_method=CpuExpertMethod(dtype))
