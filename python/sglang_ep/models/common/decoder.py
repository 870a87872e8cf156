"""The parts of a decoder that do not depend on its architecture: the layer loop, the embedding and the head."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from sglang.srt.configs.shared_experts import SharedExpertsConfig
from sglang.srt.distributed import get_pp_indices
from sglang.srt.eplb.expert_distribution import get_global_expert_distribution_recorder
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.linear import QKVParallelLinear, RowParallelLinear
from sglang.srt.layers.logits_processor import LogitsProcessor, LogitsProcessorOutput
from sglang.srt.layers.moe import get_moe_a2a_backend
from sglang.srt.layers.moe.ep_moe import layer as ep_moe
from sglang.srt.layers.moe.topk import TopK, TopKOutputFormat
from sglang.srt.layers.moe.utils import get_num_fused_shared_experts, has_per_rank_fused_shared_slots
from sglang.srt.layers.quantization.base_config import QuantizationConfig
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.rotary_embedding import get_rope
from sglang.srt.layers.utils import PPMissingLayer
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, PPProxyTensors
from sglang.srt.runtime_context import get_exec, get_model, get_parallel
from torch import nn
from transformers import PretrainedConfig

from sglang_ep import compat
from sglang_ep.layers.communicator import Connection, LayerCommunicator, LayerScatterModes
from sglang_ep.layers.moe.layout import expert_tensors

# The name under which SGLang's graph runners keep a buffer for what passes between pipeline stages.
_STREAM = "hidden_states"


class GroupedQueryAttention(nn.Module):
    """Attention with rotary positions. Its output is this rank's partial sum, which the communicator reduces."""

    def __init__(self, config: PretrainedConfig, index: int, *, scale: float, prefix: str) -> None:
        super().__init__()
        hidden, heads, bias = config.hidden_size, config.num_attention_heads, config.attention_bias
        head_dim = getattr(config, "head_dim", None) or hidden // heads
        self.qkv_proj = QKVParallelLinear(
            hidden,
            head_dim,
            heads,
            config.num_key_value_heads,
            bias,
            prefix=f"{prefix}.qkv_proj",
            parallel_group="attn_tp",
        )
        self.o_proj = RowParallelLinear(
            heads * head_dim,
            hidden,
            bias,
            reduce_results=False,
            prefix=f"{prefix}.o_proj",
            parallel_group="attn_tp",
        )
        rope = config.rope_parameters
        self.rotary_emb = get_rope(head_dim, head_dim, config.max_position_embeddings, rope["rope_theta"], True, rope)
        own_heads, own_kv_heads = self.qkv_proj.num_heads, self.qkv_proj.num_kv_heads
        self.attn = RadixAttention(own_heads, head_dim, scale, own_kv_heads, index, prefix=f"{prefix}.attn")
        self._widths = [count * head_dim for count in (own_heads, own_kv_heads, own_kv_heads)]

    def forward(self, positions: torch.Tensor, hidden: torch.Tensor, forward_batch: ForwardBatch) -> torch.Tensor:
        query, key, value = self.qkv_proj(hidden)[0].split_with_sizes(self._widths, dim=-1)
        query, key = self.rotary_emb(positions, query, key)
        return self.o_proj(self.attn(query, key, value, forward_batch))[0]


class SparseBlock(nn.Module):
    """A router and its experts. The launch's flags choose their class, and whether a shared one is fused with them.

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


def stage_layers(layers: int) -> range:
    """The indices of the layers that this pipeline stage runs."""
    parallel = get_parallel()
    return range(*get_pp_indices(layers, parallel.pp_rank, parallel.pp_size))


def layer_communicator(index: int, sparse: Sequence[bool], attention: Connection, mlp: Connection) -> LayerCommunicator:
    """The communicator for one layer under this launch's flags. sparse: whether each layer is MoE."""
    parallel, stage = get_parallel(), stage_layers(len(sparse))
    # A stage's input and output hold all of a DP replica's tokens, so its layers are treated as a whole model.
    modes = LayerScatterModes.derive(
        index - stage.start,
        sparse[stage.start : stage.stop],
        all_to_all=not get_moe_a2a_backend().is_none(),
        dense_data_parallel=parallel.moe_dense_tp_size == 1,
    )
    return LayerCommunicator(modes, attention, mlp, tp_group=parallel.tp_group, attention_group=parallel.attn_tp_group)


class DecoderLayer(nn.Module):
    """Attention, then an MLP. A subclass sets `self_attn`, `mlp` and `communicator`."""

    self_attn: nn.Module
    mlp: nn.Module
    communicator: LayerCommunicator
    mlp_takes_token_ids = False

    def forward(
        self, input_ids: torch.Tensor, positions: torch.Tensor, stream: torch.Tensor, forward_batch: ForwardBatch
    ) -> torch.Tensor:
        tokens = forward_batch.global_num_tokens_cpu or ()
        hidden, residual = self.communicator.prepare_attention(stream)
        if len(hidden):
            hidden = self.self_attn(positions, hidden, forward_batch)
        hidden, residual = self.communicator.prepare_mlp(hidden, residual, tokens)
        token_ids = [self.communicator.ids_for_mlp(input_ids, tokens)] if self.mlp_takes_token_ids else []
        return self.communicator.finish_layer(self.mlp(hidden, *token_ids), residual, tokens)


class DecoderStack(nn.Module):
    """This pipeline stage's part of the embedding, the layers and the final norm.

    Every model runs its layers here, so only this loop has to tell the expert recorder which layer is running.
    """

    def __init__(self, config: PretrainedConfig, build_layer: Callable[[int], DecoderLayer]) -> None:
        super().__init__()
        indices = range(config.num_hidden_layers)
        self.stage = stage_layers(len(indices))
        self.is_first, self.is_last = indices[0] in self.stage, indices[-1] in self.stage
        self.embed_tokens = token_embedding(config) if self.is_first else PPMissingLayer()
        self.layers = nn.ModuleList(build_layer(i) if i in self.stage else PPMissingLayer() for i in indices)
        self.norm = RMSNorm(config.hidden_size, eps=config.rms_norm_eps) if self.is_last else PPMissingLayer()

    def start_stream(self, embeddings: torch.Tensor) -> torch.Tensor:
        return embeddings

    def end_stream(self, stream: torch.Tensor) -> torch.Tensor:
        return stream

    def forward(
        self, input_ids: torch.Tensor, positions: torch.Tensor, forward_batch: ForwardBatch, given: torch.Tensor | None
    ) -> torch.Tensor:
        """given: the stream from the stage before, or in the first stage any embeddings that came with the batch."""
        stream = self.embed_tokens(input_ids) if given is None else given
        if self.is_first:
            stream = self.start_stream(stream)
        for index in self.stage:
            with get_global_expert_distribution_recorder().with_current_layer(index):
                stream = self.layers[index](input_ids, positions, stream, forward_batch)
        if not self.is_last:
            return stream
        hidden = self.end_stream(stream)
        return self.norm(hidden) if len(hidden) else hidden


def token_embedding(config: PretrainedConfig) -> VocabParallelEmbedding:
    return VocabParallelEmbedding(config.vocab_size, config.hidden_size, use_attn_tp_group=True)


def lm_head(config: PretrainedConfig) -> ParallelLMHead:
    return ParallelLMHead(config.vocab_size, config.hidden_size, use_attn_tp_group=get_parallel().enable_dp_lm_head)


class CausalLM(nn.Module):
    """The interface that SGLang's model runner and its EPLB expect of a model."""

    def __init__(
        self,
        config: PretrainedConfig,
        quant_config: QuantizationConfig | None,
        model: DecoderStack,
        logit_scale: float | None = None,
    ) -> None:
        super().__init__()
        self.config, self.quant_config = config, quant_config
        self.model = model
        self.start_layer, self.end_layer = model.stage.start, model.stage.stop
        self.lm_head = lm_head(config) if model.is_last else PPMissingLayer()
        # Under DP attention the embedding and the head may be sharded differently. Then each loads its own copy.
        tied = config.tie_word_embeddings and model.is_first and model.is_last
        if tied and self.lm_head.tp_size == model.embed_tokens.tp_size:
            self.lm_head.tie_weights(model.embed_tokens)
        self.logits_processor = LogitsProcessor(config, logit_scale=logit_scale)

    @torch.no_grad()
    def forward(
        self,
        input_ids: torch.Tensor,
        positions: torch.Tensor,
        forward_batch: ForwardBatch,
        input_embeds: torch.Tensor | None = None,
        pp_proxy_tensors: PPProxyTensors | None = None,
    ) -> LogitsProcessorOutput | PPProxyTensors:
        given = pp_proxy_tensors[_STREAM] if pp_proxy_tensors and not self.model.is_first else input_embeds
        hidden = self.model(input_ids, positions, forward_batch, given)
        if not self.model.is_last:
            return PPProxyTensors({_STREAM: hidden})
        return self.logits_processor(input_ids, hidden, self.lm_head, forward_batch)

    def get_input_embeddings(self) -> nn.Module:
        """For the model runner, when a request replaces some of its tokens' embeddings."""
        return self.model.embed_tokens

    def get_embed_and_head(self) -> tuple[torch.Tensor, torch.Tensor]:
        """For a draft model to share."""
        return self.model.embed_tokens.weight, self.lm_head.weight

    @property
    def routed_experts_weights_of_layer(self) -> dict[int, list[torch.Tensor]]:
        """What EPLB moves: each MoE layer's per-expert tensors, [P/R, ...]."""
        blocks = {index: self.model.layers[index].mlp for index in self.model.stage}
        return {index: block.expert_tensors() for index, block in blocks.items() if isinstance(block, SparseBlock)}
