"""What the cost and memory estimates need to know of a model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

# The bytes of a weight, with its share of the scales.
_BYTES = {"fp8": 1.0, "fp4": 0.53125, "int4": 0.53125, "16-bit": 2.0}
# SGLang's rows in V4's cache: a key or an entry, and an indexer's key. It keeps a window for a tenth of the tokens.
_V4_ROW, _V4_INDEX_ROW, _V4_WINDOW_SHARE = 584, 132, 0.1


@dataclass(frozen=True)
class ModelShape:
    """width: an expert's intermediate size. precision: the experts', a key of `_BYTES`.

    other_gb: all weights but the routed experts', which under DP attention every rank has. kv_bytes: of one token.
    groups, top_groups: a token takes its experts from only so many of so many equal runs of them.
    fuses_shared: Waterfill can take its one shared expert. Beside 4-bit experts, that would lose precision.
    runs_lplb: SGLang's `lp` dispatch takes it.
    kv_heads: the parts that its cache can be divided into. packed_cache: `--kv-cache-dtype` does not change its size.
    """

    name: str
    layers: int
    moe_layers: int
    experts: int
    top_k: int
    hidden: int
    width: int
    precision: str
    other_gb: float
    kv_bytes: int
    groups: int = 1
    top_groups: int = 1
    fuses_shared: bool = False
    runs_lplb: bool = False
    kv_heads: int = 1
    packed_cache: bool = False

    @property
    def expert_mb(self) -> float:
        return 3 * self.hidden * self.width * _BYTES[self.precision] / 1e6

    def fits_load(self, layers: int, moe_layers: int, experts: int) -> bool:
        return experts == self.experts and (moe_layers == self.moe_layers or layers == self.layers)


# As `from_config` gives them for the released checkpoints.
MODELS = {
    shape.name: shape
    for shape in (
        ModelShape("v3", 61, 58, 256, 8, 7168, 2048, "fp8", 18.86, 70272, 8, 4, True, True),
        ModelShape("v4-pro", 61, 61, 384, 6, 7168, 3072, "fp4", 26.03, 9074, packed_cache=True),
        ModelShape("v4-flash", 43, 43, 256, 6, 4096, 2048, "fp4", 7.8, 6361, packed_cache=True),
        ModelShape("v4-flash-fp8", 43, 43, 256, 6, 4096, 2048, "fp8", 7.8, 6361, fuses_shared=True, packed_cache=True),
        ModelShape("kimi-k2", 61, 60, 384, 8, 7168, 2048, "fp8", 13.9, 70272, 1, 1, True, True),
        ModelShape("granite", 24, 24, 32, 8, 1024, 512, "16-bit", 0.25, 49152, kv_heads=8),
    )
}


def from_config(name: str, config: Mapping[str, Any]) -> ModelShape:
    """config: a checkpoint's config.json. Raises ValueError if it lacks a size."""
    quantisation = config.get("quantization_config") or {}
    config = config.get("text_config") or config

    def size(*keys: str, default: int | None = None) -> int:
        value = next((config[key] for key in keys if config.get(key) is not None), default)
        if not isinstance(value, int) or value < (default is None):
            raise ValueError(f"it is not an MoE model's config.json: it has no size under `{'` or `'.join(keys)}`")
        return value

    layers, hidden, heads = size("num_hidden_layers"), size("hidden_size"), size("num_attention_heads")
    experts = size("n_routed_experts", "num_experts", "num_local_experts")
    width, dense = size("moe_intermediate_size", "intermediate_size"), size("first_k_dense_replace", default=0)
    query, kv_heads = size("q_lora_rank", default=0), 1
    if "o_groups" in config:
        head, output = size("head_dim"), size("o_lora_rank")
        attention = hidden * (query + head) + heads * head * (query + output) + size("o_groups") * output * hidden
        ratios = [ratio for ratio in config.get("compress_ratios", [])[:layers] if ratio]
        kv_bytes = layers * _V4_WINDOW_SHARE * _V4_ROW + sum((_V4_ROW + _V4_INDEX_ROW * (r == 4)) / r for r in ratios)
    elif "kv_lora_rank" in config:
        latent, rope, key, value = map(size, ("kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"))
        attention = hidden * (query + latent + rope + heads * value)
        attention += heads * ((query or hidden) * (key + rope) + latent * (key + value))
        kv_bytes = 2 * _cached_layers(config, layers) * (latent + rope)
    else:
        head, kv_heads = size("head_dim", default=hidden // heads), size("num_key_value_heads", default=heads)
        attention = 2 * hidden * head * (heads + kv_heads)
        kv_bytes = 4 * _cached_layers(config, layers) * kv_heads * head

    shared = size("shared_expert_intermediate_size", default=width * size("n_shared_experts", default=0))
    mlps = 3 * hidden * (dense * size("intermediate_size", default=0) + (layers - dense) * shared)
    tables = (1 if config.get("tie_word_embeddings") else 2) * size("vocab_size") * hidden
    precision = expert_precision(config, quantisation)
    # Beside 4-bit experts, these two methods give the other weights 8 bits. Any other leaves them at 16.
    narrow = precision == "fp8" or quantisation.get("quant_method") in ("fp8", "w4afp8")
    other = (layers * attention + mlps) * (1 if narrow else 2) + 2 * tables
    top_k = size("num_experts_per_tok")
    groups, top_groups = size("n_group", default=1), size("topk_group", default=1)
    limited = 0 < top_groups < groups and experts % groups == 0 and top_groups * experts // groups >= top_k
    sizes = layers, layers - dense, experts, top_k, hidden, width, precision, round(other / 1e9, 2), round(kv_bytes)
    is_deepseek = "kv_lora_rank" in config or "o_groups" in config
    fuses = is_deepseek and config.get("n_shared_experts") == 1 and precision in ("fp8", "16-bit")
    groups, top_groups = (groups, top_groups) if limited else (1, 1)
    return ModelShape(name, *sizes, groups, top_groups, fuses, "kv_lora_rank" in config, kv_heads, "o_groups" in config)


def _cached_layers(config: Mapping[str, Any], layers: int) -> int:
    """Count the layers that keep keys and values. In a hybrid model, the others keep one state for a request."""
    try:
        if kinds := config.get("layer_types") or config.get("layers_block_type"):
            count = sum(not any(word in kind for word in ("linear", "mamba", "conv")) for kind in kinds[:layers])
        elif interval := config.get("full_attention_interval"):
            count = layers // interval
        elif listed := (config.get("linear_attn_config") or {}).get("full_attn_layers"):
            count = len(listed)
        elif pattern := config.get("hybrid_override_pattern"):
            count = pattern.count("*")
        else:
            count = sum(config.get("attn_type_list") or [layers])
    except (AttributeError, TypeError) as error:
        raise ValueError(f"its list of layers with full attention cannot be read: {error}") from None
    if count < 1:
        raise ValueError("none of its layers has full attention, so the size of its cache is not known")
    return int(count)


def expert_precision(config: Mapping[str, Any], quantisation: Mapping[str, Any]) -> str:
    described = f"{config.get('expert_dtype')} {dict(quantisation)}".lower()
    if "fp4" in described:
        return "fp4"
    if any(word in described for word in ("int4", "'bits': 4", "'num_bits': 4", "w4a")):
        return "int4"
    return "fp8" if quantisation else "16-bit"


# The GPUs that a launch can be checked for.


class Card(NamedTuple):
    """capability: CUDA's. memory_gb: in units of 10^9 bytes. timed_as: the nearest GPU that we have times for."""

    capability: tuple[int, int]
    processors: int
    memory_gb: float
    timed_as: str


CARDS = {
    "h100": Card((9, 0), 132, 85.5, "h100"),
    "h200": Card((9, 0), 132, 150.7, "h200"),
    "b200": Card((10, 0), 148, 192.2, "h200"),
    "gb200": Card((10, 0), 152, 198.6, "h200"),
    "b300": Card((10, 3), 148, 288.4, "h200"),
    "gb300": Card((10, 3), 152, 298.0, "h200"),
}
