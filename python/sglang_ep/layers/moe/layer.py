"""The portable platform's MoE layer, which takes the place of SGLang's `FusedMoE` in its model files and ours."""

from typing import Any

import numpy as np
import torch
from sglang.srt.layers.moe import get_moe_a2a_backend
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.runtime_context import get_parallel, get_server_args, process_model_config

from sglang_ep.kernels.cpu.precision import require_fit, storage_dtype
from sglang_ep.layers.moe.balanced_layer import BalancedLayer, dispatch_nodes, is_low_latency, planner_options
from sglang_ep.layers.moe.costs import CPU_COSTS
from sglang_ep.layers.moe.dispatch import AllToAllDispatcher, Dispatcher, LocalDispatcher, Routes
from sglang_ep.layers.moe.host_transport import host_transport
from sglang_ep.layers.moe.ids import PlacedSlots
from sglang_ep.layers.moe.method import CpuExpertMethod
from sglang_ep.layers.moe.moonep.dispatcher import MoonEPDispatcher
from sglang_ep.layers.moe.moonep.slots import PrefetchSlots
from sglang_ep.layers.moe.transport import Transport
from sglang_ep.settings import LaunchError, plans_dispatch, prefetch_slots, uses_host_sockets, wants_moonep

# The constructor arguments of FusedMoE that change the maths, and the only values that the runner computes.
_PLAIN_SWIGLU = {
    "quant_config": None,
    "with_bias": False,
    "activation": "silu",
    "is_gated": True,
    "apply_router_weight_on_input": False,
    "no_combine": False,
    "use_presharded_weights": False,
    "gemm1_alpha": None,
    "gemm1_beta": None,
    "gemm1_clamp_limit": None,
    "use_weight_loader_fused": False,
}


class ExpertParallelMoE(BalancedLayer, FusedMoE):
    """Off CUDA, SGLang's model files apply `routed_scaling_factor` themselves, so this layer does not."""

    costs = CPU_COSTS
    dispatcher: Dispatcher
    planner: MoonEPDispatcher | None = None

    def __init__(self, **options: Any) -> None:
        server_args = get_server_args()
        for name, supported in _PLAIN_SWIGLU.items():
            if options.get(name, supported) != supported:
                who = "MoonEP" if wants_moonep(server_args) else "The portable platform"
                raise LaunchError(f"{who} cannot run experts that are built with {name}={options[name]!r}")
        dtype = storage_dtype(
            options.get("params_dtype") or torch.get_default_dtype(),
            process_model_config().hf_text_config.dtype,
        )
        super().__init__(**options, quant_method=CpuExpertMethod(prefetch_slots(server_args), dtype))

    def create_dispatcher(self) -> Dispatcher:
        if get_moe_a2a_backend().is_none():
            return LocalDispatcher(self.moe_ep_rank, self.moe_ep_size)
        args, group = get_server_args(), get_parallel().moe_ep_group.device_group
        transport = host_transport(group, args.dist_timeout) if uses_host_sockets(args) else Transport(group)
        if plans_dispatch(args):
            slots = PrefetchSlots(transport, self.quant_method.rows, prefetch_slots(args), dispatch_nodes())
            self.planner = MoonEPDispatcher(
                transport, slots, expert_cost=self.costs.read, **planner_options(self.costs)
            )
        return AllToAllDispatcher(transport)

    def weight_loader(
        self,
        param: torch.nn.Parameter,
        loaded_weight: torch.Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
    ) -> None:
        """Fill every slot that holds the expert.

        SGLang's own loader fills only the nearest, and so leaves a second one on the same rank uninitialised.
        """
        name = f"{weight_name} of expert {expert_id}"
        width = self.intermediate_size_per_partition * self.moe_tp_size
        shape = [self.hidden_size, width] if shard_id == "w2" else [width, self.hidden_size]
        if list(loaded_weight.shape) != shape:
            raise ValueError(f"{name} has shape {list(loaded_weight.shape)}, but the config makes it {shape}")
        if self.params_dtype == torch.float32:
            require_fit(loaded_weight, param.dtype, name)
        self.weights_changed()
        for slot in np.flatnonzero(self.placement == expert_id).tolist():
            self._weight_loader_physical(param, loaded_weight, weight_name, shard_id, slot)

    def forward(self, hidden_states: torch.Tensor, topk_output: Any, pre_quant_input: None = None) -> torch.Tensor:
        """hidden_states: [tokens, hidden]; topk_output names placed slots, and -1 for padding.

        With no all-to-all backend the result is a partial sum, unless the layer was built with `reduce_results`.
        """
        ids, weights = topk_output.topk_ids.int().numpy(), topk_output.topk_weights.float().numpy()
        if self.num_fused_shared_experts:
            output = self._routed(hidden_states, self._placed_slots(ids[:, :-1]), weights[:, :-1])
            output += self.quant_method.apply_shared(hidden_states, weights[:, -1:])
        else:
            output = self._routed(hidden_states, ids, weights)
        if self.reduce_results and isinstance(self.dispatcher, LocalDispatcher):
            output = get_parallel().tp_group.all_reduce(output)
        return output.to(hidden_states.dtype)

    def _routed(self, hidden: torch.Tensor, slots: np.ndarray, weights: np.ndarray) -> torch.Tensor:
        dispatcher = self.dispatcher
        if self.planner and is_low_latency():
            slots = self.replicas_for(torch.from_numpy(slots)).int().numpy()
        elif self.planner:
            dispatcher = self.planner
        routes = Routes(hidden, PlacedSlots(np.ascontiguousarray(slots)), np.ascontiguousarray(weights))
        layout, combine = dispatcher.dispatch(routes, self.placement)
        return combine(self.run_moe_core(layout))

    def _placed_slots(self, ids: np.ndarray) -> np.ndarray:
        """Under all-to-all, SGLang's ids count a fused shared expert's slot on every rank."""
        return ids if isinstance(self.dispatcher, LocalDispatcher) else ids - ids.clip(0) // self.num_local_experts


def moe_layers(model: torch.nn.Module) -> list[ExpertParallelMoE]:
    return [module for module in model.modules() if isinstance(module, ExpertParallelMoE)]
