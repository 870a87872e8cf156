"""Whose model file serves a checkpoint."""

import importlib

from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_server_args

from sglang_ep.config import EpConfig
from sglang_ep.host import prefers_our_files
from sglang_ep.models import MODEL_FILES

# Where SGLang keeps the architectures that we are mostly run with, so that it need not import all to find them.
_STOCK_FILES = {
    "DeepseekV2ForCausalLM": "sglang.srt.models.deepseek_v2",
    "DeepseekV3ForCausalLM": "sglang.srt.models.deepseek_v2",
    "GraniteMoeForCausalLM": "sglang.srt.models.granitemoe",
}


def chosen_class(model_config: ModelConfig, config: EpConfig) -> type | None:
    """None leaves the search to SGLang's registry."""
    architecture, choice = model_config.hf_config.architectures[0], config.ep_model_files
    users_package = envs.SGLANG_EXTERNAL_MODEL_PACKAGE.get()
    if choice != "plugin" and users_package and architecture in _classes_in(users_package):
        return None
    module = (_STOCK_FILES | MODEL_FILES if prefers_our_files(choice) else _STOCK_FILES).get(architecture)
    return getattr(importlib.import_module(module), architecture) if module else None


def is_ours(model_class: type | None) -> bool:
    return model_class is not None and model_class.__module__ in MODEL_FILES.values()


def runs_our_file(model_config: ModelConfig) -> bool:
    """In a process that has the server's arguments."""
    return is_ours(chosen_class(model_config, EpConfig.of(get_server_args())))


def _classes_in(package: str) -> dict[str, type]:
    # Imported late: importing the registry imports every stock model, until the model_registry patch has run.
    from sglang.srt.models.registry import import_model_classes

    return import_model_classes(package)
