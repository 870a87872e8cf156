"""The parts of a decoder that do not depend on its architecture: the layer loop, the embedding and the head."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.layers.moe import get_moe_a2a_backend
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from sglang.srt.runtime_context import get_parallel
from torch import nn

from sglang_ep.eplb.layer_context import layer_context
from sglang_ep.layers.communicator import LayerCommunicator, LayerScatterModes
from sglang_ep.layers.residual import Connection
from sglang_ep.models.common.checkpoint import CheckpointLoader
from sglang_ep.models.common.sparse import SparseBlock


def layer_communicator(index: int, sparse: Sequence[bool], attention: Connection, mlp: Connection) -> LayerCommunicator:
    """The communicator for one layer under this launch's flags. sparse: whether each layer is MoE."""
    parallel = get_parallel()
    modes = LayerScatterModes.derive(
        index,
        sparse,
        all_to_all=not get_moe_a2a_backend().is_none(),
        dense_data_parallel=parallel.moe_dense_tp_size == 1,
    )
    return LayerCommunicator(modes, attention, mlp, tp_group=parallel.tp_group, attention_group=parallel.attn_tp_group)


class DecoderLayer(nn.Module):
    """Attention, then an MLP. A model's layer builds these three."""

    self_attn: nn.Module
    mlp: nn.Module
    communicator: LayerCommunicator

    def forward(self, positions: torch.Tensor, stream: torch.Tensor, forward_batch: Any) -> torch.Tensor:
        tokens = forward_batch.global_num_tokens_cpu or ()
        hidden, residual = self.communicator.prepare_attention(stream)
        if len(hidden):
            hidden = self.self_attn(positions, hidden, forward_batch)
        hidden, residual = self.communicator.prepare_mlp(hidden, residual, tokens)
        return self.communicator.finish_layer(self.mlp(hidden), residual, tokens)


class DecoderStack(nn.Module):
    """Embedding, layers and final norm. Every model runs its layers here, and so each is recorded under its index."""

    def __init__(self, config: Any, layers: Iterable[DecoderLayer], embedding_scale: float = 1.0) -> None:
        super().__init__()
        self.embed_tokens = VocabParallelEmbedding(config.vocab_size, config.hidden_size, use_attn_tp_group=True)
        self.layers = nn.ModuleList(layers)
        self.norm = RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self._embedding_scale = embedding_scale

    def forward(
        self,
        input_ids: torch.Tensor,
        positions: torch.Tensor,
        forward_batch: Any,
        input_embeds: torch.Tensor | None,
    ) -> torch.Tensor:
        stream = (self.embed_tokens(input_ids) if input_embeds is None else input_embeds) * self._embedding_scale
        for index, layer in enumerate(self.layers):
            with layer_context(index):
                stream = layer(positions, stream, forward_batch)
        return self.norm(stream) if len(stream) else stream


class CausalLM(nn.Module):
    """What SGLang asks of a model, and what its EPLB asks."""

    def __init__(
        self, config: Any, model: DecoderStack, loader: CheckpointLoader, logit_scale: float | None = None
    ) -> None:
        super().__init__()
        self.config = config
        self.model = model
        self._loader = loader
        self.lm_head = ParallelLMHead(
            config.vocab_size, config.hidden_size, use_attn_tp_group=get_parallel().enable_dp_lm_head
        )
        # Under DP attention the two are sharded over different groups, and each loads its own part.
        if config.tie_word_embeddings and self.lm_head.tp_size == model.embed_tokens.tp_size:
            self.lm_head.tie_weights(model.embed_tokens)
        self.logits_processor = LogitsProcessor(config, logit_scale=logit_scale)

    @torch.no_grad()
    def forward(
        self,
        input_ids: torch.Tensor,
        positions: torch.Tensor,
        forward_batch: Any,
        input_embeds: torch.Tensor | None = None,
    ) -> Any:
        hidden = self.model(input_ids, positions, forward_batch, input_embeds)
        return self.logits_processor(input_ids, hidden, self.lm_head, forward_batch)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        self._loader.load(self, weights)

    def post_load_weights(self) -> None:
        """Called by SGLang's loaders that fill the parameters themselves, such as `--load-format dummy`."""
        self._loader.filled = True

    @property
    def routed_experts_weights_of_layer(self) -> dict[int, list[torch.Tensor]]:
        """What EPLB moves: each MoE layer's per-expert tensors, [P/R, ...]."""
        blocks = {index: layer.mlp for index, layer in enumerate(self.model.layers)}
        return {index: block.expert_tensors() for index, block in blocks.items() if isinstance(block, SparseBlock)}
