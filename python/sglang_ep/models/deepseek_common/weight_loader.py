"""What DeepSeek's checkpoints add to loading: V4's names, NextN layers, and the shared expert's fusion."""

from dataclasses import dataclass, replace

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.quantization.base_config import QuantizationConfig
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.layers.quantization.fp8_utils import quant_weight_ue8m0
from sglang.srt.runtime_context import get_exec
from transformers import PretrainedConfig

from sglang_ep.host import needs_cpu_platform
from sglang_ep.models.loading.formats import Parts, Plain, Weight, covering, spread
from sglang_ep.models.loading.loader import WeightLoaderMixin
from sglang_ep.models.loading.names import DEEPSEEK_V2, DEEPSEEK_V4, Naming
from sglang_ep.models.loading.stored import Region

# The optional cast of a NextN draft's BF16 experts to block FP8, which halves what each draft step reads.


_BLOCK = (128, 128)


def casts_draft_experts() -> bool:
    return bool(envs.SGLANG_NVFP4_CKPT_FP8_NEXTN_MOE.get())


def draft_expert_quantisation(quant_config: QuantizationConfig | None) -> QuantizationConfig | None:
    """What to build the draft's experts with. The CPU platform keeps the cast values unquantised."""
    if not casts_draft_experts() or needs_cpu_platform():
        return quant_config
    return Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=list(_BLOCK))


@dataclass(frozen=True)
class CastToFp8(Weight):
    """A weight that is cast to FP8 as it is loaded. Each block's scale is a power of two."""

    parts: Parts

    @classmethod
    def if_bfloat16(cls, weight: Weight) -> Weight:
        return cls(weight.parts) if isinstance(weight, Plain) and weight.exact_dtype == torch.bfloat16 else weight

    @property
    def exact_dtype(self) -> torch.dtype:
        return torch.bfloat16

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


# What DeepSeek's checkpoints add to loading: V4's names, NextN layers, and the shared expert's fusion.


class DeepseekV2WeightLoaderMixin(WeightLoaderMixin):
    """For V2, V3 and V4. NextN layers are stored after the target's, and each model skips the other's."""

    config: PretrainedConfig
    is_draft = False

    @property
    def checkpoint_naming(self) -> Naming:  # type: ignore[override]
        naming = DEEPSEEK_V4 if self.config.model_type == "deepseek_v4" else DEEPSEEK_V2
        layers = self.config.num_hidden_layers
        drafts = range(layers, layers + (getattr(self.config, "num_nextn_predict_layers", 0) or 0))
        if not self.is_draft:
            return replace(naming, skipped=(*naming.skipped, *map(_layer, drafts)))
        # A draft that is published on its own is the one layer of its checkpoint.
        own = 0 if layers == 1 else layers
        # The embedding and the head are the target's, though a checkpoint may repeat them in the draft's layer.
        shared = (".embed_tokens.", "^lm_head.", "^draft.shared_head_head.", "^model.norm.")
        skipped = (*naming.skipped, *shared, *(_layer(index) for index in range(drafts.stop) if index != own))
        released = ((f"{_layer(own)}shared_head.", "^draft.shared_head_"), (_layer(own), "^draft."))
        return Naming(released, skipped=skipped)

    def convert_weight(self, name: str, weight: Weight) -> Weight:
        if self.is_draft and casts_draft_experts() and "experts." in name:
            return CastToFp8.if_bfloat16(weight)
        return weight

    @classmethod
    def shared_experts_fusion_disable_reason(
        cls, config: PretrainedConfig, quant_config: QuantizationConfig | None
    ) -> str | None:
        """Say why the shared experts cannot be fused, if so. SGLang asks before it builds the model."""
        if not get_exec().moe.enforce_shared_experts_fusion:
            return "sglang-ep's model files fuse the shared expert only under --enforce-shared-experts-fusion."
        return None

    @classmethod
    def num_fusable_shared_experts(cls, config: PretrainedConfig) -> int:
        return int(config.n_shared_experts or 0)


def _layer(index: int) -> str:
    return f"^model.layers.{index}."
