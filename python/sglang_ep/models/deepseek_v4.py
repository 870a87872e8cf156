"""DeepSeek-V4: attention over a window and compressed entries, then an MoE, each within a hyper-connection."""

from functools import partial

import torch
from sglang.srt.eplb.expert_location import ModelConfigForExpertLocation
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.linear import ColumnParallelLinear, RowParallelLinear
from sglang.srt.layers.quantization.base_config import QuantizationConfig
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.utils import PPMissingLayer
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from torch import nn
from torch.nn.functional import rms_norm, softplus
from transformers import PretrainedConfig

from sglang_ep import compat
from sglang_ep.layers.compressed import SPARSE_RATIO
from sglang_ep.layers.compressed.pool import blocks_pooled
from sglang_ep.layers.linear import FusedReplicatedLinear, GroupedLinear
from sglang_ep.models.common.decoder import CausalLM, DecoderLayer, DecoderStack, layer_communicator
from sglang_ep.models.deepseek_common.attention import Compressor, Indexer, Rotary
from sglang_ep.models.deepseek_common.hyper_connection import HyperConnection, HyperMixer, StreamMixer
from sglang_ep.models.deepseek_common.mlp import DeepseekMoE, Gate
from sglang_ep.models.deepseek_common.weight_loader import DeepseekV2WeightLoaderMixin
from sglang_ep.models.loading.loader import Tensors

SCORING_FUNCTIONS = {"sqrtsoftplus": lambda logits: softplus(logits).sqrt(), "sigmoid": torch.sigmoid}


class DeepseekV4Attention(nn.Module):
    """All heads share one key, which is also the value. The output is this rank's partial sum."""

    def __init__(
        self, config: PretrainedConfig, index: int, quant_config: QuantizationConfig | None, prefix: str
    ) -> None:
        super().__init__()
        hidden, heads, size, groups = config.hidden_size, config.num_attention_heads, config.head_dim, config.o_groups
        self._size, self._eps = size, config.rms_norm_eps

        def options(name: str) -> dict[str, object]:
            return {"bias": False, "quant_config": quant_config, "prefix": f"{prefix}.{name}"}

        self.q_a_kv_proj = FusedReplicatedLinear(hidden, (config.q_lora_rank, size), **options("q_a_kv_proj"))
        self.q_a_norm = RMSNorm(config.q_lora_rank, eps=self._eps)
        self.q_b_proj = ColumnParallelLinear(
            config.q_lora_rank, heads * size, parallel_group="attn_tp", **options("q_b_proj")
        )
        self.kv_norm = RMSNorm(size, eps=self._eps)
        self.sinks = nn.Parameter(torch.empty(heads, dtype=torch.float32), requires_grad=False)
        self.o_a_proj = GroupedLinear(groups, heads * size // groups, config.o_lora_rank)
        self.o_b_proj = RowParallelLinear(
            groups * config.o_lora_rank, hidden, reduce_results=False, parallel_group="attn_tp", **options("o_b_proj")
        )
        own = self.o_a_proj.own_groups
        self._own_heads = slice(own.start * heads // groups, own.stop * heads // groups)
        self.attn = RadixAttention(len(own) * heads // groups, size, size**-0.5, 1, index, prefix=f"{prefix}.attn")

        ratio = config.compress_ratios[index]
        self.rotary = Rotary(config.qk_rope_head_dim, config.rope_parameters["compress" if ratio else "main"])
        self.compressor = Compressor(config, ratio, size, self.rotary) if ratio else None
        self.indexer = None
        if ratio == SPARSE_RATIO:
            self.indexer = Indexer(config, ratio, self.rotary, quant_config, f"{prefix}.indexer")

    def forward(self, positions: torch.Tensor, hidden: torch.Tensor, forward_batch: ForwardBatch) -> torch.Tensor:
        low_rank_query, key = self.q_a_kv_proj(hidden)
        low_rank_query, freqs_cis = self.q_a_norm(low_rank_query), self.rotary.freqs_cis(positions)
        query = self.q_b_proj(low_rank_query)[0].unflatten(1, (-1, self._size))
        query = self.rotary(rms_norm(query, [self._size], eps=self._eps), freqs_cis)
        key = self.rotary(self.kv_norm(key)[:, None], freqs_cis)
        mixed = self.attn(
            query,
            key,
            key,
            forward_batch,
            sinks=self.sinks[self._own_heads],
            compression=self.compressor and self.compressor(hidden),
            selection=self.indexer and self.indexer(hidden, low_rank_query, freqs_cis),
        )
        # The values are the rotated keys. Rotating back by the query's position makes their positions relative.
        mixed = self.rotary(mixed.view(query.shape), freqs_cis.conj())
        grouped = self.o_a_proj(mixed.view(len(mixed), len(self.o_a_proj.own_groups), -1))
        return self.o_b_proj(grouped.flatten(1))[0]


class HashGate(Gate):
    """A token's id fixes its experts. The scores only weigh them."""

    def __init__(self, config: PretrainedConfig) -> None:
        super().__init__(config, biased=False)
        table = torch.zeros(config.vocab_size, config.num_experts_per_tok, dtype=torch.int32)
        self.tid2eid = nn.Parameter(table, requires_grad=False)
        compat.find("set_weight_attrs")(self.tid2eid, {"value_limit": config.n_routed_experts})
        self._score = SCORING_FUNCTIONS[config.scoring_func]

    def route(self, hidden_states: torch.Tensor, gating_output: torch.Tensor, **_: object) -> tuple[torch.Tensor, ...]:
        """A routing function for SGLang's `TopK`. hidden_states: here the tokens' ids."""
        experts = self.tid2eid[hidden_states]
        weights = self._score(gating_output.gather(1, experts.long()))
        return weights / (weights.sum(dim=1, keepdim=True) + 1e-20), experts


class DeepseekV4Layer(DecoderLayer):
    def __init__(self, config: PretrainedConfig, quant_config: QuantizationConfig | None, index: int) -> None:
        super().__init__()
        prefix = f"model.layers.{index}"
        self.attn_hc, self.ffn_hc = HyperMixer(config), HyperMixer(config)
        self.input_layernorm = RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.self_attn = DeepseekV4Attention(config, index, quant_config, f"{prefix}.self_attn")
        self.post_attention_layernorm = RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.communicator = layer_communicator(
            index,
            sparse=[True] * config.num_hidden_layers,
            attention=HyperConnection(self.attn_hc, self.input_layernorm),
            mlp=HyperConnection(self.ffn_hc, self.post_attention_layernorm),
        )
        self.mlp_takes_token_ids = config.is_hash_routed(index)
        if self.mlp_takes_token_ids:
            gate: Gate = HashGate(config)
            routing: dict[str, object] = {"custom_routing_function": gate.route}
        else:
            gate, routing = Gate(config, biased=True), {"scoring_func": config.scoring_func, "renormalize": True}
        self.mlp = DeepseekMoE(config, index, gate, routing, self.communicator.modes, quant_config, f"{prefix}.mlp")


class DeepseekV4Stack(DecoderStack):
    def __init__(self, config: PretrainedConfig, quant_config: QuantizationConfig | None) -> None:
        super().__init__(config, partial(DeepseekV4Layer, config, quant_config))
        self._streams = config.hc_mult
        self.hc_head = StreamMixer(config) if self.is_last else PPMissingLayer()

    def start_stream(self, embeddings: torch.Tensor) -> torch.Tensor:
        return embeddings.repeat(1, self._streams)

    def end_stream(self, stream: torch.Tensor) -> torch.Tensor:
        return self.hc_head(stream)[0]


class DeepseekV4ForCausalLM(CausalLM, DeepseekV2WeightLoaderMixin):
    def __init__(self, config: PretrainedConfig, quant_config: QuantizationConfig | None = None) -> None:
        super().__init__(config, quant_config, DeepseekV4Stack(config, quant_config))

    def load_weights(self, weights: Tensors) -> None:
        self.load_checkpoint(weights)

    def get_attention_sliding_window_size(self) -> int:
        """How many recent tokens SGLang must keep: the window, and those that are still to be compressed."""
        return max(self.config.sliding_window, *(blocks_pooled(ratio) * ratio for ratio in self.config.compress_ratios))

    @classmethod
    def get_model_config_for_expert_location(cls, config: PretrainedConfig) -> ModelConfigForExpertLocation:
        return ModelConfigForExpertLocation(config.num_hidden_layers, config.n_routed_experts)
