"""The layers that choose experts by token id, as DeepSeek-V4's first ones do.

Has SGLang's hash layers give their routes to `--enable-return-routed-experts`, as the checkpoint's expert ids.

Why: only its other routers do, so a trainer gets zeros for V4's first layers.

Drop when: `HashTopK` and MegaMoE's fused gate capture a hash layer's routes.

Answers a request that gives embeddings in place of tokens with an error, if the model has hash layers.

Why: those layers choose experts by token id. SGLang makes up an id for each embedding, or takes a placeholder's, and
answers as if nothing were wrong.

Drop when: SGLang refuses such a request.
"""

from typing import Any

import torch
from sglang.srt.layers.moe.hash_topk import HashTopK
from sglang.srt.state_capturer.routed_experts import get_global_experts_capturer

from sglang_ep.models.deepseek_config import has_hash_layers
from sglang_ep.patches import hooks

_MOE = "sglang.srt.layers.moe"
_TOKENIZER = "sglang.srt.managers.tokenizer_manager.TokenizerManager"
# `/v1/score` turns its own overrides into the second.
_EMBEDDINGS = ("input_embeds", "positional_embed_overrides", "embed_overrides")


def apply() -> None:
    hooks.before(f"{_MOE}.hash_topk.HashTopK.forward", _before_router)
    hooks.after(f"{_MOE}.mega_gate.run_mega_gate", _after_fused_gate)

    # The first comes before SGLang's advice to restart with --disable-radix-cache. A batch may pass only the second.
    for method in ("_tokenize_one_request", "_validate_one_request"):
        hooks.before(f"{_TOKENIZER}.{method}", _refuse_embeddings)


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


def _refuse_embeddings(manager: Any, request: Any, *_: object, **__: object) -> None:
    given = [name for name in _EMBEDDINGS if getattr(request, name, None) is not None]
    if given and has_hash_layers(manager.model_config.hf_text_config):
        raise ValueError(
            f"This model's hash layers route by token id, so it cannot take {given[0]}. Send text or input_ids alone."
        )
