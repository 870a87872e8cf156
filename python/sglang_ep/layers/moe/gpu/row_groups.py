"""Group the routes that have arrived by physical row, in the layout of a grouped GEMM."""

from typing import NamedTuple

import numpy as np
import torch

from sglang_ep.kernels.dispatch import kernels_for
from sglang_ep.layers.moe.gpu.carrier import Arrived
from sglang_ep.layers.moe.gpu.dispatcher import upload


class RowGroups(NamedTuple):
    """hidden: [routes and padding, hidden], with its scales. Padding is not initialised, and no result uses it.

    row_of: int32 [routes and padding] the physical row whose weights compute each. places: [tokens, top_k].
    """

    hidden: torch.Tensor
    scales: torch.Tensor | None
    row_of: torch.Tensor
    places: torch.Tensor


def group_rows(arrived: Arrived, row_counts: np.ndarray, alignment: int) -> RowGroups:
    """row_counts: [rows]. Each group is padded to a multiple of `alignment`."""
    hidden, scales, device = arrived.hidden, arrived.scales, arrived.hidden.device
    blocks, kernels = -(-row_counts // alignment), kernels_for(device)
    total = int(blocks.sum()) * alignment
    starts, row_of_block = upload(
        ((blocks.cumsum() - blocks) * alignment, np.arange(len(blocks)).repeat(blocks)), device
    )
    grouped, grouped_scales = hidden.new_empty((total, hidden.shape[1])), None
    if scales is not None and scales.is_floating_point():
        grouped_scales = scales.new_empty((total, scales.shape[1]))
    elif scales is not None:
        # DeepGEMM takes packed exponents by column, and padding's must be valid.
        grouped_scales = scales.new_zeros((scales.shape[1], total)).T
    counted = kernels.count_routes(arrived.rows, len(row_counts))
    places = kernels.gather_rows(counted, starts, hidden, grouped, scales, grouped_scales)
    return RowGroups(grouped, grouped_scales, row_of_block.repeat_interleave(alignment), places)
