"""Measure a server's tokens against transformers, in float32."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

# In log-probability. Only the order of rounding may differ, so only between tokens this close may the choice.
NEAR_TIE = 1e-3
# The same for the scores of a router or an indexer, as a fraction of the largest.
INNER_TIE = 1e-5


class Tie(NamedTuple):
    """The last entry that a top-k kept, and the first that it dropped. call: which top-k of the forward pass."""

    margin: float
    call: int
    row: int


class Reference:
    def __init__(self, model: str | Path) -> None:
        self._model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).requires_grad_(False)

    def logits(self, tokens: list[int], last: int) -> torch.Tensor:
        """[last, vocabulary]"""
        return self._model(torch.tensor([tokens]), logits_to_keep=last).logits[0]

    def shortfalls(self, prompt: list[int], tokens: list[int]) -> torch.Tensor:
        """[tokens] how far each is below the likeliest one, after the tokens before it. 0 is the greedy choice."""
        logits = self.logits(prompt + tokens[:-1], len(tokens))
        return logits.amax(dim=-1) - logits[range(len(tokens)), tokens]

    def deciding_tie(self, prompt: list[int], tokens: list[int], within: float = INNER_TIE) -> Tie | None:
        """A near-tie inside the model which, settled the other way, makes every one of these tokens greedy."""
        return find_deciding_tie(lambda: self.shortfalls(prompt, tokens), NEAR_TIE, within)


def find_deciding_tie(errors: Callable[[], torch.Tensor], tolerance: float, within: float) -> Tie | None:
    """The closest tie that, settled the other way, brings all errors within the tolerance. errors: runs the model."""
    with TopK(within) as watched:
        errors()
    for tie in sorted(watched.ties):
        with TopK(flipped=tie):
            if errors().max() <= tolerance:
                return tie
    return None


class TopK(TorchFunctionMode):
    """Lists the ties that are `within` a margin, and settles one the other way. Each top-k must be of the last axis."""

    def __init__(self, within: float = 0, flipped: Tie | None = None) -> None:
        super().__init__()
        self._within, self._flipped, self._calls = within, flipped, 0
        self.ties: list[Tie] = []

    def __torch_function__(self, function: Any, _: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function not in (torch.topk, torch.Tensor.topk) or result.indices.shape == args[0].shape:
            return result
        self._calls += 1
        scores, kept = args[0].flatten(end_dim=-2), result.indices.shape[-1]
        best, order = scores.topk(kept + 1)
        margins = (best[:, -2] - best[:, -1]) / scores.nan_to_num(neginf=0).abs().amax(dim=-1)
        self.ties += [Tie(float(margins[row]), self._calls, int(row)) for row in (margins < self._within).nonzero()]
        if self._flipped and self._flipped.call == self._calls:
            row, others = self._flipped.row, [*range(kept - 1), kept]
            result.values.view(-1, kept)[row] = best[row, others]
            result.indices.view(-1, kept)[row] = order[row, others]
        return result
