"""What DeepSeek's checkpoints add to loading: V4's names, NextN layers, and the shared expert's fusion."""

from dataclasses import replace

from sglang.srt.layers.quantization.base_config import QuantizationConfig
from sglang.srt.runtime_context import get_exec
from transformers import PretrainedConfig

from sglang_ep.models.deepseek_common.draft_fp8 import CastToFp8, casts_draft_experts
from sglang_ep.models.loading.formats import Weight
from sglang_ep.models.loading.loader import WeightLoaderMixin
from sglang_ep.models.loading.names import Naming
from sglang_ep.models.loading.spellings import DEEPSEEK_V2, DEEPSEEK_V4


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
