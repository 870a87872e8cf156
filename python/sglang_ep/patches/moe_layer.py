"""Gives model files our expert-parallel MoE layer, and gives that layer our dispatchers.

Why: SGLang's runners and DeepEP need a GPU, its torch fallback cannot skip a route, and it has no MoonEP.

Drop when: SGLang lets a plugin register an MoE layer and a dispatcher.
"""

from collections.abc import Callable
from typing import Any

from sglang_ep.layers.moe.layer import ExpertParallelMoE
from sglang_ep.patches import hooks


def apply() -> None:
    hooks.replace("sglang.srt.layers.moe.ep_moe.layer.get_moe_impl_class", lambda *_, **__: ExpertParallelMoE)
    hooks.around("sglang.srt.layers.moe.fused_moe_triton.layer.create_moe_dispatcher", _create_dispatcher)


def _create_dispatcher(create: Callable[..., Any], config: Any, **kwargs: Any) -> Any:
    return config.layer.create_dispatcher() if isinstance(config.layer, ExpertParallelMoE) else create(config, **kwargs)
