"""The parts of a decoder that do not depend on its architecture: the layer loop, the embedding and the head."""

from collections.abc import Callable, Sequence

import torch
from sglang.srt.distributed import get_pp_indices
from sglang.srt.eplb.expert_distribution import get_global_expert_distribution_recorder
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.logits_processor import LogitsProcessor, LogitsProcessorOutput
from sglang.srt.layers.moe import get_moe_a2a_backend
from sglang.srt.layers.quantization.base_config import QuantizationConfig
from sglang.srt.layers.utils import PPMissingLayer
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, PPProxyTensors
from sglang.srt.runtime_context import get_parallel
from torch import nn
from transformers import PretrainedConfig

from sglang_ep.layers.communicator import LayerCommunicator, LayerScatterModes
from sglang_ep.layers.residual import Connection
from sglang_ep.models.common.sparse import SparseBlock

# The name under which SGLang's graph runners keep a buffer for what passes between pipeline stages.
_STREAM = "hidden_states"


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
