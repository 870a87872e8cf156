"""Rotary positions, plain or stretched by YaRN. Angles are computed for each batch: a table for V4 would be huge."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn


def rope_type(rope: Mapping[str, Any]) -> str:
    return str(rope.get("rope_type") or rope.get("type") or "default")


def yarn_gain(rope: Mapping[str, Any], strength: float) -> float:
    """What YaRN scales queries and keys by, to keep attention as sharp over a longer context."""
    return 1 + 0.1 * strength * math.log(max(rope["factor"], 1)) if rope_type(rope) == "yarn" else 1


class Rotary(nn.Module):
    """rope: a config's `rope_parameters`. interleaved: channels pair as (0, 1), not as (0, size / 2)."""

    inv_freq: torch.Tensor

    def __init__(self, size: int, rope: Mapping[str, Any], interleaved: bool = True) -> None:
        super().__init__()
        pairs = torch.arange(size // 2, dtype=torch.float32)
        frequencies = 1 / rope["rope_theta"] ** (2 * pairs / size)
        self._gain = 1.0
        if rope_type(rope) == "yarn":
            fast, slow = _yarn_band(size, rope)
            frequencies = frequencies.lerp(frequencies / rope["factor"], ((pairs - fast) / (slow - fast)).clamp(0, 1))
            self._gain = rope.get("attention_factor") or _rotary_gain(rope)
        # By this name, SGLang's weights checker knows that no checkpoint has it, and does not overwrite it.
        self.register_buffer("inv_freq", frequencies, persistent=False)
        self._interleaved = interleaved

    def freqs_cis(self, positions: torch.Tensor) -> torch.Tensor:
        """positions: [tokens]. Returns complex [tokens, 1, size / 2]."""
        angles = positions[:, None, None].float() * self.inv_freq
        return torch.polar(torch.full_like(angles, self._gain), angles)

    def forward(self, x: torch.Tensor, freqs_cis: torch.Tensor) -> torch.Tensor:
        """Rotate the last `size` channels of x, [tokens, heads, channels]. They come back interleaved."""
        size = 2 * freqs_cis.shape[-1]
        kept, rotary = x.split_with_sizes([x.shape[-1] - size, size], dim=-1)
        real, imaginary = (rotary[..., 0::2], rotary[..., 1::2]) if self._interleaved else rotary.chunk(2, dim=-1)
        rotated = torch.view_as_real(torch.complex(real.float(), imaginary.float()) * freqs_cis)
        return torch.cat([kept, rotated.flatten(-2).to(x.dtype)], dim=-1)


def _yarn_band(size: int, rope: Mapping[str, Any]) -> tuple[float, float]:
    """Pairs before the band rotate often enough within the trained context to be kept. Those after it are slowed."""

    def pair_with(turns: float) -> float:
        return size / 2 * math.log(rope["original_max_position_embeddings"] / (math.tau * turns), rope["rope_theta"])

    fast, slow = pair_with(rope.get("beta_fast") or 32), pair_with(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, size - 1)
    return fast, slow if slow != fast else slow + 1e-3


def _rotary_gain(rope: Mapping[str, Any]) -> float:
    """The softmax's scale already applies `mscale_all_dim`'s gain to every channel, so it is divided out here."""
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return yarn_gain(rope, rope["mscale"]) / yarn_gain(rope, rope["mscale_all_dim"])
    return yarn_gain(rope, 1)
