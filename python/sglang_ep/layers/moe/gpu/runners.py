"""Compute placed and prefetch rows alike with SGLang's runners. None of them applies `routed_scaling_factor` here:
under all-to-all the model file does, once.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from sglang.srt.layers.moe.moe_runner import MoeRunner
from sglang.srt.layers.moe.moe_runner.deep_gemm import DeepGemmRunnerInput
from sglang.srt.layers.moe.token_dispatcher.deepep import DeepEPNormalDispatchOutput
from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatchOutput
from sglang.srt.layers.moe.topk import StandardTopKOutput

from sglang_ep.kernels.dispatch import kernels_for
from sglang_ep.layers.moe.gpu.carrier import Arrived
from sglang_ep.layers.moe.gpu.row_groups import group_rows

# DeepGEMM's contiguous layout, and the group of FP8 activations that shares a scale.
ALIGNMENT = SCALE_GROUP = 128


class _Work(NamedTuple):
    """Passes through a quantisation method's `apply`, which reads only the first field."""

    hidden_states: torch.Tensor
    arrived: Arrived
    row_counts: np.ndarray


class RowRunner:
    """fp8: whether it takes its tokens quantised."""

    fp8 = False

    def __init__(self, wide_layer: Any) -> None:
        self._layer, self._method, rows = wide_layer, wide_layer.quant_method, wide_layer.num_local_experts
        self.runner_backend = wide_layer.runner_backend
        config = replace(
            wide_layer.moe_runner_config,
            # The runners skip an id of -1 only if they think that there are experts elsewhere.
            num_experts=rows * max(wide_layer.moe_ep_size, 2),
            num_local_experts=rows,
            routed_scaling_factor=None,
            layer=wide_layer,
        )
        self._runner = MoeRunner(self.runner_backend, config)

    def __call__(self, arrived: Arrived, row_counts: np.ndarray) -> torch.Tensor:
        """Returns each token's weighted sum over its routes on this rank, [tokens, hidden]."""
        if not len(arrived.hidden):
            return arrived.hidden.new_empty(arrived.hidden.shape, dtype=self._layer.params_dtype)
        # Only the method knows how to describe its weights, and it hands that description to its `runner`.
        own, self._method.runner = self._method.runner, self
        try:
            return self._method.apply(layer=self._layer, dispatch_output=_Work(arrived.hidden, arrived, row_counts))
        finally:
            self._method.runner = own

    def run(self, work: _Work, weights: Any) -> torch.Tensor:
        raise NotImplementedError


class TritonRows(RowRunner):
    def run(self, work: _Work, weights: Any) -> torch.Tensor:
        routes = StandardTopKOutput(work.arrived.weights, work.arrived.rows.int(), None)
        return self._runner.run(StandardDispatchOutput(work.hidden_states, None, routes), weights).hidden_states


class HummingRows(RowRunner):
    def __init__(self, wide_layer: Any) -> None:
        super().__init__(wide_layer)
        self.fp8 = wide_layer._humming_uses_deepep_fp8_dispatch

    def run(self, work: _Work, weights: Any) -> torch.Tensor:
        dispatched = DeepEPNormalDispatchOutput(*work.arrived, work.row_counts.tolist())
        return self._runner.run(dispatched, weights).hidden_states


class DeepGemmRows(RowRunner):
    def __init__(self, wide_layer: Any) -> None:
        super().__init__(wide_layer)
        self.fp8 = wide_layer.w13_weight.dtype != torch.bfloat16

    def run(self, work: _Work, weights: Any) -> torch.Tensor:
        hidden = work.hidden_states
        grouped, scales, row_of, places = group_rows(work.arrived, work.row_counts, ALIGNMENT)
        state = {
            "all_tokens": len(grouped),
            "hidden_states_shape": hidden.shape,
            "hidden_states_device": hidden.device,
            "hidden_states_dtype": hidden.dtype,
        }
        inputs = DeepGemmRunnerInput(
            grouped, scales, use_masked_gemm=False, m_indices=row_of, activation_scale_block_size=SCALE_GROUP
        )
        outputs = self._runner.runner_core.run(inputs, weights, state).hidden_states
        return kernels_for(hidden.device).weighted_sum(outputs, places, work.arrived.weights)


ROW_RUNNERS: dict[str, type[RowRunner]] = {"deep_gemm": DeepGemmRows, "triton": TritonRows, "humming": HummingRows}
