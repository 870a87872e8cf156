"""The MoE layer of `moonep` and `balanced` on a GPU. It keeps SGLang's weights, quantisation and runners."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.kernels.ops.quantization import fp8_kernel
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.dp_attention import get_is_extend_in_batch
from sglang.srt.layers.moe import get_deepep_mode
from sglang.srt.layers.moe.ep_moe.layer import DeepEPMoE
from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatcher
from sglang.srt.runtime_context import get_parallel, get_server_args

from sglang_ep.layers.moe.balanced_layer import BalancedLayer, dispatch_nodes, is_low_latency, planner_options
from sglang_ep.layers.moe.costs import GPU_COSTS
from sglang_ep.layers.moe.gpu.carrier import Carrier, TorchCarrier
from sglang_ep.layers.moe.gpu.collectives import Collectives
from sglang_ep.layers.moe.gpu.deepep import DeepEPCarrier
from sglang_ep.layers.moe.gpu.dispatcher import DeviceDispatcher
from sglang_ep.layers.moe.gpu.runners import ROW_RUNNERS, SCALE_GROUP, RowRunner
from sglang_ep.layers.moe.gpu.support import check_experts, uses_deepep
from sglang_ep.layers.moe.gpu.wide_layer import expert_tensors, widen
from sglang_ep.layers.moe.moonep.slots import PrefetchSlots
from sglang_ep.settings import Settings, prefetch_slots


class DeviceMoE(BalancedLayer, DeepEPMoE):
    """A fused shared expert is planned as one more expert, which only its own rank asks for."""

    costs = GPU_COSTS
    planner: DeviceDispatcher | None = None

    def __init__(self, **options: Any) -> None:
        self._uses_deepep = uses_deepep(Settings.of(get_server_args()).ep_transport)
        super().__init__(**options)
        check_experts(self)
        self._rows: RowRunner | None = None
        # In a list, or it would become a submodule, and its tensors parameters of the model.
        self._wide: list[Any] = [None]

    @property
    def shared_slots(self) -> int:
        return int(self.num_fused_shared_experts)

    def create_dispatcher(self, create_sglangs: Callable[[], Any]) -> Any:
        """Without DeepEP nothing is dispatched by it, but quantisation methods still tell it their format."""
        return create_sglangs() if self._uses_deepep else StandardDispatcher(self.moe_runner_config)

    def weights_changed(self) -> None:
        """After each load and its post-processing, which may have replaced any tensor."""
        if not get_deepep_mode().enable_normal():
            return
        slots = prefetch_slots(get_server_args())
        wide = self._wide[0] = widen(self, slots, self._wide[0])
        self._rows = ROW_RUNNERS[self.runner_backend.value](wide)
        collectives, tensors = Collectives(get_parallel().tp_group.device_group), list(expert_tensors(wide).values())
        carrier = self._carrier(collectives, wide.num_local_experts, self._rows.fp8)
        if self.planner is None:
            prefetch = PrefetchSlots(collectives, tensors, slots, dispatch_nodes())
            options = planner_options(self.costs)
            self.planner = DeviceDispatcher(collectives, carrier, prefetch, tensors[0].device, **options)
        self.planner.carrier, self.planner.slots.tensors = carrier, tensors
        self.planner.weights_changed()

    def forward_impl(self, hidden_states: torch.Tensor, topk_output: Any) -> torch.Tensor:
        if is_low_latency():
            routes = topk_output._replace(topk_ids=self.replicas_for(topk_output.topk_ids))
            dispatched = self.dispatcher.dispatch(hidden_states=hidden_states, topk_output=routes)
            return self.dispatcher.combine(
                combine_input=self.quant_method.apply(layer=self, dispatch_output=dispatched)
            )
        if self.planner is None or self._rows is None:
            raise RuntimeError(f"{self.layer_name} was run before its weights were loaded")
        # In prefill the reads hide behind the arithmetic, and the plan without them is exact and quicker.
        expert_cost = 0 if get_is_extend_in_batch() else self.costs.read
        arrived, row_counts, combine = self.planner.dispatch(
            hidden_states, topk_output.topk_ids, topk_output.topk_weights, self.placement, expert_cost
        )
        return combine(self._rows(arrived, row_counts))

    def _carrier(self, collectives: Collectives, rows: int, fp8: bool) -> Carrier:
        if self._uses_deepep:
            return DeepEPCarrier(self.dispatcher, collectives.size * rows, fp8)
        return TorchCarrier(collectives, rows, _quantise if fp8 else None)


def _quantise(hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    packed = deep_gemm_wrapper.DEEPGEMM_SCALE_UE8M0
    return fp8_kernel.sglang_per_token_group_quant_fp8(
        hidden, SCALE_GROUP, column_major_scales=packed, scale_tma_aligned=packed, scale_ue8m0=packed
    )
