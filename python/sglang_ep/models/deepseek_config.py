"""Read DeepSeek's configs alike, whether DeepSeek wrote them or transformers, which leaves out what it assumes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from transformers import DeepseekV4Config, PretrainedConfig

TOPK_METHODS = ("greedy", "group_limited_greedy", "noaux_tc")
SCORING_FUNCTIONS = ("softmax", "sigmoid")
_SLIDING, _HASHED = "sliding_attention", "hash_moe"


class RoutingConfig(NamedTuple):
    """The best `kept_groups` of `groups` are chosen first, and then the best experts within them."""

    method: str
    scoring: str
    normalised: bool
    groups: int
    kept_groups: int

    @property
    def biased(self) -> bool:
        """A learnt bias steers the choice, but not the weights."""
        return self.method == "noaux_tc"

    def top_k_options(self) -> dict[str, object]:
        return {
            "use_grouped_topk": True,
            "num_expert_group": self.groups,
            "topk_group": self.kept_groups,
            "scoring_func": self.scoring,
            "renormalize": self.normalised,
        }


def routing_of(config: PretrainedConfig) -> RoutingConfig:
    method = getattr(config, "topk_method", None) or ("greedy" if config.model_type == "deepseek_v2" else "noaux_tc")
    scoring = getattr(config, "scoring_func", None) or ("sigmoid" if method == "noaux_tc" else "softmax")
    # transformers never normalises V2's softmax weights, and no released V2 asks for it.
    normalised = bool(config.norm_topk_prob) and (config.model_type != "deepseek_v2" or method == "noaux_tc")
    groups = (1, 1) if method == "greedy" else (config.n_group or 1, config.topk_group or 1)
    return RoutingConfig(method, scoring, normalised, *groups)


def sparse_layers(config: PretrainedConfig) -> list[bool]:
    first, every = config.first_k_dense_replace or 0, getattr(config, "moe_layer_freq", None) or 1
    return [index >= first and index % every == 0 for index in range(config.num_hidden_layers)]


def rope_of(config: PretrainedConfig) -> dict[str, Any]:
    """The config classes that come with DeepSeek's checkpoints keep `rope_theta` outside `rope_parameters`."""
    return {"rope_theta": getattr(config, "rope_theta", None)} | (getattr(config, "rope_parameters", None) or {})


def rope_type(rope: Mapping[str, Any]) -> str:
    return str(rope.get("rope_type") or rope.get("type") or "default")


class V4Config(DeepseekV4Config):
    """transformers reads both its own keys and those of DeepSeek's releases; SGLang needs the latter."""

    # SGLang's pool reads this from any V4 config. Only V4.1 has layers that share their entries.
    kv_source_layer_ids = ()

    @property
    def compress_ratios(self) -> list[int]:
        """For each layer, the tokens that one compressed entry covers; 0 if it has only the sliding window."""
        return [0 if kind == _SLIDING else self.compress_rates[kind] for kind in self.layer_types]

    def is_hash_routed(self, layer: int) -> bool:
        return bool(self.mlp_layer_types[layer] == _HASHED)


def has_hash_layers(config: PretrainedConfig) -> bool:
    """Whether any layer routes by token id. config: of any model, in transformers' class or in SGLang's."""
    return bool(getattr(config, "num_hash_layers", 0)) or _HASHED in (getattr(config, "mlp_layer_types", None) or ())
