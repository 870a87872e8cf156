"""Drops MoonEP's prefetch slots before weights are updated from tensors.

Why: the `direct` and custom formats write to parameters without the layer's weight loader, which is what drops the
slots on every other path. A slot would go on serving the old weights.

Drop when: SGLang tells modules that their weights changed.
"""

from typing import Any

from sglang_ep.layers.moe.layer import moe_layers
from sglang_ep.patches import hooks


def apply() -> None:
    hooks.before(
        "sglang.srt.model_executor.model_runner_components.weight_updater.WeightUpdater.update_weights_from_tensor",
        _drop_slots,
    )


def _drop_slots(updater: Any, *_: Any, **__: Any) -> None:
    for layer in moe_layers(updater.get_model()):
        layer.weights_changed()
