"""Keeps requests from using a cached prefix that earlier weights made. Has `/flush_cache` fail if any replica's did.

Why: a replica that still has a request cannot flush its cache after a weight update. SGLang then reports a failure, and
serves the new weights on the old prefixes. 0.5 also answers `/flush_cache` with the first replica's reply alone.

Drop when: SGLang's cache is keyed by the weights' version.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from sglang.srt.managers.io_struct import FlushCacheReqInput
from sglang.srt.runtime_context import get_disagg

from sglang_ep.patches import hooks

_MANAGERS = "sglang.srt.managers"
# The updates after which this replica could not flush.
_unflushed = 0


def apply() -> None:
    hooks.around(
        f"{_MANAGERS}.scheduler_components.weight_updater.SchedulerWeightUpdaterManager.flush_cache_after_weight_update",
        _retire_prefixes,
    )
    hooks.after(f"{_MANAGERS}.schedule_batch.Req.__init__", lambda _, request, *__, **___: _set_apart(request))
    hooks.around(f"{_MANAGERS}.communicator.FanOutCommunicator.__call__", _failures_first)


def _retire_prefixes(
    flush: Callable[..., tuple[bool, str]], updater: Any, update: object, success: bool, message: str
) -> tuple[bool, str]:
    global _unflushed
    flushed, _ = flush(updater, update, True, message)
    if flushed:
        return success, message
    _unflushed += 1
    # A decode server's waiting requests have their cache already.
    for request in updater.scheduler.waiting_queue if get_disagg().disaggregation_mode != "decode" else ():
        _set_apart(request)
    return success, f"{message} Requests that were running keep their cache, and no other request can use it."


def _set_apart(request: Any) -> None:
    """A prefix matches only under the same `extra_key`. The old ones are evicted as the room is needed."""
    if _unflushed:
        request.extra_key = f"{request.extra_key or ''}|weights {_unflushed}"


async def _failures_first(ask: Callable[..., Awaitable[list[Any]]], communicator: object, request: object) -> list[Any]:
    replies = await ask(communicator, request)
    return sorted(replies, key=lambda reply: reply.success) if isinstance(request, FlushCacheReqInput) else replies
