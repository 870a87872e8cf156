"""The optional cast of a NextN draft's BF16 experts to block FP8, which halves what each draft step reads."""

from dataclasses import dataclass

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.quantization.base_config import QuantizationConfig
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.layers.quantization.fp8_utils import quant_weight_ue8m0

from sglang_ep.host import needs_cpu_platform
from sglang_ep.models.loading.formats import Parts, Plain, Weight, covering, spread
from sglang_ep.models.loading.stored import Region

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
