"""RMSNorm and rotary embedding, one call each. In decode torch spends longer dispatching their steps than on them."""

import numpy as np
import torch

from sglang_ep.jit import cached


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    """x: float32 [tokens, hidden]; weight: float32 [hidden]."""
    return torch.from_numpy(_rms_norm(np.ascontiguousarray(x.numpy()), weight.detach().numpy(), eps))


def rotate(x: torch.Tensor, positions: torch.Tensor, cos_sin: torch.Tensor) -> torch.Tensor:
    """Rotate each head's column i together with its column i + D/2.

    x: float32 [tokens, heads * D]; positions: int64 [tokens]; cos_sin: float32 [context, D], cosines first.
    """
    return torch.from_numpy(_rotate(np.ascontiguousarray(x.numpy()), positions.numpy(), cos_sin.numpy()))


@cached(fastmath={"reassoc", "contract"})
def _rms_norm(x: np.ndarray, weight: np.ndarray, eps: float) -> np.ndarray:
    if x.shape[1] != len(weight):
        raise ValueError("The norm's weight and its input differ in width")
    out = np.empty_like(x)
    for token in range(len(x)):
        squares = np.float32(0)
        for column in range(len(weight)):
            squares += x[token, column] * x[token, column]
        scale = np.float32(1 / np.sqrt(squares / len(weight) + eps))
        for column in range(len(weight)):
            out[token, column] = x[token, column] * scale * weight[column]
    return out


@cached()
def _rotate(x: np.ndarray, positions: np.ndarray, cos_sin: np.ndarray) -> np.ndarray:
    half = cos_sin.shape[1] // 2
    if len(positions) != len(x) or x.shape[1] % (2 * half):
        raise ValueError("The rotary embedding needs one position a token, and whole heads")
    out = np.empty_like(x)
    for token, position in enumerate(positions):
        if not 0 <= position < len(cos_sin):
            raise ValueError("A position lies outside the rotary embedding's table")
        cos, sin = cos_sin[position, :half], cos_sin[position, half:]
        for head in range(0, x.shape[1], 2 * half):
            first, second = x[token, head:], x[token, head + half :]
            first_out, second_out = out[token, head:], out[token, head + half :]
            for column in range(half):
                first_out[column] = first[column] * cos[column] - second[column] * sin[column]
                second_out[column] = second[column] * cos[column] + first[column] * sin[column]
    return out
