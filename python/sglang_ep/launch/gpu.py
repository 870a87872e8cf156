"""What is refused and chosen for `moonep` and `balanced` on a GPU. `args` is SGLang's view of the arguments."""

import logging
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers import deep_gemm_wrapper

from sglang_ep.layers.moe.gpu.runners import ROW_RUNNERS
from sglang_ep.layers.moe.gpu.support import uses_deepep, why_not_deepep
from sglang_ep.settings import MOONEP, LaunchError, Settings, flag

logger = logging.getLogger(__name__)

# Each takes over the experts' weights, or chooses where a route goes. The values are those that mean "off".
_CONFLICTS: dict[str, tuple[Any, ...]] = {
    "cpu_offload_gb": (0,),
    "dwdp_size": (1,),
    "elastic_ep_backend": (None,),
    "enable_lora": (None, False),
    "enable_paged_experts": (False,),
    "enable_waterfill": (False,),
    "kt_weight_path": (None,),
    "lora_paths": (None, []),
    "offload_group_size": (-1,),
}
# Each manages the weights' memory, which prefetch rows replace.
_CONFLICTS_WITH_SLOTS = {
    "enable_memory_saver": (False,),
    "startup_weight_load_mode": ("serial",),
    "weight_cache_mode": ("off",),
}
# DeepEP's normal mode has a thread for each of a rank's experts.
_DEEPEP_MAX_ROWS = 128


def check_gpu_flags(args: Any, settings: Settings, who: str) -> None:
    if not torch.cuda.is_available() or torch.version.hip:
        raise LaunchError(f"{who} needs NVIDIA GPUs or the portable CPU platform, and this host has neither")
    has_slots = args.moe_a2a_backend == MOONEP and settings.moonep_prefetch_slots
    for name, off in (_CONFLICTS | (_CONFLICTS_WITH_SLOTS if has_slots else {})).items():
        if getattr(args, name) not in off:
            raise LaunchError(f"{who} cannot run with {flag(name)}")
    if args.ep_dispatch_algorithm == "lp":
        raise LaunchError(f"{who} cannot run with --ep-dispatch-algorithm lp: it chooses the replicas itself")
    if args.expert_distribution_recorder_mode == "stat_approx":
        raise LaunchError(f"{who} cannot run with --expert-distribution-recorder-mode stat_approx; use stat")
    if envs.SGLANG_BLACKWELL_OVERLAP_SHARED_EXPERTS_OUTSIDE_SBO.get():
        raise LaunchError(f"{who} cannot run with SGLANG_BLACKWELL_OVERLAP_SHARED_EXPERTS_OUTSIDE_SBO")
    if args.moe_runner_backend not in ("auto", *ROW_RUNNERS):
        raise LaunchError(
            f"{who} cannot run with --moe-runner-backend {args.moe_runner_backend}; use {' or '.join(ROW_RUNNERS)}"
        )
    if settings.ep_transport == "deepep" and (why := why_not_deepep()):
        raise LaunchError(f"{who} cannot run with --ep-transport deepep, since {why}")


def resolve_gpu_model(args: Any, settings: Settings, model_config: Any, who: str) -> dict[str, Any]:
    """The runner and the mode to declare."""
    runner = _runner(args, model_config, who)
    # For FP8, SGLang's own choice is the same, and SGLANG_DSV4_FP4_DEQUANT insists on it.
    declared = {"moe_runner_backend": runner} if runner == "humming" or not model_config.quantization else {}
    no_graphs = None
    if not uses_deepep(settings.ep_transport):
        why = "--ep-transport says so" if settings.ep_transport == "torch" else why_not_deepep()
        no_graphs = f"tokens travel over torch.distributed (NCCL), since {why}"
    elif runner == "triton":
        no_graphs = "the experts run on the triton runner, which has no low-latency layout"
    if no_graphs and args.deepep_mode == "low_latency":
        raise LaunchError(f"{who} cannot run with --deepep-mode low_latency: {no_graphs}")
    if no_graphs:
        logger.warning("%s runs in normal mode, with CUDA graphs disabled: %s", who, no_graphs)
        declared["deepep_mode"] = "normal"
    return declared


def check_gpu_rows(args: Any, settings: Settings, rows: int, who: str) -> None:
    """rows: a rank's placed and prefetch rows."""
    if uses_deepep(settings.ep_transport) and args.deepep_mode != "low_latency" and rows > _DEEPEP_MAX_ROWS:
        raise LaunchError(
            f"{who} would have {rows} expert rows on a rank, and DeepEP takes {_DEEPEP_MAX_ROWS}: "
            "lower --moonep-prefetch-slots or --ep-num-redundant-experts, or give --ep-transport torch"
        )


def _runner(args: Any, model_config: Any, who: str) -> str:
    """The one that the experts will get."""
    quantisation, given = model_config.quantization, args.moe_runner_backend
    if quantisation not in (None, "fp8") or model_config.nvfp4_moe_meta is not None:
        name = "NVFP4" if quantisation == "fp8" else quantisation
        raise LaunchError(f"{who} runs BF16, FP8 and DeepSeek's FP4 experts, and the model is quantised as {name}")
    fp4 = quantisation and model_config.is_fp4_experts and not envs.SGLANG_DSV4_FP4_DEQUANT.get()
    if fp4:
        # DeepGEMM multiplies FP4 only on Blackwell.
        works = {"deep_gemm": deep_gemm_wrapper.DEEPGEMM_SCALE_UE8M0, "humming": True}
    else:
        # In BF16, SGLang's DeepGEMM runner ignores the clamp.
        unclamped = quantisation or not getattr(model_config.hf_text_config, "swiglu_limit", None)
        works = {"deep_gemm": deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM and unclamped, "triton": True}
    offered = [runner for runner in works if works[runner]]
    if given != "auto" and given not in offered:
        raise LaunchError(
            f"{who} cannot run this model's experts here with --moe-runner-backend {given}; use {' or '.join(offered)}"
        )
    return offered[0] if given == "auto" else given
