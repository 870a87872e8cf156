"""Routes that have been counted, in a form from which any kernel finds a route's place with two loads."""

from typing import NamedTuple

import torch

BLOCK = 256


class Counted(NamedTuple):
    """The routes are taken in order, in blocks of `BLOCK`. Nothing is atomic, so the places are the same in every run.

    ids: [tokens, top_k], contiguous. -1 is a dead route.
    running: int32 [size + 1, blocks] each id's routes up to a block's end. The last row has the ids out of range.
    earlier: int32 [tokens, top_k] the routes with the same id that come before each one in its block.
    """

    ids: torch.Tensor
    running: torch.Tensor
    earlier: torch.Tensor

    @property
    def size(self) -> int:
        return len(self.running) - 1

    @property
    def totals(self) -> torch.Tensor:
        """[size + 1]"""
        return self.running[:, -1]


def blocks_of(ids: torch.Tensor) -> int:
    return max(-(-ids.numel() // BLOCK), 1)
