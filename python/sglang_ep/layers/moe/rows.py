"""What dispatch hands to the runner: this rank's routes, grouped by physical row."""

from dataclasses import dataclass

import numpy as np
import torch

from sglang_ep.kernels.cpu.routes import group_by_row
from sglang_ep.layers.moe.ids import LogicalIds


@dataclass(frozen=True)
class RowLayout:
    """A token is stored once, however many of its routes are here; the kernel gathers it for each.

    hidden: [tokens, hidden].
    token_of, weight_of: [routes] each route's row of `hidden`, and its router weight.
    cu_seqlens: [rows] the end offset of each physical row's routes.
    expert_ids: [rows] each row's logical expert. Metadata only: weights are always taken from the row itself.
    """

    hidden: torch.Tensor
    token_of: np.ndarray
    weight_of: np.ndarray
    cu_seqlens: np.ndarray
    expert_ids: LogicalIds

    @classmethod
    def group(
        cls, hidden: torch.Tensor, row_ids: np.ndarray, weights: np.ndarray, expert_ids: LogicalIds
    ) -> "RowLayout":
        """row_ids, weights: [tokens, top_k], with row -1 for a route that is dead or computed elsewhere."""
        grouped = group_by_row(np.ascontiguousarray(row_ids), np.ascontiguousarray(weights), len(expert_ids))
        token_of, weight_of, cu_seqlens = grouped
        return cls(hidden, token_of, weight_of, cu_seqlens, expert_ids)
