"""Time a layer's dispatch, experts and combine, whichever dispatcher and runner it has.

SGLang's dispatcher hooks would not do: two-batch overlap calls each operation's two halves, and passes them by.
"""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

from sglang_ep.balancing.timing.step_times import COMBINE, DISPATCH, EXPERTS
from sglang_ep.balancing.timing.timer import StepTimer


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
