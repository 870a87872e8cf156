"""Get a loaded model ready to serve: our kernels in place and compiled, and the set-up logged."""

import logging

import torch
from sglang.srt.layers.moe import get_moe_a2a_backend
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.runtime_context import get_parallel

from sglang_ep.cpu.linear import use_cpu_matmul
from sglang_ep.cpu.memory import keep_freed_memory
from sglang_ep.cpu.pointwise import use_cpu_pointwise
from sglang_ep.kernels.cpu.warm_up import one_compiler_at_a_time, warm_up_matmul
from sglang_ep.layers.moe.cpu_method import runs_on_cpu
from sglang_ep.layers.moe.cpu_runner import warm_up_runner

logger = logging.getLogger(__name__)


def tune_model(model: torch.nn.Module) -> None:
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
    weight_dtypes = use_cpu_matmul(model, model_dtype, storage)
    with one_compiler_at_a_time():
        warm_up_matmul(weight_dtypes)
        use_cpu_pointwise(model)
        warm_up_runner(storage)
    keep_freed_memory()
