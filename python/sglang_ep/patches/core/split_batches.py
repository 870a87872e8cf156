"""Lets two-batch overlap split a batch that has a prompt's embeddings, or in 1.0 one that checks a draft's guesses.

Why: SGLang raises at any field of the batch that it has no rule for, and that ends the server.

Drop when: SGLang has a rule for these fields.
"""

import copy
from collections.abc import Callable
from typing import Any

from sglang_ep.patches import hooks

# The halves need none of them. The whole batch is embedded before it is split, and the last is a hint that only
# Ascend's attention reads.
_ONLY_FOR_THE_WHOLE = ("input_embeds", "replace_embeds", "replace_positions", "max_seq_len_host")


def apply() -> None:
    hooks.around("sglang.srt.batch_overlap.two_batch_overlap.TboForwardBatchPreparer.filter_batch", _split)


def _split(split: Callable[..., object], preparer: type, batch: Any, **options: object) -> object:
    if given := [name for name in _ONLY_FOR_THE_WHOLE if getattr(batch, name, None) is not None]:
        batch = copy.copy(batch)
        for name in given:
            setattr(batch, name, None)
    return split(preparer, batch, **options)
