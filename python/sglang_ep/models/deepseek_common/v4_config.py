"""V4's config. transformers reads both its own keys and those of DeepSeek's releases; SGLang needs the latter."""

from transformers import DeepseekV4Config, PretrainedConfig

_SLIDING, _HASHED = "sliding_attention", "hash_moe"


class V4Config(DeepseekV4Config):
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
