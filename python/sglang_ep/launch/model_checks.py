"""Refuse a model that we cannot serve under these flags, from its config alone."""

from typing import Any

from sglang.srt.arg_groups.model_override_base import model_config_of
from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.models.registry import ModelRegistry

from sglang_ep.eplb.initial_location import check_initial_location
from sglang_ep.host import needs_portable_platform
from sglang_ep.launch.balancing import check_groups
from sglang_ep.launch.deepseek import check_v2, check_v4
from sglang_ep.launch.flags import expert_ranks, require_divisor
from sglang_ep.launch.model_files import chosen_class, is_ours
from sglang_ep.launch.quantisation import check_quantisation
from sglang_ep.launch.speculation import check_draft
from sglang_ep.models import DEEPSEEK_V4
from sglang_ep.settings import LaunchError, Settings, plans_dispatch, prefetch_slots

# These give the experts' own projections a bias. A router's bias, as in DeepSeek-V3, is another matter.
_BIAS_KEYS = ("mlp_bias", "moe_bias", "expert_bias")
_ALWAYS_BIASED = ("gpt_oss",)


def check_model(server_args: Any, who: str) -> int:
    """who: the subject of an error's sentence. Returns a rank's placed and prefetch rows in an MoE layer."""
    args, settings = resolving_view(server_args), Settings.of(server_args)
    model_config = model_config_of(server_args)
    config = model_config.hf_text_config
    model_class = chosen_class(model_config, settings)
    all_to_all = args.moe_a2a_backend != "none"
    if is_ours(model_class) or plans_dispatch(server_args) or (all_to_all and needs_portable_platform()):
        _check_expert_maths(config, who)
    if is_ours(model_class):
        _check_plugin_model(args, config, who)
    elif needs_portable_platform():
        _check_stock_model(args, config, who)
    if args.speculative_algorithm and needs_portable_platform():
        check_draft(args, config, who)
    if model_class is None:
        model_class, _ = ModelRegistry.resolve_model_cls(model_config.hf_config.architectures)
    return _check_expert_layout(args, model_config, model_class, prefetch_slots(server_args), who)


def _check_expert_maths(config: Any, who: str) -> None:
    """Our MoE layer computes SwiGLU experts with no bias."""
    for key in _BIAS_KEYS:
        if getattr(config, key, False):
            raise LaunchError(f"{who} cannot run experts that have a bias, and the model's config sets `{key}`")
    if config.model_type in _ALWAYS_BIASED:
        raise LaunchError(f"{who} cannot run experts that have a bias, as `model_type` {config.model_type} has")
    if (activation := getattr(config, "hidden_act", "silu")) != "silu":
        raise LaunchError(f"{who} computes SwiGLU experts, but the model's config sets `hidden_act` to {activation}")


def _check_stock_model(args: Any, config: Any, who: str) -> None:
    if DEEPSEEK_V4 in config.architectures:
        raise LaunchError(f"{who} cannot run SGLang's own DeepSeek-V4 file, which needs CUDA; drop --ep-model-files")
    if args.enforce_shared_experts_fusion:
        raise LaunchError(f"{who} runs --enforce-shared-experts-fusion only with sglang-ep's model files")
    if args.quantization or getattr(config, "quantization_config", None):
        cause = "--quantization is given" if args.quantization else "the config sets `quantization_config`"
        raise LaunchError(f"{who} runs quantised weights only with sglang-ep's model files, and {cause}")


def _check_plugin_model(args: Any, config: Any, who: str) -> None:
    check_quantisation(args, config, who)
    if DEEPSEEK_V4 in config.architectures:
        check_v4(args, config, who)
    elif config.architectures[0].startswith("Deepseek"):
        check_v2(config, who)
    if args.enforce_shared_experts_fusion and (shared := getattr(config, "n_shared_experts", 0)) != 1:
        raise LaunchError(f"{who} needs `n_shared_experts` 1 for --enforce-shared-experts-fusion, and it is {shared}")
    width = "moe_intermediate_size" if hasattr(config, "moe_intermediate_size") else "intermediate_size"
    size = getattr(config, width)
    require_divisor(who, "--tp-size over --ep-size", args.tp_size // expert_ranks(args), size, f"`{width}` {size}")
    if args.pp_size > config.num_hidden_layers:
        raise LaunchError(f"{who} cannot split {config.num_hidden_layers} layers over --pp-size {args.pp_size}")
    for unsupported, name in (
        (args.is_embedding, "--is-embedding"),
        (args.enable_two_batch_overlap, "--enable-two-batch-overlap"),
        (args.model_impl not in ("auto", "sglang"), f"--model-impl {args.model_impl}"),
    ):
        if unsupported:
            raise LaunchError(f"sglang-ep's model files cannot run with {name}; try --ep-model-files sglang")


def _check_expert_layout(args: Any, model_config: Any, model_class: type, slots: int, who: str) -> int:
    describe = getattr(model_class, "get_model_config_for_expert_location", None)
    layout = describe(model_config.hf_config) if describe else None
    if layout is None:
        asked = {
            "--moe-a2a-backend": args.moe_a2a_backend != "none",
            "--enable-eplb": args.enable_eplb,
            "--ep-num-redundant-experts": args.ep_num_redundant_experts,
            "--init-expert-location": args.init_expert_location != "trivial",
        }
        for name in (name for name, given in asked.items() if given):
            raise LaunchError(
                f"{who} cannot serve {name} with {model_class.__module__}, which has no expert-parallel layer "
                "(--ep-model-files chooses whose model file runs)"
            )
        return 0

    experts, redundant, ranks = layout.num_logical_experts, args.ep_num_redundant_experts, expert_ranks(args)
    if spare := (experts + redundant) % ranks:
        nearest = [count for count in (redundant - spare, redundant - spare + ranks) if count >= 0]
        raise LaunchError(
            f"{who} needs the {experts} experts plus --ep-num-redundant-experts {redundant} to divide by the "
            f"{ranks} ranks (--tp-size, --ep-size); try --ep-num-redundant-experts {' or '.join(map(str, nearest))}"
        )
    check_groups(args, layout.num_groups)
    _check_heads(args, model_config.hf_text_config, who)
    if slots > experts:
        raise LaunchError(f"MoonEP cannot use --moonep-prefetch-slots {slots}: the model has only {experts} experts")
    check_initial_location(
        args.init_expert_location, layers=layout.num_layers, experts=experts, slots=experts + redundant
    )
    return (experts + redundant) // ranks + slots


def _check_heads(args: Any, config: Any, who: str) -> None:
    name, ranks = "--tp-size, over --dp-size under DP attention,", args.tp_size // args.attn_dp_size
    heads = config.num_attention_heads
    require_divisor(who, name, ranks, heads, f"the {heads} heads of `num_attention_heads`")
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    if ranks % kv_heads:
        require_divisor(who, name, ranks, kv_heads, f"the {kv_heads} heads of `num_key_value_heads`")
