"""What runs in every step.

Builds a rank's `EpRuntime` once the weights are loaded, has it check itself before serving, calls it round every
step, and stops the server if its audit says so.

Why: SGLang has no hook for any of these.

Drop when: SGLang calls plugins at these points.

Tells a running trial of each batch's size and queue, of idle time, and of when each request gets its tokens.

Why: the model's forward pass shows none of these, and SGLang's metrics do not say which side of a trial has served.

Drop when: SGLang calls plugins with each batch and its result.

Under `--enable-dp-attention-local-control-broadcast`, has all ranks take a pause, a weight update or a dump between
the same two steps.

Why: each rank takes such a request when it arrives there. One that has paused then leaves the others waiting for it in
a step, and after an update that step runs on mixed weights.

Drop when: SGLang sends these requests to all ranks together, whatever the flag.

Lets two-batch overlap split a batch that has a prompt's embeddings, or in 1.0 one that checks a draft's guesses.

Why: SGLang raises at any field of the batch that it has no rule for, and that ends the server.

Drop when: SGLang has a rule for these fields.
"""

import copy
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.srt.eplb.expert_location import get_global_expert_location_metadata
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import get_parallel

from sglang_ep import compat
from sglang_ep.balancing.collectives import post_vote
from sglang_ep.balancing.interfaces import LaggedVote
from sglang_ep.balancing.timers import BatchLoad, TrialTimer
from sglang_ep.patches import hooks
from sglang_ep.runtime import EpRuntime
from sglang_ep.runtime.ep_runtime import has_prefill

_RUNNER = "sglang.srt.model_executor.model_runner.ModelRunner"
_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
# By how their classes' names begin. Every rank gets these, in one order.
_TOGETHER = (
    *("PauseGeneration", "ContinueGeneration", "UpdateWeight", "BeginWeightUpdate", "EndWeightUpdate"),
    *("ReleaseMemory", "ResumeMemory", "CheckWeights", "ExpertDistribution"),
)
# The halves need none of them. The whole batch is embedded before it is split, and the last is a hint that only
# Ascend's attention reads.
_ONLY_FOR_THE_WHOLE = ("input_embeds", "replace_embeds", "replace_positions", "max_seq_len_host")


def apply() -> None:
    hooks.after(f"{_RUNNER}.load_model", _start)
    hooks.after(f"{_SCHEDULER}.init_model_worker", _check_runtime)
    hooks.around(f"{_RUNNER}.forward", _step)

    hooks.around(f"{_SCHEDULER}.run_batch", _run_batch)
    hooks.after(f"{_SCHEDULER}.process_batch_result", _note_tokens)
    hooks.before(f"{_SCHEDULER}.on_idle", _note_idle)

    receiver = "sglang.srt.managers.scheduler_components.request_receiver.SchedulerRequestReceiver"
    hooks.after(f"{receiver}.recv_requests", HeldBack().__call__)

    hooks.around("sglang.srt.batch_overlap.two_batch_overlap.TboForwardBatchPreparer.filter_batch", _split)


def _start(_: None, runner: ModelRunner) -> None:
    if get_global_expert_location_metadata() is not None and not runner.is_draft_worker:
        with compat.model_scope(runner):
            EpRuntime.current = runtime = EpRuntime(runner.model, runner.model_config)
        if runtime.config.reads_peers:
            for method in {layer.quant_method for layer in runtime.layers.values()}:
                method.process_weights_after_loading = partial(_reloaded, runtime, method.process_weights_after_loading)


def _reloaded(runtime: EpRuntime, process: Callable[[Any], None], layer: Any) -> None:
    process(layer)
    if layer in runtime.layers.values():
        runtime.layer_reloaded(layer.layer_id)


def _check_runtime(_: None, scheduler: Any) -> None:
    """Only now, since the dispatcher's buffers would otherwise be taken from the KV cache's memory."""
    if EpRuntime.current:
        with compat.model_scope(scheduler.tp_worker.model_runner):
            EpRuntime.current.check()


def _step(
    forward: Callable[..., object], runner: ModelRunner, forward_batch: ForwardBatch, *args: object, **kwargs: object
) -> object:
    if not (runtime := EpRuntime.current) or runner.is_draft_worker:
        return forward(runner, forward_batch, *args, **kwargs)
    own_tokens = forward_batch.global_num_token_non_padded_cpu or 0
    runtime.before_step(own_tokens, has_prefill(forward_batch), forward_batch.global_num_tokens_cpu)
    output = forward(runner, forward_batch, *args, **kwargs)
    runtime.after_step()
    runtime.stop_on_mismatch()
    return output


def _timer() -> TrialTimer | None:
    """Of the ranks that share a replica's attention, and so its requests, only the first reports them."""
    times = EpRuntime.current and EpRuntime.current.rank.times
    return times.trial if times and times.trial and get_parallel().attn_tp_rank == 0 else None


def _run_batch(run: Callable[..., Any], scheduler: Any, batch: Any, *args: object, **options: object) -> Any:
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


def _split(split: Callable[..., object], preparer: type, batch: Any, **options: object) -> object:
    if given := [name for name in _ONLY_FOR_THE_WHOLE if getattr(batch, name, None) is not None]:
        batch = copy.copy(batch)
        for name in given:
            setattr(batch, name, None)
    return split(preparer, batch, **options)
