"""How a sublayer reads from the residual stream and writes back to it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch

# Whatever `write` needs from `read`. Each tensor has one row for each token, so the communicator can move it.
Carried = tuple[torch.Tensor, ...]


class Connection(Protocol):
    """The stream is [tokens, ...]: one vector a token, or several under hyper-connections."""

    def read(self, stream: torch.Tensor) -> tuple[torch.Tensor, Carried]:
        """Returns the sublayer's input, [tokens, hidden], and what to carry past the sublayer."""

    def write(self, carried: Carried, output: torch.Tensor) -> torch.Tensor:
        """output: [tokens, hidden], fully reduced. Returns the new stream."""


@dataclass(frozen=True)
class PreNorm:
    """stream + scale * sublayer(norm(stream))"""

    norm: Callable[[torch.Tensor], torch.Tensor]
    scale: float = 1.0

    def read(self, stream: torch.Tensor) -> tuple[torch.Tensor, Carried]:
        # GPU norm kernels cannot launch on no tokens.
        return self.norm(stream) if len(stream) else stream, (stream,)

    def write(self, carried: Carried, output: torch.Tensor) -> torch.Tensor:
        return torch.add(carried[0], output, alpha=self.scale)
