"""Tells a running trial of each batch's size and queue, of idle time, and of when each request gets its tokens.

Why: the model's forward pass shows none of these, and SGLang's metrics do not say which side of a trial has served.

Drop when: SGLang calls plugins with each batch and its result.
"""

import time
from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_parallel

from sglang_ep.balancing.timers import BatchLoad, TrialTimer
from sglang_ep.patches import hooks
from sglang_ep.runtime import EpRuntime

_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"


def apply() -> None:
    hooks.around(f"{_SCHEDULER}.run_batch", _run)
    hooks.after(f"{_SCHEDULER}.process_batch_result", _note_tokens)
    hooks.before(f"{_SCHEDULER}.on_idle", _note_idle)


def _timer() -> TrialTimer | None:
    """Of the ranks that share a replica's attention, and so its requests, only the first reports them."""
    times = EpRuntime.current and EpRuntime.current.rank.times
    return times.trial if times and times.trial and get_parallel().attn_tp_rank == 0 else None


def _run(run: Callable[..., Any], scheduler: Any, batch: Any, *args: object, **options: object) -> Any:
    load = _timer() and _load_of(scheduler, batch)
    result = run(scheduler, batch, *args, **options)
    if load and (timer := _timer()):
        timer.describe(load)
    return result


def _load_of(scheduler: Any, batch: Any) -> BatchLoad:
    queued = bool(scheduler.waiting_queue or scheduler.chunked_req)
    if not batch.forward_mode.is_extend():
        return BatchLoad(len(batch.reqs), sum(request.seqlen for request in batch.reqs), queued=queued)
    pairs = sum(new * (start + new // 2) for start, new in zip(batch.prefix_lens, batch.extend_lens, strict=True))
    # Only a request's first chunk starts where its cached prefix ends.
    cached = [start for start, each in zip(batch.prefix_lens, batch.reqs, strict=True) if start == each.cached_tokens]
    return BatchLoad(sum(batch.extend_lens), pairs, sum(cached), sum(start**2 // 2 for start in cached), queued)


def _note_tokens(_: None, __: object, batch: Any, *___: object, **____: object) -> None:
    if not (timer := _timer()):
        return
    now = time.perf_counter()
    for request in batch.reqs:
        seen_by, had, since = getattr(request, "ep_last_tokens", (None, 0, request.time_stats.scheduler_recv_time))
        if (has := len(request.output_ids)) > had:
            request.ep_last_tokens = timer, has, now
            # A request that had tokens before this trial has no known time for its last one.
            if seen_by is timer or has == 1:
                timer.gave_tokens(has == 1, now - since, has - had)


def _note_idle(*_: object) -> None:
    if timer := _timer():
        timer.idle()
