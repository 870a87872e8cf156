"""DeepSeek-V2, V2-Lite, V3 and R1: multi-head latent attention, a few dense layers, then shared and routed experts."""

from functools import partial

import torch
from sglang.srt.eplb.expert_location import ModelConfigForExpertLocation
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.linear import (
    ColumnParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from sglang.srt.layers.quantization.base_config import QuantizationConfig
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.models.deepseek_common.utils import FORWARD_ABSORB_CORE_ATTENTION_BACKENDS
from torch import nn
from transformers import PretrainedConfig

from sglang_ep.layers.communicator import PreNorm
from sglang_ep.layers.linear import AbsorbedProjection, FusedReplicatedLinear
from sglang_ep.models.common.decoder import CausalLM, DecoderLayer, DecoderStack, layer_communicator
from sglang_ep.models.deepseek_common import DeepseekMoE, DeepseekV2WeightLoaderMixin, Gate, GatedMLP, Rotary, yarn_gain
from sglang_ep.models.deepseek_config import rope_of, routing_of, sparse_layers

# `q_a_layernorm` and `kv_a_layernorm` use this, whatever `rms_norm_eps` says.
_LATENT_NORM_EPS = 1e-6


class LatentCacheAttention(RadixAttention):
    """SGLang's attention over MLA's cache, which has one latent and one rotary key for each token."""

    def __init__(self, heads: int, latent_size: int, rotary_size: int, scale: float, index: int, prefix: str) -> None:
        super().__init__(heads, latent_size + rotary_size, scale, 1, index, v_head_dim=latent_size, prefix=prefix)

    def forward(
        self,
        query: torch.Tensor,
        query_rotary: torch.Tensor,
        latent: torch.Tensor,
        key_rotary: torch.Tensor,
        forward_batch: ForwardBatch,
    ) -> torch.Tensor:
        """Each is [tokens, heads or 1, its size]. Returns [tokens, heads, latent_size]."""
        backend, decoding = get_attn_backend(), forward_batch.forward_mode.is_decode_or_idle()
        name = backend.decode_attention_backend_str if decoding else backend.prefill_attention_backend_str
        # Some of SGLang's backends take the rotary parts on their own, and the others take whole rows.
        if name in FORWARD_ABSORB_CORE_ATTENTION_BACKENDS:
            mixed = super().forward(query, latent, latent, forward_batch, q_rope=query_rotary, k_rope=key_rotary)
        else:
            whole_query, key = torch.cat([query, query_rotary], dim=-1), torch.cat([latent, key_rotary], dim=-1)
            mixed = super().forward(whole_query, key, latent, forward_batch)
        return mixed.view(query.shape)


class LatentAttention(nn.Module):
    """Multi-head latent attention. Its output is this rank's partial sum, which the layer's communicator reduces."""

    def __init__(
        self, config: PretrainedConfig, index: int, quant_config: QuantizationConfig | None, prefix: str
    ) -> None:
        super().__init__()
        hidden, heads, bias = config.hidden_size, config.num_attention_heads, config.attention_bias
        latent, rotary, plain = config.kv_lora_rank, config.qk_rope_head_dim, config.qk_nope_head_dim
        self._query_parts, self._key_parts = [plain, rotary], [latent, rotary]
        self._query_rank = config.q_lora_rank

        def whole(name: str) -> dict[str, object]:
            return {"quant_config": quant_config, "prefix": f"{prefix}.{name}"}

        def by_head(name: str) -> dict[str, object]:
            return whole(name) | {"parallel_group": "attn_tp"}

        queries = heads * (plain + rotary)
        if self._query_rank:
            self.fused_qkv_a_proj_with_mqa = FusedReplicatedLinear(
                hidden, (self._query_rank, latent + rotary), bias=bias, **whole("fused_qkv_a_proj_with_mqa")
            )
            self.q_a_layernorm = RMSNorm(self._query_rank, eps=_LATENT_NORM_EPS)
            self.q_b_proj = ColumnParallelLinear(self._query_rank, queries, bias=False, **by_head("q_b_proj"))
        else:
            self.q_proj = ColumnParallelLinear(hidden, queries, bias=False, **by_head("q_proj"))
            self.kv_a_proj_with_mqa = ReplicatedLinear(hidden, latent + rotary, bias, **whole("kv_a_proj_with_mqa"))
        self.kv_a_layernorm = RMSNorm(latent, eps=_LATENT_NORM_EPS)
        self.kv_b_proj = AbsorbedProjection(heads, latent, plain, config.v_head_dim)
        self.o_proj = RowParallelLinear(
            heads * config.v_head_dim, hidden, bias, reduce_results=False, **by_head("o_proj")
        )

        rope = rope_of(config)
        self.rotary = Rotary(rotary, rope, getattr(config, "rope_interleave", True))
        scale = (plain + rotary) ** -0.5 * yarn_gain(rope, rope.get("mscale_all_dim") or 0) ** 2
        own_heads = len(self.kv_b_proj.query_to_latent.own_groups)
        self.attn = LatentCacheAttention(own_heads, latent, rotary, scale, index, f"{prefix}.attn")

    def forward(self, positions: torch.Tensor, hidden: torch.Tensor, forward_batch: ForwardBatch) -> torch.Tensor:
        if self._query_rank:
            low_rank_query, key = self.fused_qkv_a_proj_with_mqa(hidden)
            query = self.q_b_proj(self.q_a_layernorm(low_rank_query))[0]
        else:
            query, key = self.q_proj(hidden)[0], self.kv_a_proj_with_mqa(hidden)[0]
        query, query_rotary = query.unflatten(1, (-1, sum(self._query_parts))).split(self._query_parts, dim=-1)
        latent, key_rotary = key.split(self._key_parts, dim=-1)
        freqs_cis = self.rotary.freqs_cis(positions)
        mixed = self.attn(
            self.kv_b_proj.query_to_latent(query),
            self.rotary(query_rotary, freqs_cis),
            self.kv_a_layernorm(latent.contiguous())[:, None],
            self.rotary(key_rotary[:, None], freqs_cis),
            forward_batch,
        )
        return self.o_proj(self.kv_b_proj.latent_to_value(mixed).flatten(1))[0]


class DeepseekV2Layer(DecoderLayer):
    """sparse: whether each of the model's layers is MoE."""

    def __init__(
        self,
        config: PretrainedConfig,
        sparse: list[bool],
        quant_config: QuantizationConfig | None,
        index: int,
        prefix: str = "",
        mlp_quant: QuantizationConfig | None = None,
    ) -> None:
        super().__init__()
        prefix, mlp_quant = prefix or f"model.layers.{index}", mlp_quant or quant_config
        self.input_layernorm = RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.self_attn = LatentAttention(config, index, quant_config, f"{prefix}.self_attn")
        self.post_attention_layernorm = RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.communicator = layer_communicator(
            index, sparse, attention=PreNorm(self.input_layernorm), mlp=PreNorm(self.post_attention_layernorm)
        )
        modes = self.communicator.modes
        if sparse[index]:
            routing = routing_of(config)
            gate = Gate(config, biased=routing.biased)
            self.mlp = DeepseekMoE(config, index, gate, routing.top_k_options(), modes, mlp_quant, f"{prefix}.mlp")
        else:
            self.mlp = GatedMLP(config, config.intermediate_size, modes, mlp_quant, f"{prefix}.mlp")


class DeepseekV2ForCausalLM(CausalLM, DeepseekV2WeightLoaderMixin):
    def __init__(self, config: PretrainedConfig, quant_config: QuantizationConfig | None = None) -> None:
        build_layer = partial(DeepseekV2Layer, config, sparse_layers(config), quant_config)
        super().__init__(config, quant_config, DecoderStack(config, build_layer))

    @classmethod
    def get_model_config_for_expert_location(cls, config: PretrainedConfig) -> ModelConfigForExpertLocation:
        return ModelConfigForExpertLocation(config.num_hidden_layers, config.n_routed_experts, config.n_group)


class DeepseekV3ForCausalLM(DeepseekV2ForCausalLM):
    """The same architecture. Only the config's defaults for routing differ."""
