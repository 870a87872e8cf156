"""Refuses to save or send a rank's tensors as they are, or to write experts' rows directly, unless the experts are in
order.

Why: such tensors do not say which expert is in which row. Whoever loads them takes the experts to be in order, and then
serves wrong tokens.

Drop when: SGLang keeps the placement with such tensors.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from sglang_ep.formats.placement import in_order
from sglang_ep.layers.moe.layout import live_placements
from sglang_ep.patches import hooks
from sglang_ep.runtime import EpRuntime

_COMPONENTS = "sglang.srt.model_executor.model_runner_components"


def apply() -> None:
    hooks.after(f"{_COMPONENTS}.weight_exporter.WeightExporter._weight_export_unsupported_reason", _why_no_export)
    hooks.around(f"{_COMPONENTS}.weight_updater.WeightUpdater.update_weights_from_tensor", _unless_rows_differ)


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
