"""Compute a row layout's routes with SwiGLU experts, on the CPU."""

import torch
from torch.nn.functional import silu

from sglang_ep.kernels.cpu.matmul import grouped_matmul
from sglang_ep.kernels.cpu.routes import weighted_sum
from sglang_ep.layers.moe.rows import RowLayout


def run_experts(
    layout: RowLayout, gate_up: torch.Tensor, down: torch.Tensor, limit: float | None = None
) -> torch.Tensor:
    """gate_up: [rows, 2 * width, hidden]; down: [rows, hidden, width]; placed rows, then prefetch rows.

    limit: clamps the gate from above, and the up projection on both sides.
    Returns each token's weighted sum over its routes on this rank, float32 [tokens, hidden].
    """
    gate, up = grouped_matmul(layout.hidden, gate_up, layout.cu_seqlens, layout.token_of).chunk(2, dim=1)
    if limit:
        gate.clamp_(max=limit)
        up.clamp_(-limit, limit)
    outputs = grouped_matmul(silu(gate).mul_(up), down, layout.cu_seqlens)
    return torch.from_numpy(weighted_sum(outputs.numpy(), layout.token_of, layout.weight_of, len(layout.hidden)))
