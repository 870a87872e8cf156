"""A launch, as the rules and the defaults read it."""

from dataclasses import dataclass
from functools import cached_property

import torch
from sglang.srt.arg_groups.overrides import model_config_of, resolving_view
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.eplb.expert_location import ModelConfigForExpertLocation
from sglang.srt.server_args import ServerArgs
from transformers import PretrainedConfig

from sglang_ep.config import MOONEP, EpConfig, Plan
from sglang_ep.host import needs_cpu_platform
from sglang_ep.launch.model_files import chosen_class, is_ours
from sglang_ep.models import DEEPSEEK_V4


@dataclass(frozen=True)
class Launch:
    """server_args: the user's own input. What is known of the model may be read only once its files are located."""

    server_args: ServerArgs
    config: EpConfig

    def __getitem__(self, name: str) -> object:
        """For `str.format_map`, which then computes only the fields that a message names."""
        return getattr(self, name)

    @property
    def args(self) -> ServerArgs:
        """The arguments as resolved so far."""
        return resolving_view(self.server_args)

    @property
    def plan(self) -> Plan:
        return self.config.plan

    @property
    def on_cpu(self) -> bool:
        return needs_cpu_platform()

    @property
    def nvidia(self) -> bool:
        return torch.cuda.is_available() and not torch.version.hip

    @property
    def who(self) -> str:
        """The subject of an error's sentence."""
        if self.plan.moonep:
            return "MoonEP on the CPU platform" if self.on_cpu else "MoonEP"
        if self.on_cpu:
            return "The CPU platform"
        return "Balanced dispatch" if self.plan.balanced else "sglang-ep"

    @property
    def a2a_backend(self) -> str:
        """Waterfill makes SGLang replace a backend that it does not work with."""
        given = self.args.moe_a2a_backend or "none"
        return "deepep" if self.args.enable_waterfill and given not in ("megamoe", MOONEP) else str(given)

    @property
    def all_to_all(self) -> bool:
        return self.a2a_backend != "none"

    @property
    def fused_shared_experts(self) -> int:
        fuses = self.args.enforce_shared_experts_fusion or self.args.enable_waterfill
        return int(fuses and (getattr(self.model, "n_shared_experts", 0) or 0))

    @property
    def expert_ranks(self) -> int:
        """An all-to-all backend spreads the experts over every rank, whatever --ep-size says."""
        return int(self.args.tp_size if self.all_to_all else self.args.ep_size)

    @property
    def attention_ranks(self) -> int:
        return int(self.args.tp_size // self.args.attn_dp_size)

    @property
    def model_config(self) -> ModelConfig:
        return model_config_of(self.server_args)

    @property
    def model(self) -> PretrainedConfig:
        return self.model_config.hf_text_config

    @property
    def architecture(self) -> str:
        return str(self.model_config.hf_config.architectures[0])

    @property
    def is_v4(self) -> bool:
        return self.architecture == DEEPSEEK_V4

    @property
    def quantisation(self) -> dict[str, object]:
        """As the model's config declares it."""
        return getattr(self.model, "quantization_config", None) or {}

    @cached_property
    def runs_our_file(self) -> bool:
        return is_ours(chosen_class(self.model_config, self.config))

    @cached_property
    def model_class(self) -> type:
        # Imported late: importing the registry imports every stock model, until the model_registry patch has run.
        from sglang.srt.models.registry import ModelRegistry

        chosen = chosen_class(self.model_config, self.config)
        return chosen or ModelRegistry.resolve_model_cls(self.model_config.hf_config.architectures)[0]

    @cached_property
    def layout(self) -> ModelConfigForExpertLocation:
        """None if the model file has no expert-parallel layer."""
        describe = getattr(self.model_class, "get_model_config_for_expert_location", None)
        return describe(self.model_config.hf_config) if describe else None

    @property
    def slots(self) -> int:
        return int(self.layout.num_logical_experts + self.args.ep_num_redundant_experts)
