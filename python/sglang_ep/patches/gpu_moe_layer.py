"""Under `moonep` and `balanced` on a GPU, gives model files our MoE layer, and adds its prefetch rows once the weights
are post-processed, at start-up and after an update.

Why: SGLang's layer dispatches a route to the slot that the router named, and has only placed slots.

Drop when: SGLang lets a plugin register an MoE layer, and tells it when its weights have changed.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.layers.moe import get_moe_a2a_backend
from sglang.srt.runtime_context import get_parallel

from sglang_ep.kernels.cpu.warm_up import one_compiler_at_a_time
from sglang_ep.layers.moe.balanced_layer import balanced_layers, batch_planners
from sglang_ep.layers.moe.gpu.layer import DeviceMoE
from sglang_ep.layers.moe.moonep.slots import log_memory
from sglang_ep.patches import hooks
from sglang_ep.patches.eplb_manager import after_weight_updates
from sglang_ep.planning.step import plan_step


def apply() -> None:
    hooks.around("sglang.srt.layers.moe.ep_moe.layer.get_moe_impl_class", _layer_class)
    hooks.around("sglang.srt.layers.moe.fused_moe_triton.layer.create_moe_dispatcher", _create_dispatcher)
    # Before anything keeps a view of the weights, and before the KV cache is sized.
    hooks.after("sglang.srt.model_executor.model_runner.load_model_with_memory_saver", _loaded)
    after_weight_updates(lambda _, updater, *__, **___: _add_rows(updater.get_model()))


def _layer_class(sglangs: Callable[..., type], *args: Any, **kwargs: Any) -> type:
    # A draft may have another backend than its target.
    return DeviceMoE if get_moe_a2a_backend().is_deepep() else sglangs(*args, **kwargs)


def _create_dispatcher(create: Callable[..., Any], config: Any, **kwargs: Any) -> Any:
    if isinstance(config.layer, DeviceMoE):
        return config.layer.create_dispatcher(lambda: create(config, **kwargs))
    return create(config, **kwargs)


def _loaded(loaded: Any, *, is_draft_worker: bool, **_: Any) -> None:
    _add_rows(loaded.model)
    if not balanced_layers(loaded.model) and not is_draft_worker and get_parallel().pp_size == 1:
        raise RuntimeError(f"{type(loaded.model).__name__} did not take sglang-ep's MoE layer, and cannot be balanced")
    if planners := batch_planners(loaded.model):
        if get_parallel().tp_rank == 0:
            log_memory([planner.slots for planner in planners])
        with one_compiler_at_a_time():
            plan_step([[1]], [[0]], [[-1]]).sent_by(0)


def _add_rows(model: Any) -> None:
    for layer in balanced_layers(model):
        layer.weights_changed()
