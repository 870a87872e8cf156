"""Updates and exports of the weights.

Tells the runtime of each weight update.

Why: the copies of experts that it keeps are then stale, and SGLang has no hook for an update.

Drop when: SGLang calls plugins before it changes weights.

Checks a checkpoint before `/update_weights_from_disk` touches the model, and refuses a bad one. Our model files
check every tensor, and for SGLang's each file must be whole. If loading still fails, rolls back to the one before.

Why: when an update fails, SGLang "rolls back" by loading the same checkpoint again, and that ends the server.

Drop when: SGLang checks a checkpoint first, and rolls back to the one before.

Refuses to save or send a rank's tensors as they are, or to write experts' rows directly, unless the experts are in
order.

Why: such tensors do not say which expert is in which row. Whoever loads them takes the experts to be in order, and then
serves wrong tokens.

Drop when: SGLang keeps the placement with such tensors.

Lets a `direct` weight update give an expert tensor's placed rows alone, as it would without MoonEP.

Why: prefetch slots are rows of the same tensors, and that update insists on a parameter's whole shape.

Drop when: SGLang knows of prefetch slots.

Keeps requests from using a cached prefix that earlier weights made. Has `/flush_cache` fail if any replica's did.

Why: a replica that still has a request cannot flush its cache after a weight update. SGLang then reports a failure, and
serves the new weights on the old prefixes. 0.5 also answers `/flush_cache` with the first replica's reply alone.

Drop when: SGLang's cache is keyed by the weights' version.
"""

import copy
import json
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from sglang.srt.configs.load_config import LoadConfig, LoadFormat
from sglang.srt.managers.io_struct import FlushCacheReqInput
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.runtime_context import get_disagg

from sglang_ep.formats.faults import naming
from sglang_ep.formats.placement import in_order
from sglang_ep.layers.moe.layout import live_placements
from sglang_ep.models.loading.loader import WeightLoaderMixin
from sglang_ep.patches import hooks
from sglang_ep.runtime import EpRuntime

_RUNNER = "sglang.srt.model_executor.model_runner.ModelRunner"
_UPDATER = "sglang.srt.model_executor.model_runner_components.weight_updater.WeightUpdater"
_UPDATES = (
    "update_weights_from_disk",
    "update_weights_from_tensor",
    "update_weights_from_ipc",
    "load_weights_from_distributed",
    "end_weight_update",
)
_LOADER = "sglang.srt.model_loader.loader.DefaultModelLoader"
# During an update: the model's config, and the path that it had.
_earlier: list[tuple[Any, str]] = []
_COMPONENTS = "sglang.srt.model_executor.model_runner_components"
NamedTensors = Iterable[tuple[str, torch.Tensor]]
_MANAGERS = "sglang.srt.managers"
# The updates after which this replica could not flush.
_unflushed = 0


def apply() -> None:
    for name in _UPDATES:
        hooks.before(f"{_UPDATER}.{name}", _weights_change)
    # A trainer that writes into the ranks' memory by itself does so during a pause.
    hooks.before("sglang.srt.managers.scheduler.Scheduler.continue_generation", _weights_change)
    hooks.before(f"{_RUNNER}.check_weights", _weights_checked)

    hooks.around(f"{_UPDATER}.update_weights_from_disk", _check_first)
    hooks.around(f"{_LOADER}.load_weights_and_postprocess", _or_name_the_earlier)

    hooks.after(f"{_COMPONENTS}.weight_exporter.WeightExporter._weight_export_unsupported_reason", _why_no_export)
    hooks.around(f"{_COMPONENTS}.weight_updater.WeightUpdater.update_weights_from_tensor", _unless_rows_differ)

    hooks.around(
        "sglang.srt.model_executor.model_runner_components.weight_updater._model_load_weights_direct", _with_slot_rows
    )

    hooks.around(
        f"{_MANAGERS}.scheduler_components.weight_updater.SchedulerWeightUpdaterManager.flush_cache_after_weight_update",
        _retire_prefixes,
    )
    hooks.after(f"{_MANAGERS}.schedule_batch.Req.__init__", lambda _, request, *__, **___: _set_apart(request))
    hooks.around(f"{_MANAGERS}.communicator.FanOutCommunicator.__call__", _failures_first)


def _weights_change(*_: object, **__: object) -> None:
    if EpRuntime.current:
        EpRuntime.current.weights_changed()


def _weights_checked(_: ModelRunner, action: str, *__: object, **___: object) -> None:
    if EpRuntime.current and action == "reset_tensors":
        EpRuntime.current.weights_reset()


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
        _check_checkpoint(model, config, load_format, whole=weight_name_filter is None)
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


def _check_checkpoint(model: Any, config: Any, load_format: str, whole: bool) -> None:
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


def _are_in_order(runtime: EpRuntime) -> bool:
    placements = live_placements()
    return np.array_equal(placements, in_order(len(placements), runtime.rank.holdings.experts, placements.shape[1]))


def _why_no_export(reason: str | None, _: object) -> str | None:
    if reason or not (runtime := EpRuntime.current):
        return reason
    if _are_in_order(runtime) and runtime.rows.total == runtime.rank.holdings.experts:
        return None
    return (
        "The experts have moved, or have replicas or prefetch slots, so a rank's tensors are no checkpoint. "
        "Export from a launch with no EPLB, no redundant experts and no moonep."
    )


def _unless_rows_differ(
    update: Callable[..., tuple[bool, str]], updater: Any, named_tensors: Any, load_format: str | None = None
) -> tuple[bool, str]:
    if load_format == "direct" and (runtime := EpRuntime.current) and not _are_in_order(runtime):
        modules = dict(updater.get_model().named_modules())
        for name, _ in named_tensors:
            if getattr(modules.get(name.rpartition(".")[0]), "uses_expert_location", False):
                return False, (
                    f"The weights were not changed: the experts are not in order, so {name} cannot be written "
                    "directly. Send each expert under its checkpoint's name, with no load_format."
                )
    return update(updater, named_tensors, load_format)


def _with_slot_rows(load: Callable[..., None], model: torch.nn.Module, named_tensors: NamedTensors) -> None:
    runtime, tensors = EpRuntime.current, dict(named_tensors)
    if runtime and (slots := runtime.rows.prefetch):
        placed = runtime.rows.placed
        for name, tensor in tensors.items():
            layer, parameter = model.get_submodule(name.rpartition(".")[0]), model.get_parameter(name)
            has_slots = getattr(layer, "uses_expert_location", False)
            if has_slots and parameter.shape[:1] == (layer.num_local_experts,) == (len(tensor) + slots,):
                # The slots are about to be emptied.
                kept = parameter[placed : placed + slots].to(tensor)
                tensors[name] = torch.cat((tensor[:placed], kept, tensor[placed:]))
    load(model, list(tensors.items()))


def _retire_prefixes(
    flush: Callable[..., tuple[bool, str]], updater: Any, update: object, success: bool, message: str
) -> tuple[bool, str]:
    global _unflushed
    flushed, _ = flush(updater, update, True, message)
    if flushed:
        return success, message
    _unflushed += 1
    # A decode server's waiting requests have their cache already.
    for request in updater.scheduler.waiting_queue if get_disagg().disaggregation_mode != "decode" else ():
        _set_apart(request)
    return success, f"{message} Requests that were running keep their cache, and no other request can use it."


def _set_apart(request: Any) -> None:
    """A prefix matches only under the same `extra_key`. The old ones are evicted as the room is needed."""
    if _unflushed:
        request.extra_key = f"{request.extra_key or ''}|weights {_unflushed}"


async def _failures_first(ask: Callable[..., Awaitable[list[Any]]], communicator: object, request: object) -> list[Any]:
    replies = await ask(communicator, request)
    return sorted(replies, key=lambda reply: reply.success) if isinstance(request, FlushCacheReqInput) else replies
