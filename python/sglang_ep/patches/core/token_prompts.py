"""Answers a request that gives embeddings in place of tokens with an error, if the model has hash layers.

Why: those layers choose experts by token id. SGLang makes up an id for each embedding, or takes a placeholder's, and
answers as if nothing were wrong.

Drop when: SGLang refuses such a request.
"""

from typing import Any

from sglang_ep.models.deepseek_common.config import has_hash_layers
from sglang_ep.patches import hooks

_MANAGER = "sglang.srt.managers.tokenizer_manager.TokenizerManager"
# `/v1/score` turns its own overrides into the second.
_EMBEDDINGS = ("input_embeds", "positional_embed_overrides", "embed_overrides")


def apply() -> None:
    # The first comes before SGLang's advice to restart with --disable-radix-cache. A batch may pass only the second.
    for method in ("_tokenize_one_request", "_validate_one_request"):
        hooks.before(f"{_MANAGER}.{method}", _check)


def _check(manager: Any, request: Any, *_: object, **__: object) -> None:
    given = [name for name in _EMBEDDINGS if getattr(request, name, None) is not None]
    if given and has_hash_layers(manager.model_config.hf_text_config):
        raise ValueError(
            f"This model's hash layers route by token id, so it cannot take {given[0]}. Send text or input_ids alone."
        )
