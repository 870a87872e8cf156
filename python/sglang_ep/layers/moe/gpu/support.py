"""What the GPU layer can serve. The launcher asks first; a layer's runner is known for sure only once it is built."""

from typing import Any

import torch
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.moe import get_deepep_mode
from sglang.srt.layers.moe.token_dispatcher import deepep

from sglang_ep.layers.moe.gpu.runners import ROW_RUNNERS
from sglang_ep.settings import LaunchError

# Each keeps all that it knows of an expert in tensors with a row for it, and leaves the GEMMs to its `runner`.
_METHODS = ("UnquantizedFusedMoEMethod", "Fp8MoEMethod", "Mxfp4HummingMoEMethod")
_WHO = "MoonEP and balanced dispatch"


def why_not_deepep() -> str | None:
    if not deepep.use_deepep:
        return "deep_ep does not import"
    # SGLang's dispatcher refuses to combine without it, whatever the runner.
    return None if deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM else "DeepGEMM is off"


def uses_deepep(transport: str) -> bool:
    """transport: that of `--ep-transport`."""
    return transport != "torch" and why_not_deepep() is None


def check_experts(layer: Any) -> None:
    method, runner = type(layer.quant_method).__name__, getattr(layer.runner_backend, "value", None)
    config = layer.moe_runner_config
    if method not in _METHODS:
        raise LaunchError(f"{_WHO} run BF16, FP8 and DeepSeek's FP4 experts, and these are quantised by {method}")
    if runner not in ROW_RUNNERS:
        raise LaunchError(f"{_WHO} cannot run with --moe-runner-backend {runner}; use {' or '.join(ROW_RUNNERS)}")
    for name in ("apply_router_weight_on_input", "no_combine"):
        if getattr(config, name):
            raise LaunchError(f"{_WHO} cannot run experts that are built with {name}")
    if layer.with_bias:
        raise LaunchError(f"{_WHO} cannot run experts that have a bias")
    if runner == "triton" and get_deepep_mode().enable_low_latency():
        raise LaunchError(f"{_WHO} need --deepep-mode normal with the triton runner, which {layer.layer_name} has")
    if runner == "deep_gemm" and config.swiglu_limit and layer.w13_weight.dtype == torch.bfloat16:
        raise LaunchError("SGLang's deep_gemm runner ignores `swiglu_limit` in BF16: use --moe-runner-backend triton")
