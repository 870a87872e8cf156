"""DeepSeek's MLPs: a dense SwiGLU, and routed experts beside shared ones."""

import torch
from sglang.srt.layers.linear import MergedColumnParallelLinear, ReplicatedLinear, RowParallelLinear
from sglang.srt.layers.quantization.base_config import QuantizationConfig
from torch import nn
from torch.nn.functional import silu
from transformers import PretrainedConfig

from sglang_ep.layers.communicator import LayerScatterModes, ScatterMode
from sglang_ep.models.common.decoder import SparseBlock


class GatedMLP(nn.Module):
    """A dense MLP, or the shared experts.

    Sharded if every rank has every token, and its output is then a partial sum. Otherwise replicated.
    """

    def __init__(
        self,
        config: PretrainedConfig,
        width: int,
        modes: LayerScatterModes,
        quant_config: QuantizationConfig | None,
        prefix: str,
    ) -> None:
        super().__init__()
        group = "tp" if modes.mlp is ScatterMode.FULL else "replicated"
        options = {"bias": False, "quant_config": quant_config, "parallel_group": group}
        self.gate_up_proj = MergedColumnParallelLinear(
            config.hidden_size, [width, width], prefix=f"{prefix}.gate_up_proj", **options
        )
        self.down_proj = RowParallelLinear(
            width, config.hidden_size, reduce_results=False, prefix=f"{prefix}.down_proj", **options
        )
        self._limit = getattr(config, "swiglu_limit", None)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        if not len(hidden):
            return hidden
        gate, up = self.gate_up_proj(hidden)[0].chunk(2, dim=-1)
        if self._limit:
            gate, up = gate.clamp(max=self._limit), up.clamp(-self._limit, self._limit)
        return self.down_proj(silu(gate) * up)[0]


class Gate(ReplicatedLinear):
    """The router's linear layer. It scores in float32, since a near-tie that rounds otherwise changes the expert."""

    def __init__(self, config: PretrainedConfig, *, biased: bool) -> None:
        super().__init__(config.hidden_size, config.n_routed_experts, bias=False, params_dtype=torch.float32)
        bias = torch.empty(config.n_routed_experts, dtype=torch.float32)
        self.e_score_correction_bias = nn.Parameter(bias, requires_grad=False) if biased else None

    def forward(self, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        return super().forward(hidden.float())


class DeepseekMoE(SparseBlock):
    """routed_scaling_factor * routed experts + shared experts. routing: options of SGLang's `TopK`."""

    def __init__(
        self,
        config: PretrainedConfig,
        index: int,
        gate: Gate,
        routing: dict[str, object],
        modes: LayerScatterModes,
        quant_config: QuantizationConfig | None,
        prefix: str,
    ) -> None:
        self._scale = config.routed_scaling_factor
        super().__init__(
            index,
            gate,
            # The scale is applied once, in `forward`: SGLang's routers and runners differ in whether they apply it.
            routing | {"correction_bias": gate.e_score_correction_bias, "routed_scaling_factor": 1.0},
            hidden=config.hidden_size,
            width=config.moe_intermediate_size,
            experts=config.n_routed_experts,
            top_k=config.num_experts_per_tok,
            prefix=prefix,
            quant_config=quant_config,
            shared_weight=1 / self._scale,
            swiglu_limit=getattr(config, "swiglu_limit", None) or None,
        )
        self.shared_experts = None
        if config.n_shared_experts and not self.experts.num_fused_shared_experts:
            width = config.moe_intermediate_size * config.n_shared_experts
            self.shared_experts = GatedMLP(config, width, modes, quant_config, f"{prefix}.shared_experts")

    def forward(self, hidden: torch.Tensor, token_ids: torch.Tensor | None = None) -> torch.Tensor:
        if self.shared_experts is None:
            return super().forward(hidden, token_ids) * self._scale
        # The shared ones first: SGLang's runners may write over `hidden`.
        return torch.add(self.shared_experts(hidden), super().forward(hidden, token_ids), alpha=self._scale)
