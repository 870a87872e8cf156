"""What the DeepSeek model files share: rotary positions, the MLPs, and their checkpoints' layout."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from sglang.srt.layers.linear import MergedColumnParallelLinear, ReplicatedLinear, RowParallelLinear
from sglang.srt.layers.quantization.base_config import QuantizationConfig
from sglang.srt.runtime_context import get_exec
from torch import nn
from torch.nn.functional import silu
from transformers import PretrainedConfig

from sglang_ep.layers.communicator import LayerScatterModes, ScatterMode
from sglang_ep.models.common.decoder import SparseBlock
from sglang_ep.models.deepseek_config import rope_type
from sglang_ep.models.loading.loader import WeightLoaderMixin
from sglang_ep.models.loading.names import DEEPSEEK_V2, DEEPSEEK_V4, Naming


def yarn_gain(rope: Mapping[str, Any], strength: float) -> float:
    """What YaRN scales queries and keys by, to keep attention as sharp over a longer context."""
    return 1 + 0.1 * strength * math.log(max(rope["factor"], 1)) if rope_type(rope) == "yarn" else 1


class Rotary(nn.Module):
    """Rotary positions, plain or stretched by YaRN. Angles are computed for each batch: a table for V4 would be huge.

    rope: a config's `rope_parameters`. interleaved: channels pair as (0, 1), not as (0, size / 2).
    """

    inv_freq: torch.Tensor

    def __init__(self, size: int, rope: Mapping[str, Any], interleaved: bool = True) -> None:
        super().__init__()
        pairs = torch.arange(size // 2, dtype=torch.float32)
        frequencies = 1 / rope["rope_theta"] ** (2 * pairs / size)
        self._gain = 1.0
        if rope_type(rope) == "yarn":
            fast, slow = _yarn_band(size, rope)
            frequencies = frequencies.lerp(frequencies / rope["factor"], ((pairs - fast) / (slow - fast)).clamp(0, 1))
            self._gain = rope.get("attention_factor") or _rotary_gain(rope)
        # By this name, SGLang's weights checker knows that no checkpoint has it, and does not overwrite it.
        self.register_buffer("inv_freq", frequencies, persistent=False)
        self._interleaved = interleaved

    def freqs_cis(self, positions: torch.Tensor) -> torch.Tensor:
        """positions: [tokens]. Returns complex [tokens, 1, size / 2]."""
        angles = positions[:, None, None].float() * self.inv_freq
        return torch.polar(torch.full_like(angles, self._gain), angles)

    def forward(self, x: torch.Tensor, freqs_cis: torch.Tensor) -> torch.Tensor:
        """Rotate the last `size` channels of x, [tokens, heads, channels]. They come back interleaved."""
        size = 2 * freqs_cis.shape[-1]
        kept, rotary = x.split_with_sizes([x.shape[-1] - size, size], dim=-1)
        real, imaginary = (rotary[..., 0::2], rotary[..., 1::2]) if self._interleaved else rotary.chunk(2, dim=-1)
        rotated = torch.view_as_real(torch.complex(real.float(), imaginary.float()) * freqs_cis)
        return torch.cat([kept, rotated.flatten(-2).to(x.dtype)], dim=-1)


def _yarn_band(size: int, rope: Mapping[str, Any]) -> tuple[float, float]:
    """Pairs before the band rotate often enough within the trained context to be kept. Those after it are slowed."""

    def pair_with(turns: float) -> float:
        return size / 2 * math.log(rope["original_max_position_embeddings"] / (math.tau * turns), rope["rope_theta"])

    fast, slow = pair_with(rope.get("beta_fast") or 32), pair_with(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, size - 1)
    return fast, slow if slow != fast else slow + 1e-3


def _rotary_gain(rope: Mapping[str, Any]) -> float:
    """The softmax's scale already applies `mscale_all_dim`'s gain to every channel, so it is divided out here."""
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return yarn_gain(rope, rope["mscale"]) / yarn_gain(rope, rope["mscale_all_dim"])
    return yarn_gain(rope, 1)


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


class DeepseekV2WeightLoaderMixin(WeightLoaderMixin):
    """For V2, V3 and V4. NextN layers are stored after the target's, and the target skips them."""

    config: PretrainedConfig

    @property
    def checkpoint_naming(self) -> Naming:  # type: ignore[override]
        naming = DEEPSEEK_V4 if self.config.model_type == "deepseek_v4" else DEEPSEEK_V2
        drafts = stored_layers(self.config)[self.config.num_hidden_layers :]
        return replace(naming, skipped=(*naming.skipped, *drafts))

    @classmethod
    def shared_experts_fusion_disable_reason(
        cls, config: PretrainedConfig, quant_config: QuantizationConfig | None
    ) -> str | None:
        """Say why the shared experts cannot be fused, if so. SGLang asks before it builds the model."""
        if not get_exec().moe.enforce_shared_experts_fusion:
            return "sglang-ep's model files fuse the shared expert only under --enforce-shared-experts-fusion."
        return None

    @classmethod
    def num_fusable_shared_experts(cls, config: PretrainedConfig) -> int:
        return int(config.n_shared_experts or 0)


def stored_layers(config: PretrainedConfig) -> list[str]:
    """How the names of each layer's tensors begin, those of NextN layers last."""
    layers = config.num_hidden_layers + (getattr(config, "num_nextn_predict_layers", 0) or 0)
    return [f"^model.layers.{index}." for index in range(layers)]
