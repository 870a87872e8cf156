"""What is refused and chosen for our DeepSeek model files."""

import logging
from typing import Any

from sglang_ep.launch.flags import require_divisor
from sglang_ep.layers.compressed import ATTENTION_BACKEND, HEAVY_RATIO, SPARSE_RATIO
from sglang_ep.models.deepseek_common.rotary import rope_type
from sglang_ep.models.deepseek_common.v2_config import SCORING_FUNCTIONS, TOPK_METHODS, rope_of, routing_of
from sglang_ep.models.deepseek_v4 import SCORING_FUNCTIONS as V4_SCORING_FUNCTIONS
from sglang_ep.settings import LaunchError, flag

logger = logging.getLogger(__name__)

_V4_RATES = {"compressed_sparse_attention": SPARSE_RATIO, "heavily_compressed_attention": HEAVY_RATIO}
# Each reads SGLang's packed rows, or keeps state that our pool does not have.
_V4_REFUSED = (
    "disable_hybrid_swa_memory",
    "enable_hierarchical_cache",
    "enable_hisparse",
    "enable_prefill_cp",
    "speculative_algorithm",
)
_V4_WINDOW_RATIO, _V4_LEAST_WINDOW_TOKENS = 0.1, 8192


def check_v2(config: Any, who: str) -> None:
    routing = routing_of(config)
    _require(who, "topk_method", routing.method, TOPK_METHODS)
    _require(who, "scoring_func", routing.scoring, ("sigmoid",) if routing.biased else SCORING_FUNCTIONS)
    _require(who, "rope_type", rope_type(rope_of(config)), ("default", "yarn"))
    experts = config.n_routed_experts
    require_divisor(who, "`n_group`", routing.groups, experts, f"the {experts} experts of `n_routed_experts`")
    if config.norm_topk_prob and not routing.normalised:
        logger.warning("`norm_topk_prob` is ignored for DeepSeek-V2's softmax routing, as it is by transformers")


def check_v4(args: Any, config: Any, who: str) -> None:
    _require(who, "model_type", config.model_type, ("deepseek_v4",))
    _require(who, "scoring_func", config.scoring_func, V4_SCORING_FUNCTIONS)
    for kind in set(config.layer_types) & _V4_RATES.keys():
        _require(who, f"compress_rates.{kind}", config.compress_rates[kind], (_V4_RATES[kind],))
    for rope in (config.rope_parameters["main"], config.rope_parameters["compress"]):
        _require(who, "rope_type", rope_type(rope), ("default", "yarn"))
    ranks, groups = args.tp_size // args.attn_dp_size, config.o_groups
    require_divisor(who, "--tp-size, over --dp-size under DP attention,", ranks, groups, f"the {groups} of `o_groups`")
    for name in _V4_REFUSED:
        if getattr(args, name):
            raise LaunchError(f"{who} cannot run DeepSeek-V4 with {flag(name)}")
    if args.kv_cache_dtype not in ("auto", "bf16", "bfloat16"):
        raise LaunchError(f"{who} cannot run DeepSeek-V4 with --kv-cache-dtype {args.kv_cache_dtype}; use auto or bf16")
    if not config.norm_topk_prob:
        logger.warning(
            "DeepSeek-V4's routing weights are normalised whatever `norm_topk_prob` says, as in transformers"
        )


def v4_defaults(args: Any) -> dict[str, Any]:
    """The arguments to declare before SGLang applies its own for V4."""
    declared: dict[str, Any] = {"disable_cuda_graph": True}
    if args.kv_cache_dtype == "bf16":
        declared["kv_cache_dtype"] = "bfloat16"
    if args.swa_full_tokens_ratio is None and args.max_total_tokens:
        # SGLang's tenth of a small cache would not hold one request's window.
        wanted = max(_V4_WINDOW_RATIO, _V4_LEAST_WINDOW_TOKENS / args.max_total_tokens)
        declared["swa_full_tokens_ratio"] = min(wanted, 1.0)
    return declared


def v4_attention(kv_cache_dtype: str) -> dict[str, Any]:
    """The arguments to declare afterwards, in place of SGLang's `dsv4` backend and its FP8 cache."""
    logger.info(
        "sglang-ep's DeepSeek-V4 file uses the %s attention backend and an unquantised cache", ATTENTION_BACKEND
    )
    backends = dict.fromkeys(("prefill_attention_backend", "decode_attention_backend"))
    return backends | {"attention_backend": ATTENTION_BACKEND, "kv_cache_dtype": kv_cache_dtype}


def _require(who: str, key: str, value: Any, supported: Any) -> None:
    if value not in supported:
        offered = " or ".join(map(str, supported))
        raise LaunchError(f"{who} cannot run a model whose config sets `{key}` to {value}; it supports {offered}")
