"""Checks a checkpoint before `/update_weights_from_disk` touches the model, and refuses a bad one. Our model files
check every tensor, and for SGLang's each file must be whole. If loading still fails, rolls back to the one before.

Why: when an update fails, SGLang "rolls back" by loading the same checkpoint again, and that ends the server.

Drop when: SGLang checks a checkpoint first, and rolls back to the one before.
"""

import copy
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import safe_open
from sglang.srt.configs.load_config import LoadConfig, LoadFormat
from sglang.srt.model_loader.loader import DefaultModelLoader

from sglang_ep.formats.faults import naming
from sglang_ep.models.loading.loader import WeightLoaderMixin
from sglang_ep.patches import hooks
from sglang_ep.runtime import EpRuntime

_UPDATER = "sglang.srt.model_executor.model_runner_components.weight_updater.WeightUpdater"
_LOADER = "sglang.srt.model_loader.loader.DefaultModelLoader"
# During an update: the model's config, and the path that it had.
_earlier: list[tuple[Any, str]] = []


def apply() -> None:
    hooks.around(f"{_UPDATER}.update_weights_from_disk", _check_first)
    hooks.around(f"{_LOADER}.load_weights_and_postprocess", _or_name_the_earlier)


def _check_first(
    update: Callable[..., tuple[bool, str]],
    updater: Any,
    model_path: str,
    load_format: str,
    weight_name_filter: Any = None,
    **options: Any,
) -> tuple[bool, str]:
    model, config = updater.get_model(), copy.copy(updater.model_config)
    config.model_path = model_path
    try:
        _check(model, config, load_format, whole=weight_name_filter is None)
    except Exception as error:  # a download or one of SGLang's readers may raise anything
        # Another rank may have found nothing wrong, and all must count the same updates.
        if EpRuntime.current:
            EpRuntime.current.weights_changed()
        if updater.get_model_runner().is_draft_worker:
            return False, f"The target's weights were changed, but not the draft's: {error}"
        return False, f"The weights were not changed: {error}"
    _earlier.append((updater.model_config, updater.model_config.model_path))
    try:
        return update(updater, model_path, load_format, weight_name_filter, **options)
    finally:
        _earlier.clear()


def _check(model: Any, config: Any, load_format: str, whole: bool) -> None:
    loader = DefaultModelLoader(LoadConfig(load_format=load_format))
    source = DefaultModelLoader.Source.init_new(config, model)
    if isinstance(model, WeightLoaderMixin) and whole:
        model.check_checkpoint(loader._get_weights_iterator(source))
    elif loader.load_config.load_format in (LoadFormat.AUTO, LoadFormat.SAFETENSORS):
        folder, files, is_safetensors = loader._prepare_weights(
            source.model_or_path, source.revision, source.fall_back_to_pt, source.allow_patterns_overrides
        )
        if is_safetensors and (index := Path(folder, "model.safetensors.index.json")).exists():
            with naming(index):
                files = [Path(folder, name) for name in set(json.loads(index.read_bytes())["weight_map"].values())]
        for file in sorted(files) if is_safetensors else ():
            with naming(file), safe_open(file, "pt"):
                pass


def _or_name_the_earlier(load: Callable[..., None], *args: object, **options: object) -> None:
    try:
        load(*args, **options)
    except Exception:
        for config, path in _earlier:
            config.model_path = path
        raise
