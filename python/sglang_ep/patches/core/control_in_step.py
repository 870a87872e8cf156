"""Under `--enable-dp-attention-local-control-broadcast`, has all ranks take a pause, a weight update or a dump between
the same two steps.

Why: each rank takes such a request when it arrives there. One that has paused then leaves the others waiting for it in
a step, and after an update that step runs on mixed weights.

Drop when: SGLang sends these requests to all ranks together, whatever the flag.
"""

from collections import deque
from typing import Any

from sglang.srt.runtime_context import get_parallel

from sglang_ep.balancing.collectives import post_vote
from sglang_ep.balancing.interfaces import LaggedVote
from sglang_ep.patches import hooks

# By how their classes' names begin. Every rank gets these, in one order.
_TOGETHER = (
    *("PauseGeneration", "ContinueGeneration", "UpdateWeight", "BeginWeightUpdate", "EndWeightUpdate"),
    *("ReleaseMemory", "ResumeMemory", "CheckWeights", "ExpertDistribution"),
)


class HeldBack:
    """Keeps such a request, and the control requests after it, until every rank has it.

    The ranks vote on that in each turn of the scheduler's loop, and read the vote in the next, so that none waits.
    """

    def __init__(self) -> None:
        self._waiting: deque[Any] = deque()
        self._heard = self._taken = 0
        self._vote = LaggedVote(lambda values: post_vote(get_parallel().tp_group.cpu_group, values))

    def __call__(self, requests: list[Any], receiver: Any, *_: object, **__: object) -> list[Any]:
        parallel = get_parallel()
        if not (parallel.enable_dp_attention_local_control_broadcast and parallel.attn_dp_enabled) or parallel.pp_rank:
            return requests
        ready, control = receiver._split_work_and_control_reqs(requests)
        self._waiting += control
        self._heard += sum(map(_is_for_all, control))
        by_all = -min(self._vote.result(), default=0)
        self._vote.post([-self._heard])
        while self._waiting and (self._taken < by_all or not _is_for_all(self._waiting[0])):
            ready.append(self._waiting.popleft())
            self._taken += _is_for_all(ready[-1])
        return ready


def _is_for_all(request: object) -> bool:
    return type(request).__name__.startswith(_TOGETHER)


def apply() -> None:
    receiver = "sglang.srt.managers.scheduler_components.request_receiver.SchedulerRequestReceiver"
    hooks.after(f"{receiver}.recv_requests", HeldBack().__call__)
