"""A router and its experts."""

from typing import Any

import torch
from sglang.srt.layers.linear import ReplicatedLinear
from sglang.srt.layers.moe.ep_moe import layer as ep_moe
from sglang.srt.layers.moe.topk import TopK
from sglang.srt.runtime_context import get_exec
from torch import nn


class SparseBlock(nn.Module):
    """Routes by the softmax of the top k logits. The launch's flags decide which class computes the experts."""

    def __init__(self, index: int, *, hidden: int, width: int, experts: int, top_k: int, prefix: str) -> None:
        super().__init__()
        self.gate = ReplicatedLinear(hidden, experts, bias=False, prefix=f"{prefix}.gate")
        self.topk = TopK(top_k, layer_id=index, renormalize=True)
        self.experts: Any = ep_moe.get_moe_impl_class(None)(
            num_experts=experts + get_exec().moe.ep_num_redundant_experts,
            top_k=top_k,
            hidden_size=hidden,
            intermediate_size=width,
            layer_id=index,
            prefix=f"{prefix}.experts",
        )
        self.topk.bind_runner_backend(self.experts.runner_backend)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        # A rank with no tokens still goes on: it has experts to serve.
        routes = self.topk(hidden, self.gate(hidden)[0]) if len(hidden) else self.topk.empty_topk_output(hidden.device)
        return self.experts(hidden, routes)

    def expert_tensors(self) -> list[torch.Tensor]:
        return [parameter.data for parameter in self.experts.parameters()]
