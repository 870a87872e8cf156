"""Unquantised experts on the CPU, in the shape of one of SGLang's quantisation methods."""

from typing import Any

import torch
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.utils import set_weight_attrs

from sglang_ep.layers.moe.rows import RowLayout
from sglang_ep.layers.moe.runner import run_experts


class CpuExpertMethod(FusedMoEMethodBase):
    """Owns a rank's P/R + B physical rows.

    The layer's parameters are views of the placed rows, so SGLang's loader and EPLB never see a prefetch row.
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
            rows = torch.empty((num_experts + self._prefetch_slots, *shape), dtype=self._dtype)
            # Touched now, so that they count as used when the KV cache is sized.
            rows[num_experts:] = 0
            parameter = torch.nn.Parameter(rows[:num_experts], requires_grad=False)
            set_weight_attrs(parameter, attributes)
            layer.register_parameter(name, parameter)
            self.rows.append(rows)

    def create_moe_runner(self, layer: torch.nn.Module, moe_runner_config: Any) -> None:
        """SGLang's runners are all for accelerators."""

    def process_weights_after_loading(self, layer: Any) -> None:
        """Ends every update, also one that wrote to the parameters without the layer's weight loader."""
        layer.weights_changed()
        for parameter, rows in zip((layer.w13_weight, layer.w2_weight), self.rows, strict=True):
            if parameter.data_ptr() != rows.data_ptr():
                raise RuntimeError(f"The loader replaced the experts' storage in {layer.layer_name}; use another")

    def apply(self, layer: torch.nn.Module, dispatch_output: RowLayout) -> torch.Tensor:
        return run_experts(dispatch_output, *self.rows)
