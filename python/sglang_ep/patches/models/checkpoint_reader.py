"""Gives our models the location of each tensor in a safetensors checkpoint, in place of its values.

Why: SGLang's readers map whole shards and keep every page that was touched, do not say which file a tensor came from,
and show the names only one at a time, so that a bad checkpoint is found when half of it has been written.

Drop when: SGLang lets a model read a checkpoint for itself.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from sglang.srt.configs.load_config import LoadFormat
from sglang.srt.runtime_context import get_model

from sglang_ep.launch.model_files import runs_our_file
from sglang_ep.models.loading.stored import list_tensors
from sglang_ep.patches import hooks

# A user who tunes SGLang's own reader gets that reader.
_READER_FLAGS = (
    "weight_loader_disable_mmap",
    "weight_loader_prefetch_checkpoints",
    "weight_loader_drop_cache_after_load",
)


def apply() -> None:
    hooks.around("sglang.srt.model_loader.loader.DefaultModelLoader._get_weights_iterator", _locate)


def _locate(read: Callable[..., Any], loader: Any, source: Any, **options: Any) -> Any:
    if (
        source.model_config is None
        or not runs_our_file(source.model_config)
        or loader.load_config.load_format not in (LoadFormat.AUTO, LoadFormat.SAFETENSORS)
        or any(getattr(get_model(), name) for name in _READER_FLAGS)
    ):
        return read(loader, source, **options)
    folder, files, is_safetensors = loader._prepare_weights(
        source.model_or_path, source.revision, source.fall_back_to_pt, source.allow_patterns_overrides
    )
    if not is_safetensors:
        return read(loader, source, **options)
    return [(tensor.name, tensor) for tensor in list_tensors(Path(folder), map(Path, files))]
