"""Prompts that would end the server.

Answers a request whose `input_ids` are outside the vocabulary with an error.

Why: SGLang passes them to the embedding, where the failed look-up ends the rank, and the server with it.

Drop when: SGLang checks the ids of a prompt.

Serves prompts that are given as embeddings: in the model's precision, and beside prompts of tokens. Answers
those that the model cannot take with an error.

Why: SGLang 0.5 rounds them to bfloat16 whatever the model's precision. SGLang passes the model only the rows that were
given, however many tokens the batch has, and checks none. Each of these ends the server.

Drop when: SGLang checks `input_embeds`, and treats them as it does its overrides of single positions.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from sglang.srt.runtime_context import get_parallel, get_spec

from sglang_ep.patches import hooks


def apply() -> None:
    hooks.before("sglang.srt.managers.tokenizer_manager.TokenizerManager._validate_one_request", _check_token_ids)

    hooks.before("sglang.srt.managers.tokenizer_manager.TokenizerManager._create_tokenized_object", _check_embeddings)
    hooks.after("sglang.srt.managers.schedule_batch.ScheduleBatch.prepare_for_extend", _as_overrides)


def _check_token_ids(manager: Any, request: Any, input_ids: Sequence[int] | None, **_: object) -> None:
    # An image's placeholders may lie outside, and are replaced before the look-up.
    if not input_ids or request.contains_mm_input():
        return
    size = manager.model_config.vocab_size
    for token in (min(input_ids), max(input_ids)):
        if not 0 <= token < size:
            raise ValueError(f"The prompt has the token id {token}, and the model's vocabulary is 0 to {size - 1}")


def _check_embeddings(manager: Any, request: Any, *_: object, **__: object) -> None:
    given = [getattr(request.positional_embed_overrides, "embeds", request.positional_embed_overrides)]
    given += [row.reshape(1, -1) for row in getattr(request, "embed_overrides", None) or ()]
    for rows in (request.input_embeds, *given):
        if rows is None:
            continue
        if get_spec().speculative_algorithm:
            raise ValueError("A draft model needs the prompt's tokens, so this server cannot take embeddings")
        _check_rows(rows, manager.model_config.hidden_size, manager.model_config.dtype)
    if request.input_embeds is not None and getattr(request, "session_params", None):
        raise ValueError("A session is kept as tokens, so a request in one cannot have input_embeds")


def _check_rows(rows: Any, width: int, dtype: torch.dtype) -> None:
    wanted = f"Each embedding of a prompt must be {width} finite numbers"
    try:
        values = torch.as_tensor(rows, dtype=dtype)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{wanted}: {error}") from error
    if values.shape[1:] != (width,) or not values.isfinite().all():
        raise ValueError(wanted)


def _as_overrides(_: None, batch: Any) -> None:
    """The model runner then embeds the batch's token ids, and writes these rows over theirs."""
    if batch.input_embeds is not None:
        spans = zip(batch.reqs, accumulate(batch.extend_lens), batch.extend_lens, strict=True)
        rows = [torch.arange(end - length, end) for request, end, length in spans if request.input_embeds is not None]
        values = [batch.input_embeds]
        if batch.replace_embeds is not None:
            rows, values = [*rows, batch.replace_positions], [*values, batch.replace_embeds]
        batch.input_embeds, batch.replace_positions, batch.replace_embeds = None, torch.cat(rows), torch.cat(values)
    # Only a pipeline's first stage has the embedding.
    if get_parallel().pp_rank:
        batch.replace_positions = batch.replace_embeds = None
