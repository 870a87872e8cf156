"""Keep a sample of the routers' choices on the device. The balancer's kernels write it as they go.

Routes can give away a prompt, above all where a layer routes by the token's id. So a token's row is not its place in
the batch, each layer takes other tokens, and a sample is sorted before it leaves the server.
"""

import numpy as np
import torch

from sglang_ep.kernels.balance import step_word
from sglang_ep.planning.traffic.layer_traffic import SAMPLED_TOKENS

_LEAST_ROWS = 64
# A row is expected to be replaced within this many of a rank's tokens, however long ago the sample was last taken.
_LONGEST_PERIOD = 2**22


def sample_rows(ranks: int) -> int:
    """Return the tokens that each rank keeps of a layer."""
    return max(_power_of_two(-(-SAMPLED_TOKENS // ranks)), _LEAST_ROWS)


class Sampler:
    """Says at each step how sparsely to sample, so that all tokens since `restart` are about as likely to be kept.

    tokens: int16 [layers, rows, top_k], -1 for none. step: the kernels' `LayerTables.step`.
    """

    def __init__(self, tokens: torch.Tensor) -> None:
        self.tokens, self.step = tokens, tokens.new_zeros(1, dtype=torch.int64)
        self._position = self._seen = 0

    def before_step(self, own: int, share: float, ranks: int) -> None:
        """own: the tokens that this rank will route. share: their part of all ranks'."""
        self._seen += own
        period = _power_of_two(max(min(self._seen, _LONGEST_PERIOD), own, self.tokens.shape[1], 1))
        alone = round(256 * min(max(share * ranks - 1, 0) / max(ranks - 1, 1), 1))
        self.step.fill_(step_word(self._position, period, alone))
        self._position += own

    def clear(self) -> None:
        self.tokens.fill_(-1)
        self.step.zero_()
        self._position = self._seen = 0

    def restart(self) -> None:
        """Let the next tokens replace the sample, which stays until they have."""
        self._seen = 0


def without_order(tokens: np.ndarray) -> np.ndarray:
    """Sort each token's experts, and then each layer's tokens. tokens: [layers, rows, top_k]."""
    tokens = np.sort(tokens, axis=2)
    for layer in tokens:
        layer[:] = layer[np.lexsort(layer.T)]
    return tokens


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
