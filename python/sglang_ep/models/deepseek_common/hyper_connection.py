"""Manifold-constrained hyper-connections: a token's residual is several streams, mixed by weights computed from it.

The streams lie side by side, [tokens, streams * hidden].
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import nn
from torch.nn.functional import linear, rms_norm

from sglang_ep.layers.communicator import Carried

if TYPE_CHECKING:
    from transformers import PretrainedConfig


class StreamMixer(nn.Module):
    """Collapses the streams into one. more_gates: the size of each further set of weights that it works out."""

    def __init__(self, config: "PretrainedConfig", more_gates: tuple[int, ...] = ()) -> None:
        super().__init__()
        self._streams, self._eps, self._norm_eps = config.hc_mult, config.hc_eps, config.rms_norm_eps
        self._sizes = [config.hc_mult, *more_gates]
        self.fn = _float32(sum(self._sizes), config.hc_mult * config.hidden_size)
        self.base = _float32(sum(self._sizes))
        self.scale = _float32(len(self._sizes))

    def forward(self, stream: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Returns [tokens, hidden], and the further sets' logits."""
        logits = linear(rms_norm(stream.float(), stream.shape[1:], eps=self._norm_eps), self.fn)
        parts = zip(logits.split(self._sizes, dim=1), self.scale, self.base.split(self._sizes), strict=True)
        collapse, *more = (torch.addcmul(base, part, scale) for part, scale, base in parts)
        weights = collapse.sigmoid() + self._eps
        return (weights[:, None] @ self.split(stream).float()).squeeze(1).to(stream.dtype), more

    def split(self, stream: torch.Tensor) -> torch.Tensor:
        return stream.unflatten(1, (self._streams, -1))


class HyperMixer(StreamMixer):
    """A `StreamMixer` that also gives each stream's part of a sublayer's output, and how the streams mix."""

    def __init__(self, config: "PretrainedConfig") -> None:
        super().__init__(config, (config.hc_mult, config.hc_mult**2))
        self._iterations = config.hc_sinkhorn_iters

    def doubly_stochastic(self, logits: torch.Tensor) -> torch.Tensor:
        """Sinkhorn's iteration, so that no stream grows. Returns [tokens, from stream, to stream]."""
        mix = self.split(logits).softmax(dim=2) + self._eps
        for axis in (1, *(2, 1) * (self._iterations - 1)):
            mix /= mix.sum(dim=axis, keepdim=True).add_(self._eps)
        return mix


class HyperConnection(NamedTuple):
    mixer: HyperMixer
    norm: Callable[[torch.Tensor], torch.Tensor]

    def read(self, stream: torch.Tensor) -> tuple[torch.Tensor, Carried]:
        hidden, (output_gate, mix) = self.mixer(stream)
        carried = stream, 2 * output_gate.sigmoid(), self.mixer.doubly_stochastic(mix)
        return self.norm(hidden) if len(hidden) else hidden, carried

    def write(self, carried: Carried, output: torch.Tensor) -> torch.Tensor:
        stream, output_gate, mix = carried
        mixed = mix.mT @ self.mixer.split(stream).float()
        return mixed.addcmul_(output_gate[:, :, None], output[:, None]).flatten(1).to(stream.dtype)


def _float32(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=torch.float32), requires_grad=False)
