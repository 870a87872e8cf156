"""IBM's Granite MoE: a pre-norm decoder whose every MLP is sparse, with a multiplier on each path."""

from functools import partial

import torch
from sglang.srt.eplb.expert_location import ModelConfigForExpertLocation
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.linear import ReplicatedLinear
from sglang.srt.layers.quantization.base_config import QuantizationConfig
from transformers import PretrainedConfig

from sglang_ep.layers.communicator import PreNorm
from sglang_ep.models.common.decoder import (
    CausalLM,
    DecoderLayer,
    DecoderStack,
    GroupedQueryAttention,
    SparseBlock,
    layer_communicator,
)
from sglang_ep.models.loading.loader import WeightLoaderMixin
from sglang_ep.models.loading.names import GRANITE


class GraniteMoeLayer(DecoderLayer):
    def __init__(self, config: PretrainedConfig, index: int) -> None:
        super().__init__()
        prefix = f"model.layers.{index}"
        self.input_layernorm = RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.self_attn = GroupedQueryAttention(
            config, index, scale=config.attention_multiplier, prefix=f"{prefix}.self_attn"
        )
        self.post_attention_layernorm = RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.mlp = SparseBlock(
            index,
            ReplicatedLinear(config.hidden_size, config.num_local_experts, bias=False),
            {"scoring_func": "softmax", "renormalize": True},
            hidden=config.hidden_size,
            width=config.intermediate_size,
            experts=config.num_local_experts,
            top_k=config.num_experts_per_tok,
            prefix=f"{prefix}.mlp",
        )
        self.communicator = layer_communicator(
            index,
            sparse=[True] * config.num_hidden_layers,
            attention=PreNorm(self.input_layernorm, config.residual_multiplier),
            mlp=PreNorm(self.post_attention_layernorm, config.residual_multiplier),
        )


class GraniteMoeStack(DecoderStack):
    def __init__(self, config: PretrainedConfig) -> None:
        super().__init__(config, partial(GraniteMoeLayer, config))
        self._embedding_multiplier = config.embedding_multiplier

    def start_stream(self, embeddings: torch.Tensor) -> torch.Tensor:
        return embeddings * self._embedding_multiplier


class GraniteMoeForCausalLM(CausalLM, WeightLoaderMixin):
    checkpoint_naming = GRANITE

    def __init__(self, config: PretrainedConfig, quant_config: QuantizationConfig | None = None) -> None:
        super().__init__(config, quant_config, GraniteMoeStack(config), logit_scale=1 / config.logits_scaling)

    @classmethod
    def get_model_config_for_expert_location(cls, config: PretrainedConfig) -> ModelConfigForExpertLocation:
        return ModelConfigForExpertLocation(config.num_hidden_layers, config.num_local_experts)
