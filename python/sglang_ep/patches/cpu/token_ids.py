"""Answers a request whose `input_ids` are outside the vocabulary with an error.

Why: SGLang passes them to the embedding, where the failed look-up ends the rank, and the server with it.

Drop when: SGLang checks the ids of a prompt.
"""

from collections.abc import Sequence
from typing import Any

from sglang_ep.patches import hooks


def apply() -> None:
    hooks.before("sglang.srt.managers.tokenizer_manager.TokenizerManager._validate_one_request", _check)


def _check(manager: Any, request: Any, input_ids: Sequence[int] | None, **_: object) -> None:
    # An image's placeholders may lie outside, and are replaced before the look-up.
    if not input_ids or request.contains_mm_input():
        return
    size = manager.model_config.vocab_size
    for token in (min(input_ids), max(input_ids)):
        if not 0 <= token < size:
            raise ValueError(f"The prompt has the token id {token}, and the model's vocabulary is 0 to {size - 1}")
