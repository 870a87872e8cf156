"""What a prefill step costs, from each rank's tokens and their context, and a first guess from the model's config."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

# Until they are measured: the seconds of one operation, and a step's fixed time and a token's travel, in tokens.
_SECONDS_A_FLOP, _FIXED_TOKENS, _TRAVEL = 1e-15, 1500, 0.4


class StepCost(NamedTuple):
    """Seconds, over all layers. A pair is a token and one before it in its prompt.

    token, pair: a rank's own work, for which all ranks wait before each MoE layer.
    travel: for each token of the fullest rank. experts: for each token of the mean rank, since all share that work.
    least: no step is quicker, however small.
    """

    fixed: float
    token: float
    pair: float
    travel: float
    experts: float
    least: float = 0.0

    def own(self, start: float, tokens: float) -> float:
        """Return a rank's own work on so many tokens of a prompt, after the first `start`."""
        return tokens * (self.token + self.pair * (start + tokens / 2))

    def tokens_within(self, seconds: float, start: float) -> float:
        """Invert `own`."""
        first, seconds = self.token + self.pair * start, max(seconds, 0)
        return 2 * seconds / (first + math.sqrt(first**2 + 2 * self.pair * seconds))

    def step(self, most_own: float, most_tokens: float, mean_tokens: float) -> float:
        return max(self.fixed + most_own + self.travel * most_tokens + self.experts * mean_tokens, self.least)


def first_guess(config: Mapping[str, Any], chunk: int = 0) -> StepCost:
    """Count the multiplications in a model. Only the ratios matter, and the fit mends those.

    chunk: the most tokens in a rank's batch, or 0 for no limit.
    """
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    weights, attended, pair = _attention(config)
    routes, width = config.get("num_experts_per_tok") or 0, config.get("moe_intermediate_size")
    width = width or config.get("intermediate_size") or 4 * hidden
    own_width = config.get("shared_expert_intermediate_size") or width * (config.get("n_shared_experts") or 0)
    token = weights + attended + 3 * hidden * own_width
    # Steps that are all full cannot tell the fixed time from the tokens'. A guess that is too high would forbid the
    # cuts that could, and so would last.
    fixed = min(_FIXED_TOKENS, (chunk or math.inf) / 3)
    # A dense MLP is shared by the ranks too.
    counts = fixed * token, token, pair, _TRAVEL * token, 3 * hidden * width * max(routes, 1)
    return StepCost(*(2 * _SECONDS_A_FLOP * layers * count for count in counts))


def _attention(config: Mapping[str, Any]) -> tuple[float, float, float]:
    """Return a mean layer's multiplications: a token's by the weights, a token's with a fixed window, and a pair's."""
    hidden, heads, layers = config["hidden_size"], config["num_attention_heads"], config["num_hidden_layers"]
    head, query = config.get("head_dim") or hidden // heads, config.get("q_lora_rank") or hidden
    indexer = (config.get("index_n_heads") or 0) * (config.get("index_head_dim") or 0)
    window, kinds = config.get("sliding_window") or 0, config.get("layer_types") or []
    if config.get("o_groups"):
        # V4 attends to a window, and to compressed entries: those that an indexer picks of every 4th, or every 128th.
        rates = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
        ratios = (config.get("compress_ratios") or [rates.get(kind, 0) for kind in kinds])[:layers]
        sparse, heavy = ratios.count(4) / layers, ratios.count(128) / layers
        weights = hidden * (query + head + config["o_groups"] * config["o_lora_rank"])
        weights += heads * head * (query + config["o_lora_rank"])
        key = 2 * heads * head
        return weights, key * (window + sparse * config["index_topk"]), max(sparse * indexer / 4 + heavy * key / 128, 1)
    if latent := config.get("kv_lora_rank"):
        key, value = config["qk_nope_head_dim"] + config["qk_rope_head_dim"], config["v_head_dim"]
        weights = hidden * (query + latent + heads * value) + heads * (query * key + latent * (key + value))
        if indexer:
            # V3.2 attends only to the latent entries that its indexer picks.
            return weights, 2 * heads * latent * config["index_topk"], indexer
        return weights, 0, heads * (key + value)
    windowed = kinds.count("sliding_attention") / len(kinds) if kinds else 0
    weights = 2 * hidden * head * (heads + (config.get("num_key_value_heads") or heads))
    return weights, 2 * heads * head * window * windowed, max(2 * heads * head * (1 - windowed), 1)
