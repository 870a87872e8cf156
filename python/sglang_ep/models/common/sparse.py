"""A router and its experts."""

from typing import Any

import torch
from sglang.srt.configs.shared_experts import SharedExpertsConfig
from sglang.srt.layers.moe.ep_moe import layer as ep_moe
from sglang.srt.layers.moe.topk import TopK, TopKOutputFormat
from sglang.srt.layers.moe.utils import get_num_fused_shared_experts, has_per_rank_fused_shared_slots
from sglang.srt.runtime_context import get_exec, get_model, get_parallel
from torch import nn

from sglang_ep import compat
from sglang_ep.layers.moe.expert_tensors import expert_tensors


class SparseBlock(nn.Module):
    """The launch's flags decide which class computes the experts, and whether a shared one is fused with them.

    gate: gives the router's logits. routing: options of SGLang's `TopK`. expert_options: those of its `FusedMoE`.
    """

    def __init__(
        self,
        index: int,
        gate: nn.Module,
        routing: dict[str, Any],
        *,
        hidden: int,
        width: int,
        experts: int,
        top_k: int,
        prefix: str,
        quant_config: Any = None,
        shared_weight: float = 1.0,
        **expert_options: Any,
    ) -> None:
        super().__init__()
        fused, ranks = get_num_fused_shared_experts(), get_parallel().moe_ep_size
        self._shared_slot_on_each_rank = has_per_rank_fused_shared_slots(fused)
        # With no all-to-all every rank computes the shared expert for every token, and the results are summed.
        self._shared_weight = shared_weight / (1 if self._shared_slot_on_each_rank else ranks)
        # A draft's experts stay where they are, and so have no replicas.
        redundant = 0 if compat.building_draft() else get_exec().moe.ep_num_redundant_experts
        self.gate = gate
        self.experts: Any = ep_moe.get_moe_impl_class(quant_config)(
            num_experts=experts + redundant + fused * (ranks if self._shared_slot_on_each_rank else 1),
            num_fused_shared_experts=fused,
            top_k=top_k + fused,
            hidden_size=hidden,
            intermediate_size=width,
            layer_id=index,
            quant_config=quant_config,
            prefix=f"{prefix}.experts",
            **expert_options,
        )
        self.experts.checkpoint_width, self.experts.checkpoint_experts = width, experts
        # Only some of SGLang's routers can add the shared expert's column, so none is asked to. Waterfill does.
        layout = get_model().shared_experts
        with get_model().override(shared_experts=layout if layout.use_waterfill else SharedExpertsConfig()):
            self.topk = TopK(top_k, layer_id=index, output_format=TopKOutputFormat.STANDARD, **routing)
        self.topk.bind_runner_backend(self.experts.runner_backend)

    def forward(self, hidden: torch.Tensor, token_ids: torch.Tensor | None = None) -> torch.Tensor:
        """token_ids: [tokens], which a custom routing function is then given in place of `hidden`."""
        if len(hidden):
            routes = self.topk(hidden if token_ids is None else token_ids, self.gate(hidden)[0])
        else:
            # A rank with no tokens still goes on: it has experts to serve.
            routes = self.topk.empty_topk_output(hidden.device)
        return self.experts(hidden, self._with_shared(routes) if self.experts.num_fused_shared_experts else routes)

    def expert_tensors(self) -> list[torch.Tensor]:
        routed = self.experts.num_local_experts - self.experts.num_fused_shared_experts
        return [tensor[:routed] for tensor in expert_tensors(self.experts).values()]

    def _with_shared(self, routes: Any) -> Any:
        """Add the shared expert's route, after the remap and the recorder have seen the others.

        Its slot follows all placed ones, or each rank's own.
        """
        if self.topk.enable_waterfill:
            routes.topk_weights[:, -self.experts.num_fused_shared_experts :] = self._shared_weight
            return routes
        ids, rows, shared = routes.topk_ids, self.experts.num_local_experts, self.experts.num_experts - 1
        if self._shared_slot_on_each_rank:
            ids, shared = ids + ids.clamp(min=0) // (rows - 1), (self.experts.moe_ep_rank + 1) * rows - 1
        pad = torch.nn.functional.pad
        return routes._replace(
            topk_ids=pad(ids, (0, 1), value=shared),
            topk_weights=pad(routes.topk_weights, (0, 1), value=self._shared_weight),
        )
