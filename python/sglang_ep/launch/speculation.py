"""What is refused and chosen for speculative decoding on the portable platform, which serves V3's NextN as a chain."""

from typing import Any

from sglang.srt.utils.hf_transformers_utils import get_config

from sglang_ep.portable.platform import ATTENTION_BACKEND
from sglang_ep.settings import LaunchError, flag

# To SGLang these are two names for one algorithm.
_ALGORITHMS = ("NEXTN", "EAGLE")
_TARGET = "DeepseekV3ForCausalLM"
_ARCHITECTURES = (_TARGET, f"{_TARGET}NextN")
_DEFAULT_STEPS = 3
_REFUSED = (
    "enable_multi_layer_eagle",
    "speculative_adaptive",
    "speculative_draft_kv_cache_dtype",
    "speculative_draft_window_size",
    "speculative_moe_a2a_backend",
    "speculative_token_map",
    "speculative_use_block_verification",
    "speculative_use_rejection_sampling",
)
_CHOICES = {
    "attention_backend": (None, ATTENTION_BACKEND),
    "prefill_attention_backend": (None, ATTENTION_BACKEND),
    "decode_attention_backend": (None, ATTENTION_BACKEND),
    "speculative_draft_attention_backend": (None, ATTENTION_BACKEND),
    "speculative_moe_runner_backend": (None, "auto"),
    "speculative_accept_threshold_single": (1,),
    "speculative_accept_threshold_acc": (1,),
    "disaggregation_mode": ("null",),
    "pp_size": (1,),
}


def resolve_speculation(args: Any, who: str) -> dict[str, Any]:
    """The arguments to declare. who: the subject of an error's sentence."""
    if not args.speculative_algorithm:
        return {}
    if args.speculative_algorithm.upper() not in _ALGORITHMS:
        raise LaunchError(f"{who} cannot run with --speculative-algorithm {args.speculative_algorithm}; use NEXTN")
    if args.speculative_eagle_topk not in (None, 1):
        raise LaunchError(
            f"{who} drafts a chain of tokens, not a tree: --speculative-eagle-topk must be 1, "
            f"got {args.speculative_eagle_topk}"
        )
    for name in _REFUSED:
        if getattr(args, name):
            raise LaunchError(f"{who} cannot run NextN with {flag(name)}")
    for name, choices in _CHOICES.items():
        if (value := getattr(args, name)) not in choices:
            raise LaunchError(f"{who} cannot run NextN with {flag(name)} {value}")
    steps, tokens = args.speculative_num_steps, args.speculative_num_draft_tokens
    if steps is None:
        steps = _DEFAULT_STEPS if tokens is None else tokens - 1
    if steps < 1:
        raise LaunchError(
            f"{who} needs --speculative-num-steps of 1 or more, and --speculative-num-draft-tokens one above it"
        )
    return {
        "speculative_eagle_topk": 1,
        "speculative_num_steps": steps,
        "speculative_num_draft_tokens": steps + 1 if tokens is None else tokens,
    }


def check_draft(args: Any, config: Any, who: str) -> None:
    """config: the target's."""
    if config.architectures[0] != _TARGET:
        raise LaunchError(f"{who} runs --speculative-algorithm only with {_TARGET}, not {config.architectures[0]}")
    if path := args.speculative_draft_model_path:
        config = get_config(path, args.trust_remote_code, args.speculative_draft_model_revision)
        if config.architectures[0] not in _ARCHITECTURES:
            raise LaunchError(
                f"{who} needs a NextN layer in --speculative-draft-model-path, which holds {config.architectures[0]}"
            )
    if not getattr(config, "num_nextn_predict_layers", 0):
        raise LaunchError(
            f"{who} needs a NextN layer for --speculative-algorithm, but `num_nextn_predict_layers` is 0 or missing "
            f"in the config of {path or args.model_path}"
        )
