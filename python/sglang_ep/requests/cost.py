"""What a prefill step costs, from each rank's tokens and their context, and a first guess from the model's config."""

import math
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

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


# Fit the cost of a step to the times between a scheduler's steps.


_KEPT_STEPS, _ROUNDS = 256, 3
# A fit takes the scheduler a millisecond or two, so fits are further apart once that many steps have been timed.
_STEPS_AN_EARLY_FIT, _STEPS_A_FIT = 16, 64
# A step's time is expected within this share of the model's, and each ratio within a factor of e of the first guess.
_NOISE = 0.05
# Steps have a least time, that of their launches, if some took this much longer than their tokens account for.
_LAUNCH_BOUND = 1.25


class CostFit:
    """cost: the latest. steps: those that have been timed."""

    def __init__(self, guess: StepCost) -> None:
        self.cost, self.steps, self._guess = guess, 0, np.log(guess[:5])
        self._timed: deque[tuple[np.ndarray, np.ndarray, float]] = deque(maxlen=_KEPT_STEPS)

    def add(self, earlier: np.ndarray, latest: np.ndarray, seconds: float) -> None:
        """Take the time from the start of the latest step to that of the next.

        earlier, latest: [ranks, 2] each rank's tokens and pairs, in two steps that ran one after the other.
        """
        self._timed.append((earlier, latest, seconds))
        self.steps += 1
        if self.steps % (_STEPS_AN_EARLY_FIT if self.steps < _KEPT_STEPS else _STEPS_A_FIT) == 0:
            *steps, times = (np.array(column, float) for column in zip(*self._timed, strict=True))
            # Under the overlap scheduler the host waits for the earlier step, unless a layer of the latest holds it.
            self.cost = min((self._fit(each, times) for each in steps), key=lambda fit: fit[0])[1]

    def _fit(self, steps: np.ndarray, times: np.ndarray) -> tuple[float, StepCost]:
        """Return the mean error and the cost. The parts are fitted by their logarithms, and so stay above zero.

        steps: [steps, ranks, 2].
        """
        quickest, logs = np.quantile(times, 0.02), np.log(self.cost[:5])
        # Only the ratios are held to the guess.
        prior = np.eye(5) - 1 / 5
        for _ in range(_ROUNDS):
            parts = _counts(steps, np.exp(logs)) * np.exp(logs)
            errors = np.log(times / parts.sum(axis=1))
            # A step whose tokens need less than the quickest took may have waited for its launches.
            telling = parts.sum(axis=1) * np.exp(np.median(errors[times >= np.median(times)])) > 0.9 * quickest
            telling |= times > _LAUNCH_BOUND * quickest
            scale = np.median(errors[telling])
            # One that a rebalance or the compiler has held up counts for little.
            weights = telling / (_NOISE**2 + (errors - scale) ** 2)
            slopes = parts / parts.sum(axis=1, keepdims=True)
            weighted, pull = slopes.T * weights, prior @ (self._guess - logs)
            change = np.linalg.solve(weighted @ slopes + prior, weighted @ (errors - scale) + pull)
            logs = logs + scale + change.clip(-1, 1)
        forecast = _counts(steps, np.exp(logs)) @ np.exp(logs)
        least = quickest if quickest > _LAUNCH_BOUND * forecast.min() else min(self.cost.least, quickest)
        error = np.abs(np.log(times / np.maximum(forecast, least))).clip(max=1).mean()
        return float(error), StepCost(*np.exp(logs).tolist())._replace(least=float(least))


def _counts(steps: np.ndarray, cost: np.ndarray) -> np.ndarray:
    """Return what each part of the cost is paid for, [steps, 5]."""
    slowest = steps[np.arange(len(steps)), (steps @ cost[1:3]).argmax(axis=1)]
    return np.column_stack((np.ones(len(steps)), slowest, steps[..., 0].max(axis=1), steps[..., 0].mean(axis=1)))
