"""Has SGLang's hash layers give their routes to `--enable-return-routed-experts`, as the checkpoint's expert ids.

Why: only its other routers do, so a trainer gets zeros for V4's first layers.

Drop when: `HashTopK` and MegaMoE's fused gate capture a hash layer's routes.
"""

from typing import Any

import torch
from sglang.srt.layers.moe.hash_topk import HashTopK
from sglang.srt.state_capturer.routed_experts import get_global_experts_capturer

from sglang_ep.patches import hooks

_MOE = "sglang.srt.layers.moe"


def apply() -> None:
    hooks.before(f"{_MOE}.hash_topk.HashTopK.forward", _before_router)
    hooks.after(f"{_MOE}.mega_gate.run_mega_gate", _after_fused_gate)


def _before_router(
    router: HashTopK, hidden_states: object, router_logits: object, input_ids: torch.Tensor, *_: object, **__: object
) -> None:
    _capture(router, input_ids)


def _after_fused_gate(
    routing: object, moe: Any, hidden_states: torch.Tensor, input_ids: torch.Tensor, *_: object, **__: object
) -> None:
    # With no result, the gate has left the layer to its router.
    if routing is not None and moe.is_hash:
        _capture(moe.topk, input_ids[: len(hidden_states)])


def _capture(router: HashTopK, token_ids: torch.Tensor) -> None:
    if (capturer := get_global_experts_capturer()) is not None and not router.is_draft:
        # Padding may have any id.
        capturer.capture(router.layer_id, router.tid2eid[token_ids.clamp(0, len(router.tid2eid) - 1)])
