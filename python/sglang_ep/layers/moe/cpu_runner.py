"""Compute a rank's routes with SwiGLU experts, on the CPU."""

from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import silu

from sglang_ep.kernels.cpu.matmul import group_by_row, grouped_matmul, weighted_sum
from sglang_ep.kernels.cpu.storage import as_float32


class RowLayout(NamedTuple):
    """A rank's routes, grouped by physical row. A token is stored once, however many of its routes are here.

    token_of, weight_of: [routes] each route's token, and its router weight.
    cu_seqlens: [rows] the end offset of each row's routes.
    """

    token_of: np.ndarray
    weight_of: np.ndarray
    cu_seqlens: np.ndarray

    @classmethod
    def group(cls, row_ids: torch.Tensor, weights: torch.Tensor, rows: int) -> "RowLayout":
        """row_ids, weights: [tokens, top_k], with row -1 for a route that is padding or computed elsewhere."""
        return cls(*group_by_row(np.ascontiguousarray(row_ids.numpy(), np.int32), as_float32(weights), rows))


def run_experts(
    hidden: torch.Tensor, layout: RowLayout, gate_up: torch.Tensor, down: torch.Tensor, limit: float | None = None
) -> torch.Tensor:
    """Each group is computed with the weights in its own row, so a prefetch slot is never mapped back to its source.

    hidden: [tokens, hidden]; gate_up: [rows, 2 * width, hidden]; down: [rows, hidden, width].
    limit: clamps the gate from above, and the up projection on both sides.
    Returns each token's weighted sum over its routes on this rank, float32 [tokens, hidden].
    """
    gate, up = grouped_matmul(hidden, gate_up, layout.cu_seqlens, layout.token_of).chunk(2, dim=1)
    if limit:
        gate.clamp_(max=limit)
        up.clamp_(-limit, limit)
    outputs = grouped_matmul(silu(gate).mul_(up), down, layout.cu_seqlens)
    return torch.from_numpy(weighted_sum(outputs.numpy(), layout.token_of, layout.weight_of, len(hidden)))


def warm_up_runner(weight_dtype: torch.dtype) -> None:
    """Compile the runner's kernels, or load them from Numba's cache, with the argument types that serving uses."""
    one = torch.ones(1, 1, dtype=torch.float32)
    gate_up, down = (torch.zeros(1, size, 1, dtype=weight_dtype) for size in (2, 1))
    run_experts(one, RowLayout.group(one.int() - 1, one, 1), gate_up, down)
