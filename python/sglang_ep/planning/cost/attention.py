"""How long a layer's attention takes on an H100, in microseconds, on a rank that has all the heads.

`benchmark.fit_attention` fits these to the times that NVIDIA measured for ai-dynamo/aiconfigurator (commit 095f58a,
Apache-2.0). Other models are scaled from V3 or V4-Flash by their sizes.
"""

from typing import Any, NamedTuple

import numpy as np

from sglang_ep.planning.cost.model_shape import MODELS, ModelShape

# V4 attends to all of a context up to the first length. Past the second, its indexer takes a slower kernel.
_NEAR, _LONG = 2048, 4096


class Attention(NamedTuple):
    """A mean layer's, with V4's hyper-connections. A pair is a token and one before it in its request.

    near_us: more for each pair within the first tokens of context. context_us: for each earlier token of a request.
    long_us: more for a batch that has a long context. least_us: no batch is quicker.
    """

    fixed_us: float
    request_us: float
    token_us: float
    pair_us: float
    near_us: float
    context_us: float
    long_us: float
    least_us: float

    def of_request(self, start: Any, tokens: Any) -> Any:
        """Return what so many tokens of one request add, after its first `start`. Both are numbers or arrays."""
        depth = start + tokens / 2
        a_token = self.token_us + self.pair_us * depth + self.near_us * np.minimum(depth, _NEAR)
        return self.request_us + self.context_us * start + tokens * a_token

    def of_batch(self, requests_us: Any, deepest: Any) -> Any:
        """requests_us: the sum of `of_request`. deepest: the highest `start`."""
        return np.maximum(self.fixed_us + requests_us + self.long_us * (deepest > _LONG), self.least_us)


class AttentionSizes(NamedTuple):
    """The work of a token and of a pair in a mean layer, in the units of `requests.cost.first_guess`."""

    token: float
    pair: float


# Of the released checkpoints.
SIZES = {
    "v3": AttentionSizes(4.7e-7, 8.19e-11),
    "kimi-k2": AttentionSizes(2.94e-7, 4.1e-11),
    "v4-flash": AttentionSizes(3.14e-7, 2.48e-12),
    "v4-flash-fp8": AttentionSizes(3.14e-7, 2.48e-12),
    "v4-pro": AttentionSizes(8.97e-7, 3.06e-12),
    "granite": AttentionSizes(6.29e-9, 4.1e-12),
}
# By model, and then by phase.
FITTED = {
    "v3": {
        "prefill": Attention(424, 5.21, 0.327, 1.17e-4, 0, 0, 0, 632),
        "decode": Attention(106, 0, 0.435, 7.39e-5, 3.34e-5, 3.53e-4, 17.7, 104),
    },
    "v4-flash": {
        "prefill": Attention(102, 0, 0.538, 4.83e-6, 3.26e-5, 1.27e-5, 36.9, 154),
        "decode": Attention(134, 0, 0.437, 0, 9.26e-5, 0, 40, 131),
    },
}


def attention_of(model: ModelShape, sizes: AttentionSizes, phase: str) -> Attention:
    """Scale the nearer model's times. A pair costs its arithmetic in prefill, and reading the cache in decode."""
    like = MODELS["v4-flash" if model.packed_cache else "v3"]
    times, (token, pair) = FITTED[like.name][phase], np.divide(sizes, SIZES[like.name]).tolist()
    if phase == "decode":
        pair = model.kv_bytes / model.layers / (like.kv_bytes / like.layers)
    factors = 1, token, token, pair, pair, pair, 1, 1
    return Attention(*(time * factor for time, factor in zip(times, factors, strict=True)))
