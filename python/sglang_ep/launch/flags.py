"""Refuse flags that we cannot serve, and settle the rest.

`args` is SGLang's view of the arguments as resolved so far.
"""

import logging
from typing import Any

from sglang_ep.host import needs_portable_platform
from sglang_ep.launch.speculation import resolve_speculation
from sglang_ep.portable.defaults import portable_defaults
from sglang_ep.portable.platform import ATTENTION_BACKEND
from sglang_ep.settings import BALANCED, MOONEP, LaunchError, flag

logger = logging.getLogger(__name__)

_OVERLAP = ("enable_two_batch_overlap", "enable_single_batch_overlap")

# Each needs a kernel, a library or a layout that the portable platform does not have.
_SWITCHES_NEEDING_ACCELERATOR = (
    *_OVERLAP,
    "disable_attn_tp_gather",
    "elastic_ep_backend",
    "enable_flexkv",
    "enable_hierarchical_cache",
    "enable_lmcache",
    "enable_lora",
    "enable_memory_saver",
    "enable_paged_experts",
    "enable_prefill_cp",
    "enable_return_routed_experts",
    "enable_torch_compile",
    "enable_waterfill",
    "lora_paths",
    "decode_attention_backend",
    "prefill_attention_backend",
)
_PORTABLE_CHOICES = {
    "device": (None, "cpu"),
    "moe_a2a_backend": ("none", "deepep", "moonep"),
    "moe_runner_backend": ("auto",),
    "attention_backend": (None, ATTENTION_BACKEND, "torch_native"),
    "kv_cache_dtype": ("auto", "bf16", "bfloat16"),
    "ep_dispatch_algorithm": (None, "static", "dynamic", "fake", BALANCED),
    "expert_distribution_recorder_mode": (None, "stat", "per_pass", "per_token"),
    "disaggregation_decode_retraction_backup": (None, "cpu_tensor", "none"),
    "moe_dp_size": (1,),
    "attn_cp_size": (1,),
    "dcp_size": (1,),
    "kv_canary": ("none",),
    "offload_group_size": (-1,),
    "startup_weight_load_mode": ("serial",),
}


def resolve_flags(args: Any, who: str, host_sockets: bool) -> dict[str, Any]:
    """The arguments to declare. who: the subject of an error's sentence."""
    moonep = args.moe_a2a_backend == MOONEP
    if moonep:
        _check_moonep_flags(args)
    _check_rank_counts(args, who)
    declared: dict[str, Any] = {"moe_a2a_backend": "deepep"} if moonep else {}
    if not needs_portable_platform():
        return declared
    _check_portable_flags(args, who)

    logger.info("No accelerator found: serving on sglang-ep's portable CPU platform")
    if args.moe_a2a_backend != "none":
        carrier = "Unix sockets" if host_sockets else "torch.distributed (gloo)"
        logger.info("DeepEP needs a GPU: dispatch and combine run over %s", carrier)
        if not moonep and args.ep_dispatch_algorithm != BALANCED:
            declared["deepep_mode"] = "normal"
    return declared | portable_defaults(args) | resolve_speculation(args, who)


def log_dispatch_mode(args: Any, name: str) -> None:
    if args.deepep_mode == "normal":
        logger.info("%s plans every batch on the host, so CUDA graphs are disabled", name)
    elif args.deepep_mode == "auto":
        logger.info(
            "%s plans prefill on the host, so CUDA graphs are disabled for that dispatch. Decode looks replicas up "
            "in a table, which graphs can capture; --deepep-mode normal plans it too.",
            name,
        )


def _check_moonep_flags(args: Any) -> None:
    for name in _OVERLAP:
        if getattr(args, name):
            raise LaunchError(f"MoonEP cannot run with {flag(name)}: it plans and dispatches a batch as a whole")
    if args.deepep_mode == "low_latency":
        raise LaunchError(
            "MoonEP cannot run with --deepep-mode low_latency, which exchanges no counts to plan from; "
            "use --moe-a2a-backend deepep --ep-dispatch-algorithm balanced"
        )


def _check_portable_flags(args: Any, who: str) -> None:
    for name in _SWITCHES_NEEDING_ACCELERATOR:
        if getattr(args, name):
            raise LaunchError(f"{who} cannot run with {flag(name)}")
    for name, choices in _PORTABLE_CHOICES.items():
        if (value := getattr(args, name)) not in choices:
            offered = " or ".join(str(choice) for choice in choices if choice is not None)
            raise LaunchError(f"{who} cannot run with {flag(name)} {value}; use {offered}")


def _check_rank_counts(args: Any, who: str) -> None:
    ranks = args.tp_size
    if ranks < 1:
        raise LaunchError(f"{who} needs --tp-size of 1 or more, got {ranks}")
    if args.ep_num_redundant_experts < 0:
        raise LaunchError(f"{who} needs --ep-num-redundant-experts of 0 or more, got {args.ep_num_redundant_experts}")
    require_divisor(who, "--dp-size (--attn-dp-size)", args.attn_dp_size, ranks, f"--tp-size {ranks}")
    require_divisor(who, "--ep-size", args.ep_size, ranks, f"--tp-size {ranks}")
    require_divisor(who, "--nnodes", args.nnodes, ranks * args.pp_size, f"the {ranks * args.pp_size} ranks")
    if args.dp_size > 1 and (args.moe_a2a_backend != "none" or args.moe_dense_tp_size):
        raise LaunchError(
            f"{who} needs --enable-dp-attention with --dp-size: SGLang cannot run separate replicas with "
            "--moe-a2a-backend or --moe-dense-tp-size"
        )
    if args.enable_eplb and args.pp_size > 1:
        raise LaunchError(f"{who} cannot run --enable-eplb with --pp-size: SGLang's rebalance would stall the pipeline")
    if args.enable_eplb and expert_ranks(args) == 1:
        raise LaunchError(
            f"{who} needs experts on two ranks or more for --enable-eplb: "
            "raise --tp-size, and give --ep-size or --moe-a2a-backend"
        )


def expert_ranks(args: Any) -> int:
    """An all-to-all backend spreads the experts over every rank, whatever --ep-size says."""
    return int(args.ep_size if args.moe_a2a_backend == "none" else args.tp_size)


def require_divisor(who: str, name: str, value: int, total: int, of: str) -> None:
    if value < 1 or total % value:
        divisors = [size for size in range(1, total + 1) if total % size == 0]
        nearest = [size for size in divisors if size < value][-1:] + [size for size in divisors if size > value][:1]
        raise LaunchError(f"{who} needs {name} to divide {of}, but it is {value}; try {' or '.join(map(str, nearest))}")
