"""Lets a `direct` weight update give an expert tensor's placed rows alone, as it would without MoonEP.

Why: prefetch slots are rows of the same tensors, and that update insists on a parameter's whole shape.

Drop when: SGLang knows of prefetch slots.
"""

from collections.abc import Callable, Iterable

import torch

from sglang_ep.patches import hooks
from sglang_ep.runtime import EpRuntime

NamedTensors = Iterable[tuple[str, torch.Tensor]]


def apply() -> None:
    hooks.around(
        "sglang.srt.model_executor.model_runner_components.weight_updater._model_load_weights_direct", _with_slot_rows
    )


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
