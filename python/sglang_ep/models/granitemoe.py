"""IBM's Granite MoE: a pre-norm decoder whose every MLP is sparse, with a multiplier on each path."""

from typing import Any

from sglang.srt.eplb.expert_location import ModelConfigForExpertLocation
from sglang.srt.layers.layernorm import RMSNorm

from sglang_ep.layers.residual import PreNorm
from sglang_ep.models.common.attention import GroupedQueryAttention
from sglang_ep.models.common.checkpoint import ATTENTION_NAMES, CheckpointLoader, NameTable
from sglang_ep.models.common.decoder import CausalLM, DecoderLayer, DecoderStack, layer_communicator
from sglang_ep.models.common.sparse import SparseBlock

# Each tensor under its released name, and under the name that transformers gives it in memory.
_NAMES: NameTable = ATTENTION_NAMES | {
    f".block_sparse_moe.{name}": target
    for names, target in {
        ("router.layer.weight", "router.weight"): (".mlp.gate.weight", ()),
        ("input_linear.weight", "experts.gate_up_proj"): (".mlp.experts.w13_weight", ("w1", "w3")),
        ("output_linear.weight", "experts.down_proj"): (".mlp.experts.w2_weight", ("w2",)),
    }.items()
    for name in names
}


class GraniteMoeLayer(DecoderLayer):
    def __init__(self, config: Any, index: int) -> None:
        super().__init__()
        prefix = f"model.layers.{index}"
        self.input_layernorm = RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.self_attn = GroupedQueryAttention(
            config, index, scale=config.attention_multiplier, prefix=f"{prefix}.self_attn"
        )
        self.post_attention_layernorm = RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.mlp = SparseBlock(
            index,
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


class GraniteMoeForCausalLM(CausalLM):
    def __init__(self, config: Any, quant_config: None = None) -> None:
        layers = (GraniteMoeLayer(config, index) for index in range(config.num_hidden_layers))
        super().__init__(
            config,
            DecoderStack(config, layers, config.embedding_multiplier),
            CheckpointLoader(_NAMES, experts=config.num_local_experts, tied_head=config.tie_word_embeddings),
            logit_scale=1 / config.logits_scaling,
        )

    @classmethod
    def get_model_config_for_expert_location(cls, config: Any) -> ModelConfigForExpertLocation:
        return ModelConfigForExpertLocation(config.num_hidden_layers, config.num_local_experts)


EntryClass = GraniteMoeForCausalLM
