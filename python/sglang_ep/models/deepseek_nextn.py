"""DeepSeek-V3's NextN draft: one more layer, which guesses a token from the one before and the target's state."""

import torch
from sglang.srt.eplb.expert_distribution import get_global_expert_distribution_recorder
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.linear import ReplicatedLinear
from sglang.srt.layers.logits_processor import LogitsProcessor, LogitsProcessorOutput
from sglang.srt.layers.quantization.base_config import QuantizationConfig
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from torch import nn
from transformers import PretrainedConfig

from sglang_ep.models.common.decoder import lm_head, token_embedding
from sglang_ep.models.deepseek_common.weight_loader import DeepseekV2WeightLoaderMixin, draft_expert_quantisation
from sglang_ep.models.deepseek_v2 import DeepseekV2ForCausalLM, DeepseekV2Layer
from sglang_ep.models.loading.loader import Tensors


class NextNLayer(DeepseekV2Layer):
    def __init__(self, config: PretrainedConfig, quant_config: QuantizationConfig | None) -> None:
        prefix = f"model.layers.{config.num_hidden_layers}"
        super().__init__(config, [True], quant_config, 0, prefix, draft_expert_quantisation(quant_config))
        self.enorm = RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.hnorm = RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.eh_proj = ReplicatedLinear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.shared_head_norm = RMSNorm(config.hidden_size, eps=config.rms_norm_eps)

    def forward(
        self, input_ids: torch.Tensor, positions: torch.Tensor, stream: torch.Tensor, forward_batch: ForwardBatch
    ) -> torch.Tensor:
        """stream: the tokens' embeddings."""
        if len(stream):
            both = [self.enorm(stream), self.hnorm(forward_batch.spec_info.hidden_states)]
            stream = self.eh_proj(torch.cat(both, dim=-1))[0]
        stream = super().forward(input_ids, positions, stream, forward_batch)
        return self.shared_head_norm(stream) if len(stream) else stream


class DeepseekV3ForCausalLMNextN(nn.Module, DeepseekV2WeightLoaderMixin):
    is_draft = True
    borrowed_modules = ("embed_tokens.", "lm_head.")

    def __init__(self, config: PretrainedConfig, quant_config: QuantizationConfig | None = None) -> None:
        super().__init__()
        self.config, self.quant_config = config, quant_config
        self.embed_tokens, self.lm_head = token_embedding(config), lm_head(config)
        # The draft shares the target's weights for these, which SGLang sets once both models are loaded.
        self.set_embed_and_head(None, None)
        self.draft = NextNLayer(config, quant_config)
        self.logits_processor = LogitsProcessor(config)

    def set_embed_and_head(self, embedding: torch.Tensor | None, head: torch.Tensor | None) -> None:
        self.embed_tokens.weight, self.lm_head.weight = embedding, head

    @torch.no_grad()
    def forward(
        self, input_ids: torch.Tensor, positions: torch.Tensor, forward_batch: ForwardBatch
    ) -> LogitsProcessorOutput:
        with get_global_expert_distribution_recorder().disable_this_region():
            hidden = self.draft(input_ids, positions, self.embed_tokens(input_ids), forward_batch)
        return self.logits_processor(input_ids, hidden, self.lm_head, forward_batch)

    def load_weights(self, weights: Tensors) -> None:
        self.load_checkpoint(weights)

    get_model_config_for_expert_location = DeepseekV2ForCausalLM.get_model_config_for_expert_location
