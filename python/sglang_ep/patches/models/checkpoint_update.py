"""Has our models check a whole checkpoint before `/update_weights_from_disk` touches them, and refuse a bad one.

Why: when an update fails, SGLang "rolls back" by loading the same checkpoint again, and that ends the server.

Drop when: SGLang checks a checkpoint first, or rolls back to the one before.
"""

import copy
from collections.abc import Callable
from typing import Any

from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.model_loader.loader import DefaultModelLoader

from sglang_ep.models.loading.loader import WeightLoaderMixin
from sglang_ep.patches import hooks
from sglang_ep.runtime import EpRuntime

_UPDATER = "sglang.srt.model_executor.model_runner_components.weight_updater.WeightUpdater"


def apply() -> None:
    hooks.around(f"{_UPDATER}.update_weights_from_disk", _check_first)


def _check_first(
    update: Callable[..., tuple[bool, str]],
    updater: Any,
    model_path: str,
    load_format: str,
    weight_name_filter: Any = None,
    **options: Any,
) -> tuple[bool, str]:
    model = updater.get_model()
    if isinstance(model, WeightLoaderMixin) and weight_name_filter is None:
        config = copy.copy(updater.model_config)
        config.model_path = model_path
        try:
            loader = DefaultModelLoader(LoadConfig(load_format=load_format))
            model.check_checkpoint(loader._get_weights_iterator(DefaultModelLoader.Source.init_new(config, model)))
        except Exception as error:  # a download or one of SGLang's readers may raise anything
            # Another rank may have found nothing wrong, and all must count the same updates.
            if EpRuntime.current:
                EpRuntime.current.weights_changed()
            if getattr(model, "is_draft", False):
                return False, f"The target's weights were changed, but not the draft's: {error}"
            return False, f"The weights were not changed: {error}"
    return update(updater, model_path, load_format, weight_name_filter, **options)
