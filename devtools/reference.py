"""Measure a server's tokens against transformers, in float32."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

# In log-probability. Only the order of rounding may differ, so only between tokens this close may the choice.
NEAR_TIE = 1e-3


class Reference:
    def __init__(self, model: str | Path) -> None:
        self._model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).requires_grad_(False)

    def shortfalls(self, prompt: list[int], tokens: list[int]) -> torch.Tensor:
        """[tokens] how far each is below the likeliest one, after the tokens before it. 0 is the greedy choice."""
        logits = self._model(torch.tensor([prompt + tokens[:-1]]), logits_to_keep=len(tokens)).logits[0]
        return logits.amax(dim=-1) - logits[range(len(tokens)), tokens]
