"""Unquantised experts on the CPU, as one of SGLang's quantisation methods."""

from collections.abc import Callable
from functools import partial

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner import MoeRunnerConfig
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput, StandardDispatchOutput
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase

from sglang_ep.kernels.cpu.storage import require_fit
from sglang_ep.layers.moe.cpu_runner import RowLayout, run_experts


class CpuExpertMethod(FusedMoEMethodBase):
    """Runs a layer's experts on the CPU. Off CUDA, SGLang's model files apply `routed_scaling_factor` themselves."""

    def __init__(self, dtype: torch.dtype) -> None:
        """dtype: the one that the weights are stored in."""
        self._dtype = dtype

    def create_weights(
        self,
        layer: FusedMoE,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        weight_loader: Callable[..., None],
        **attributes: object,
    ) -> None:
        width = intermediate_size_per_partition
        for name, shape in {"w13_weight": (2 * width, hidden_size), "w2_weight": (hidden_size, width)}.items():
            parameter = torch.nn.Parameter(torch.empty((num_experts, *shape), dtype=self._dtype), requires_grad=False)
            vars(parameter).update(attributes, weight_loader=partial(_check_and_load, layer, weight_loader))
            layer.register_parameter(name, parameter)

    def create_moe_runner(self, layer: FusedMoE, moe_runner_config: MoeRunnerConfig) -> None:
        """Keep only the activation's limit. SGLang's runners are all for accelerators, so none is made."""
        self._limit = moe_runner_config.swiglu_limit

    def apply(self, layer: FusedMoE, dispatch_output: StandardDispatchOutput) -> StandardCombineInput:
        hidden, routes = dispatch_output.hidden_states, dispatch_output.topk_output
        layout = RowLayout.group(routes.topk_ids, routes.topk_weights, layer.num_local_experts)
        output = run_experts(hidden, layout, layer.w13_weight, layer.w2_weight, self._limit)
        return StandardCombineInput(output.to(hidden.dtype))


def runs_on_cpu(module: torch.nn.Module) -> bool:
    """Whether the module is an MoE layer whose experts `CpuExpertMethod` runs."""
    return isinstance(getattr(module, "quant_method", None), CpuExpertMethod)


def _check_and_load(
    layer: FusedMoE,
    load: Callable[..., None],
    param: torch.nn.Parameter,
    loaded_weight: torch.Tensor,
    weight_name: str,
    shard_id: str,
    expert_id: int,
) -> None:
    """Check a weight before SGLang's loader has it, which would cut one too large and round one too precise."""
    name = f"{weight_name} of expert {expert_id}"
    width = layer.intermediate_size_per_partition * layer.moe_tp_size
    shape = [layer.hidden_size, width] if shard_id == "w2" else [width, layer.hidden_size]
    if list(loaded_weight.shape) != shape:
        raise ValueError(f"{name} has shape {list(loaded_weight.shape)}, but the config makes it {shape}")
    if layer.params_dtype == torch.float32:
        require_fit(loaded_weight, param.dtype, name)
    load(param, loaded_weight, weight_name, shard_id, expert_id)
