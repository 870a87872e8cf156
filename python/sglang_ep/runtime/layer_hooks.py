"""Our hooks in an MoE layer: for the prefetch slots, and for the timers."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput

from sglang_ep.balancing.rank import Rank
from sglang_ep.balancing.telemetry import COMBINE, DISPATCH, EXPERTS
from sglang_ep.balancing.timers import StepTimer

# Call MoonEP round a layer's dispatcher, whichever that is, for the slots that are filled within a step.
#
# The router would not do: a rank with no tokens skips it, and a prefill graph captures it.


def hook_dispatcher(layer: FusedMoE, rank: Rank) -> None:
    index, shared, width = layer.layer_id, layer.num_fused_shared_experts, rank.rows.width

    def before(_: object, hidden: torch.Tensor, routes: StandardTopKOutput) -> tuple[torch.Tensor, object]:
        rank.before_dispatch(index)
        if not rank.controller.plans_batch:
            return hidden, routes
        ids = routes.topk_ids
        if not shared:
            return hidden, routes._replace(topk_ids=rank.redirect(index, ids))
        # SGLang has added the shared expert's column, and its row after each rank's others.
        routed = ids[:, :-shared]
        routed = rank.redirect(index, routed - routed.clamp(0) // (width + shared) * shared)
        routed += routed.clamp(0) // width * shared
        return hidden, routes._replace(topk_ids=torch.cat((routed, ids[:, -shared:]), dim=1))

    layer.dispatcher.register_pre_dispatch_hook(before)
    layer.dispatcher.register_post_dispatch_hook(lambda *_: rank.after_dispatch(index))


# Time a layer's dispatch, experts and combine, whichever dispatcher and runner it has.
#
# SGLang's dispatcher hooks would not do: two-batch overlap calls each operation's two halves, and passes them by.


def time_layer(layer: FusedMoE, timer: StepTimer) -> None:
    layer.run_moe_core = _timed(layer.run_moe_core, timer, layer.layer_id, EXPERTS)
    for operation, span in (("dispatch", DISPATCH), ("combine", COMBINE)):
        for name in (operation, f"{operation}_a", f"{operation}_b"):
            if method := getattr(layer.dispatcher, name, None):
                setattr(layer.dispatcher, name, _timed(method, timer, layer.layer_id, span))


def _timed(method: Callable[..., Any], timer: StepTimer, layer: int, span: int) -> Callable[..., Any]:
    def timed(*args: object, **options: object) -> Any:
        if torch.compiler.is_compiling() or not timer.start(layer, span):
            return method(*args, **options)
        try:
            return method(*args, **options)
        finally:
            timer.stop(layer, span)

    return timed
