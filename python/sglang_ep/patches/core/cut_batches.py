"""Adds each DP rank's queue to the all-gather of every step, and cuts each rank's prefill batch by time.

Why: SGLang gives every rank the same number of tokens, though one that is deep in a prompt costs several times as much,
and all ranks wait for the slowest in each MoE layer.

Drop when: SGLang lets a plugin size a rank's prefill batch, and add to the ranks' all-gather.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from sglang.srt.managers.io_struct import TokenizedEmbeddingReqInput, TokenizedGenerateReqInput
from sglang.srt.managers.scheduler import is_health_check_generate_req
from sglang.srt.runtime_context import get_parallel

from sglang_ep import compat
from sglang_ep.patches import hooks
from sglang_ep.requests.exchange import WIDTH, key_of
from sglang_ep.runtime.request_runtime import RequestRuntime

_SCHEDULER, _SYNC = "sglang.srt.managers.scheduler.Scheduler", "sglang.srt.managers.scheduler_components.dp_attn"
# This rank's row, from the forming of its batch until the all-gather takes it.
_row: list[np.ndarray] = []


def apply() -> None:
    hooks.after(f"{_SCHEDULER}.__init__", _start)
    hooks.before(f"{_SCHEDULER}.process_input_requests", _received)
    hooks.before(f"{_SYNC}.prepare_mlp_sync_batch_raw", _describe)
    hooks.around(f"{_SYNC}.exchange_sync_rows", _exchange)
    hooks.around(f"{compat.path_of('PrefillAdder')}.add_chunked_req", _add_chunked)
    hooks.around(f"{compat.path_of('PrefillAdder')}.add_one_req", _add_new)


def _start(_: None, scheduler: Any, server_args: object, port_args: Any, *__: object, **___: object) -> None:
    RequestRuntime.current = RequestRuntime(scheduler, port_args.instance_id)


def _received(_: object, messages: Sequence[Any]) -> None:
    for request in (each for message in messages for each in getattr(message, "batch", [message])):
        is_work = isinstance(request, TokenizedGenerateReqInput | TokenizedEmbeddingReqInput)
        if RequestRuntime.current and is_work and not is_health_check_generate_req(request):
            RequestRuntime.current.last_key = key_of(request.rid)


def _describe(batch: Any, *_: object, **__: object) -> None:
    if RequestRuntime.current:
        _row[:] = [RequestRuntime.current.row(batch)]


def _exchange(exchange: Callable[..., None], gathered: torch.Tensor, row: torch.Tensor, **options: object) -> None:
    """gathered: [ranks * n], which takes every rank's row, int64 [n]."""
    if not _row:
        return exchange(gathered, row, **options)
    assert RequestRuntime.current
    wider = torch.cat((row, torch.from_numpy(_row.pop().view(np.int64)).to(row.device)))
    every = wider.new_empty((len(gathered) // len(row), len(wider)))
    exchange(every.view(-1), wider, **options)
    gathered.view(len(every), -1).copy_(every[:, : len(row)])
    # The ranks that share a replica's attention have the same queue.
    by_replica = every.cpu().numpy()[:: len(every) // get_parallel().attn_dp_size, -WIDTH:]
    return RequestRuntime.current.gathered(by_replica.view(np.float64))


def _add_chunked(add: Callable[..., Any], adder: Any, request: Any, *args: object, **options: object) -> Any:
    return _within_budget(adder, request, request.prefix_len, lambda: add(adder, request, *args, **options))


def _add_new(add: Callable[..., Any], adder: Any, request: Any, *args: object, **options: object) -> Any:
    start = request.prefix_len + request.host_hit_length
    result = _within_budget(adder, request, start, lambda: add(adder, request, *args, **options))
    if RequestRuntime.current and adder.can_run_list[-1:] == [request]:
        RequestRuntime.current.admitted(request)
    return result or compat.find("AddReqResult").OTHER


def _within_budget(adder: Any, request: Any, start: int, add: Callable[[], Any]) -> Any:
    """Add as much of a request as the batch has time for. Returns None for nothing, but never for a batch's first."""
    runtime, room, earlier = RequestRuntime.current, adder.rem_chunk_tokens, len(adder.can_run_list)
    if not runtime or not room or room < 0 or adder.dllm_config:
        return add()
    if not earlier:
        adder.time_budget = runtime.budget(request, start)
    if not (budget := adder.time_budget):
        return add()
    wanted = min(request.seqlen - start, room)
    if not (allowed := budget.allows(start, wanted)):
        return None
    if allowed == wanted:
        result = add()
        budget.spend(start, allowed * (len(adder.can_run_list) - earlier))
        return result
    adder.rem_chunk_tokens = allowed
    result = add()
    # A cut ends the batch. A first request that SGLang cannot cut so short runs uncut, or it could wait for ever.
    adder.rem_chunk_tokens = 0 if adder.can_run_list else room
    return result if adder.can_run_list else add()
