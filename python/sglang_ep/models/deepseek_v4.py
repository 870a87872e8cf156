"""DeepSeek-V4: attention over a window and compressed entries, then an MoE, each within a hyper-connection."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from sglang.srt.eplb.expert_location import ModelConfigForExpertLocation
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from sglang.srt.layers.quantization.base_config import QuantizationConfig
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.utils import PPMissingLayer
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from torch import nn
from torch.nn.functional import linear, rms_norm, softplus
from transformers import PretrainedConfig

from sglang_ep.layers.communicator import Carried
from sglang_ep.layers.compressed import SPARSE_RATIO, Compression, Selection, blocks_pooled
from sglang_ep.layers.linear import FusedReplicatedLinear, GroupedLinear
from sglang_ep.models.common.decoder import CausalLM, DecoderLayer, DecoderStack, layer_communicator
from sglang_ep.models.deepseek_common import DeepseekMoE, DeepseekV2WeightLoaderMixin, Gate, Rotary

SCORING_FUNCTIONS = {"sqrtsoftplus": lambda logits: softplus(logits).sqrt(), "sigmoid": torch.sigmoid}


class Compressor(nn.Module):
    """Pools each block of tokens into one KV entry, each channel of which is a softmax-weighted mean over its tokens.

    Where entries overlap, a token has two sets of values and gates: for the next block's entry, then for its own.
    """

    def __init__(self, config: PretrainedConfig, ratio: int, size: int, rotary: Rotary) -> None:
        super().__init__()
        self._ratio, self._blocks = ratio, blocks_pooled(ratio)
        width = self._blocks * size
        self.kv_gate_proj = MergedColumnParallelLinear(
            config.hidden_size, [width, width], bias=False, parallel_group="replicated"
        )
        self.position_bias = _float32(ratio, width)
        self.kv_norm = RMSNorm(size, eps=config.rms_norm_eps)
        self.rotary = rotary

    def forward(self, hidden: torch.Tensor) -> Compression:
        return Compression(self.kv_gate_proj(hidden)[0], self._pool)

    def _pool(self, raw: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
        values, gates = raw.float().unflatten(1, (self._blocks, self._ratio)).chunk(2, dim=-1)
        # From block b, take set b of the values and gates. Both become [entries, ratio, size, blocks].
        values, gates = (
            part.unflatten(-1, (self._blocks, -1)).diagonal(dim1=1, dim2=3)
            for part in (values, gates + self.position_bias)
        )
        # The first entry has no block before its own.
        gates[..., :-1].masked_fill_(starts.view(-1, 1, 1, 1) == 0, -torch.inf)
        weights = (gates - gates.logsumexp(dim=(1, 3), keepdim=True)).exp()
        entries = self.kv_norm((weights * values).sum(dim=(1, 3)).to(self.kv_norm.weight.dtype))
        return self.rotary(entries[:, None], self.rotary.freqs_cis(starts))[:, 0]


class Indexer(nn.Module):
    """Picks the compressed entries that each token attends to.

    Replicated, so all ranks pick the same entries. Only the scores' order matters, so none is scaled.
    """

    def __init__(
        self, config: PretrainedConfig, ratio: int, rotary: Rotary, quant: QuantizationConfig | None, prefix: str
    ) -> None:
        super().__init__()
        self._heads, self._count = config.index_n_heads, config.index_topk
        self.compressor = Compressor(config, ratio, config.index_head_dim, rotary)
        self.q_b_proj = ReplicatedLinear(
            config.q_lora_rank,
            self._heads * config.index_head_dim,
            bias=False,
            quant_config=quant,
            prefix=f"{prefix}.q_b_proj",
        )
        self.weights_proj = ReplicatedLinear(config.hidden_size, self._heads, bias=False)

    def forward(self, hidden: torch.Tensor, low_rank_query: torch.Tensor, freqs_cis: torch.Tensor) -> Selection:
        query = self.compressor.rotary(self.q_b_proj(low_rank_query)[0].unflatten(1, (self._heads, -1)), freqs_cis)
        return Selection(self.compressor(hidden), query, self.weights_proj(hidden)[0], self._count)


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
        self.sinks = _float32(heads)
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


class StreamMixer(nn.Module):
    """Under hyper-connections a token's residual is several streams, [tokens, streams * hidden]. This collapses them.

    more_gates: the size of each further set of weights that it works out from them.
    """

    def __init__(self, config: PretrainedConfig, more_gates: tuple[int, ...] = ()) -> None:
        super().__init__()
        self._streams, self._eps, self._norm_eps = config.hc_mult, config.hc_eps, config.rms_norm_eps
        self._sizes = [config.hc_mult, *more_gates]
        self.fn = _float32(sum(self._sizes), config.hc_mult * config.hidden_size)
        self.base = _float32(sum(self._sizes))
        self.scale = _float32(len(self._sizes))

    def forward(self, stream: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Returns [tokens, hidden], and the further sets' logits."""
        logits = linear(rms_norm(stream.float(), stream.shape[1:], eps=self._norm_eps), self.fn)
        parts = zip(logits.split(self._sizes, dim=1), self.scale, self.base.split(self._sizes), strict=True)
        collapse, *more = (torch.addcmul(base, part, scale) for part, scale, base in parts)
        weights = collapse.sigmoid() + self._eps
        return (weights[:, None] @ self.split(stream).float()).squeeze(1).to(stream.dtype), more

    def split(self, stream: torch.Tensor) -> torch.Tensor:
        return stream.unflatten(1, (self._streams, -1))


class HyperMixer(StreamMixer):
    """A `StreamMixer` that also gives each stream's part of a sublayer's output, and how the streams mix."""

    def __init__(self, config: PretrainedConfig) -> None:
        super().__init__(config, (config.hc_mult, config.hc_mult**2))
        self._iterations = config.hc_sinkhorn_iters

    def doubly_stochastic(self, logits: torch.Tensor) -> torch.Tensor:
        """Sinkhorn's iteration, so that no stream grows. Returns [tokens, from stream, to stream]."""
        mix = self.split(logits).softmax(dim=2) + self._eps
        for axis in (1, *(2, 1) * (self._iterations - 1)):
            mix /= mix.sum(dim=axis, keepdim=True).add_(self._eps)
        return mix


class HyperConnection(NamedTuple):
    mixer: HyperMixer
    norm: Callable[[torch.Tensor], torch.Tensor]

    def read(self, stream: torch.Tensor) -> tuple[torch.Tensor, Carried]:
        hidden, (output_gate, mix) = self.mixer(stream)
        carried = stream, 2 * output_gate.sigmoid(), self.mixer.doubly_stochastic(mix)
        return self.norm(hidden) if len(hidden) else hidden, carried

    def write(self, carried: Carried, output: torch.Tensor) -> torch.Tensor:
        stream, output_gate, mix = carried
        mixed = mix.mT @ self.mixer.split(stream).float()
        return mixed.addcmul_(output_gate[:, :, None], output[:, None]).flatten(1).to(stream.dtype)


class HashGate(Gate):
    """A token's id fixes its experts. The scores only weigh them."""

    def __init__(self, config: PretrainedConfig) -> None:
        super().__init__(config, biased=False)
        table = torch.zeros(config.vocab_size, config.num_experts_per_tok, dtype=torch.int32)
        self.tid2eid = nn.Parameter(table, requires_grad=False)
        vars(self.tid2eid).update(value_limit=config.n_routed_experts)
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

    def get_attention_sliding_window_size(self) -> int:
        """How many recent tokens SGLang must keep: the window, and those that are still to be compressed."""
        return max(self.config.sliding_window, *(blocks_pooled(ratio) * ratio for ratio in self.config.compress_ratios))

    @classmethod
    def get_model_config_for_expert_location(cls, config: PretrainedConfig) -> ModelConfigForExpertLocation:
        return ModelConfigForExpertLocation(config.num_hidden_layers, config.n_routed_experts)


def _float32(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=torch.float32), requires_grad=False)
