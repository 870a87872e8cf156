"""With `--moe-a2a-backend none`, makes each rank record only its own replica's real tokens, and one rank a replica.

Why: every rank routes every token there, padding too, and the recorder sums over ranks. Counts would be several times
too high, and would differ from those under an all-to-all backend.

Drop when: SGLang's recorder counts each route once in that layout.
"""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.moe import get_moe_a2a_backend
from sglang.srt.runtime_context import get_parallel

from sglang_ep.patches import hooks

_GATHERERS = ("_SelectExpertsSinglePassGatherer", "_DetailSinglePassGatherer")


def apply() -> None:
    for name in _GATHERERS:
        gatherer = f"sglang.srt.eplb.expert_distribution.{name}"
        hooks.before(f"{gatherer}.on_forward_pass_start", _remember_batch)
        hooks.around(f"{gatherer}.on_select_experts", _record_own_tokens)


def _remember_batch(gatherer: Any, forward_batch: Any) -> None:
    gatherer.sglang_ep_batch = forward_batch


def _record_own_tokens(record: Callable[..., None], gatherer: Any, layer_idx: int, topk_ids: torch.Tensor) -> None:
    if get_moe_a2a_backend().is_none():
        parallel, batch = get_parallel(), gatherer.sglang_ep_batch
        start = sum((batch.global_num_tokens_cpu or ())[: parallel.attn_dp_rank])
        real = batch.global_num_token_non_padded_cpu if parallel.attn_tp_rank == 0 else 0
        topk_ids = topk_ids[start : start + real]
    record(gatherer, layer_idx=layer_idx, topk_ids=topk_ids)
