"""What the patches need to know of the batch that is running."""

import torch
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_context import get_forward_context, has_forward_context

from sglang_ep.kernels.balance import Tokens
from sglang_ep.runtime import EpRuntime


def current_batch() -> ForwardBatch | None:
    """Under two-batch overlap, the half. The context keeps it only as the owner of one of its methods."""
    method = get_forward_context().moe_num_token_non_padded if has_forward_context() else None
    return getattr(method, "__self__", None)


def has_prefill(batch: ForwardBatch) -> bool:
    """On any rank, so all give the same answer."""
    return bool(batch.is_extend_in_batch or batch.forward_mode.is_extend_without_speculative())


def router_tokens(runtime: EpRuntime, total: int, live: torch.Tensor | None = None) -> Tokens:
    batch = current_batch()
    return runtime.tokens(live, total, batch.global_num_tokens_cpu if batch else None)
