"""DeepSeek-V3's NextN draft: one more layer, which guesses a token from the one before and the target's state."""

import torch
from sglang.srt.environ import envs
from sglang.srt.eplb.expert_distribution import get_global_expert_distribution_recorder
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.linear import ReplicatedLinear
from sglang.srt.layers.logits_processor import LogitsProcessor, LogitsProcessorOutput
from sglang.srt.layers.quantization.base_config import QuantizationConfig
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.layers.quantization.fp8_utils import quant_weight_ue8m0
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from torch import nn
from transformers import PretrainedConfig

from sglang_ep.host import needs_cpu_platform
from sglang_ep.models.common.decoder import lm_head, token_embedding
from sglang_ep.models.deepseek_common import DeepseekV2WeightLoaderMixin, stored_layers
from sglang_ep.models.deepseek_v2 import DeepseekV2ForCausalLM, DeepseekV2Layer
from sglang_ep.models.loading.formats import Plain, Weight, covering, spread
from sglang_ep.models.loading.names import DEEPSEEK_V2, Naming
from sglang_ep.models.loading.stored import Region

_BLOCK = (128, 128)


class CastToFp8(Weight):
    """A BF16 expert that is cast to FP8 as it is loaded, which halves what each draft step reads.

    Each block's scale is a power of two.
    """

    exact_dtype = torch.bfloat16

    @property
    def roles(self) -> set[str]:
        return {"weight", "scale"}

    def as_stored(self) -> dict[str, torch.Tensor]:
        values, scales = quant_weight_ue8m0(self.parts["weight"].whole(), list(_BLOCK))
        return {"weight": values, "scale": scales}

    def copy_to(self, target: torch.Tensor, region: Region) -> None:
        blocks, within = zip(*(covering(span, size) for span, size in zip(region, _BLOCK, strict=True)), strict=True)
        covered = tuple(slice(span.start * size, span.stop * size) for span, size in zip(blocks, _BLOCK, strict=True))
        values, scales = quant_weight_ue8m0(self.parts["weight"].whole()[covered].contiguous(), list(_BLOCK))
        target.copy_(values[within].float() * spread(scales, _BLOCK, within))


class NextNLayer(DeepseekV2Layer):
    def __init__(self, config: PretrainedConfig, quant_config: QuantizationConfig | None) -> None:
        prefix, expert_quant = f"model.layers.{config.num_hidden_layers}", quant_config
        # The CPU platform keeps the cast values unquantised.
        if envs.SGLANG_NVFP4_CKPT_FP8_NEXTN_MOE.get() and not needs_cpu_platform():
            expert_quant = Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=list(_BLOCK))
        super().__init__(config, [True], quant_config, 0, prefix, expert_quant)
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

    @property
    def checkpoint_naming(self) -> Naming:  # type: ignore[override]
        layers = self.config.num_hidden_layers
        # A draft that is published on its own is the one layer of its checkpoint.
        own = f"^model.layers.{0 if layers == 1 else layers}."
        others = (layer for layer in stored_layers(self.config) if layer != own)
        # The embedding and the head are the target's, though a checkpoint may repeat them in the draft's layer.
        shared = (".embed_tokens.", "^lm_head.", "^draft.shared_head_head.", "^model.norm.")
        released = ((f"{own}shared_head.", "^draft.shared_head_"), (own, "^draft."))
        return Naming(released, skipped=(*DEEPSEEK_V2.skipped, *shared, *others))

    def convert_weight(self, name: str, weight: Weight) -> Weight:
        is_bfloat16 = isinstance(weight, Plain) and weight.exact_dtype == torch.bfloat16
        if is_bfloat16 and "experts." in name and envs.SGLANG_NVFP4_CKPT_FP8_NEXTN_MOE.get():
            return CastToFp8(weight.parts)
        return weight

    get_model_config_for_expert_location = DeepseekV2ForCausalLM.get_model_config_for_expert_location
