"""Unquantised experts on the CPU, in the shape of one of SGLang's quantisation methods."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.utils import set_weight_attrs

from sglang_ep.layers.moe.ids import LogicalIds
from sglang_ep.layers.moe.rows import RowLayout
from sglang_ep.layers.moe.runner import run_experts


class CpuExpertMethod(FusedMoEMethodBase):
    """Owns a rank's P/R + B physical rows.

    The layer's parameters are views of the placed rows, so SGLang's loader and EPLB never see a prefetch row.
    A fused shared expert has one more row, between the two kinds.
    """

    def __init__(self, prefetch_slots: int, dtype: torch.dtype) -> None:
        self._prefetch_slots, self._dtype = prefetch_slots, dtype
        self.rows: list[torch.Tensor] = []

    def create_weights(
        self,
        layer: torch.nn.Module,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        width = intermediate_size_per_partition
        for name, shape in {
            "w13_weight": (2 * width, hidden_size),
            "w2_weight": (hidden_size, width),
        }.items():
            rows = self._new_rows(num_experts, shape)
            parameter = torch.nn.Parameter(rows[:num_experts], requires_grad=False)
            set_weight_attrs(parameter, attributes)
            layer.register_parameter(name, parameter)
            self.rows.append(rows)

    def create_moe_runner(self, layer: torch.nn.Module, moe_runner_config: Any) -> None:
        """SGLang's runners are all for accelerators."""
        self._limit, self._shared = moe_runner_config.swiglu_limit, moe_runner_config.num_fused_shared_experts

    def store_as(self, layer: Any, dtype: torch.dtype, keep_values: bool) -> None:
        if dtype == self._dtype:
            return
        self._dtype = dtype
        for index, parameter in enumerate((layer.w13_weight, layer.w2_weight)):
            rows = self._new_rows(len(parameter), parameter.shape[1:])
            if keep_values:
                rows.copy_(self.rows[index])
            # In place: the prefetch slots hold this list too.
            self.rows[index], parameter.data = rows, rows[: len(parameter)]

    def _new_rows(self, experts: int, shape: Sequence[int]) -> torch.Tensor:
        rows = torch.empty((experts + self._prefetch_slots, *shape), dtype=self._dtype)
        # Touched now, so that they count as used when the KV cache is sized.
        rows[experts:] = 0
        return rows

    def process_weights_after_loading(self, layer: Any) -> None:
        """Ends every update, also one that wrote to the parameters without the layer's weight loader."""
        layer.weights_changed()
        for parameter, rows in zip((layer.w13_weight, layer.w2_weight), self.rows, strict=True):
            if parameter.data_ptr() != rows.data_ptr():
                raise RuntimeError(f"The loader replaced the experts' storage in {layer.layer_name}; use another")

    def apply(self, layer: torch.nn.Module, dispatch_output: RowLayout) -> torch.Tensor:
        layout, (gate_up, down) = dispatch_output, self.rows
        if self._shared:
            ends, row = layout.cu_seqlens, self._shared_row
            layout = replace(layout, cu_seqlens=np.insert(ends, row, ends[row - 1]))
        # A step that is not planned has the placed rows alone.
        rows = len(layout.cu_seqlens)
        return run_experts(layout, gate_up[:rows], down[:rows], self._limit)

    def apply_shared(self, hidden: torch.Tensor, weights: np.ndarray) -> torch.Tensor:
        """The fused shared expert, on this rank's own tokens. weights: [tokens, 1]."""
        layout = RowLayout.group(hidden, np.zeros(weights.shape, np.int32), weights, LogicalIds(np.full(1, -1)))
        gate_up, down = (rows[self._shared_row, None] for rows in self.rows)
        return run_experts(layout, gate_up, down, self._limit)

    @property
    def _shared_row(self) -> int:
        return len(self.rows[0]) - self._prefetch_slots - 1
