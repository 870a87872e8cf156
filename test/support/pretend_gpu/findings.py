"""What a rank notes while it serves."""

from typing import NamedTuple

import numpy as np
import torch


class Step(NamedTuple):
    """A forward pass of the target. logits: [tokens, vocabulary] after each token. An idle rank has none."""

    tokens: torch.Tensor
    logits: torch.Tensor


class Round(NamedTuple):
    """From sending some requests until all have ended.

    outputs: by request. replays: of graphs. placement, mode: at its end.
    """

    outputs: dict[str, list[int]]
    steps: list[Step]
    replays: int
    placement: np.ndarray
    mode: str

    @property
    def logits(self):
        """By the token that they follow."""
        return {token: row for step in self.steps for token, row in zip(step.tokens.tolist(), step.logits, strict=True)}


class Served(NamedTuple):
    """model_file, method: the model's module, and the class of its experts' quantisation method. log: ours.

    rounds: by what came before each. left_behind: a round for each of the experts' tensors, by its name.
    """

    model_file: str
    method: str
    log: list[str]
    rounds: dict[str, Round]
    left_behind: dict[str, Round]
