"""Registers the model file that `--ep-model-files` chooses, and imports SGLang's others only if one is needed.

Why: `SGLANG_EXTERNAL_MODEL_PACKAGE` cannot choose by flag, ignores import errors, and may be the user's already.
Importing every stock model is much of start-up.

Drop when: SGLang's registry is lazy, and lets a plugin choose the class for an architecture.
"""

import importlib
import sys
from typing import Any

from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_server_args

from sglang_ep.config import EpConfig
from sglang_ep.launch.model_files import chosen_class
from sglang_ep.patches import hooks

_REGISTRY = "sglang.srt.models.registry"


def apply() -> None:
    if _REGISTRY not in sys.modules and not envs.SGLANG_EXTERNAL_MODEL_PACKAGE.get():
        # Naming any package defers the stock imports. This one has no model in it.
        with envs.SGLANG_EXTERNAL_MODEL_PACKAGE.override("sglang_ep.models.common"):
            importlib.import_module(_REGISTRY)
    hooks.before("sglang.srt.model_loader.utils.get_model_architecture", _register)


def _register(model_config: Any) -> None:
    if model_class := chosen_class(model_config, EpConfig.of(get_server_args())):
        importlib.import_module(_REGISTRY).ModelRegistry.models[model_class.__name__] = model_class
