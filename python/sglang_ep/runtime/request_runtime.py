"""`RequestRuntime`: reads a scheduler's queues for the other DP ranks, and gives its prefill batch a time."""

import math
import time
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
from sglang.srt.runtime_context import get_parallel, get_server_args

from sglang_ep.config import ON, EpConfig
from sglang_ep.requests.choose import RankState
from sglang_ep.requests.cost import first_guess
from sglang_ep.requests.cut import Budget, Span, uncut_batch
from sglang_ep.requests.exchange import Batch, Exchange, Reports
from sglang_ep.runtime.ep_runtime import EpRuntime

_GAUGES = {
    "attention_wait": "The share of a prefill step that the mean rank waits for the slowest one's attention, of late.",
    "cached": "The share of prompt tokens that were cached, of late.",
}


class RequestRuntime:
    """Every scheduler has one under `--load-balance-method balanced`.

    last_key: of the last request that it has received.
    """

    current: "RequestRuntime | None" = None

    def __init__(self, scheduler: Any, instance: str) -> None:
        self._scheduler, self._role, parallel = scheduler, get_server_args().disaggregation_mode, get_parallel()
        first = parallel.tp_rank == parallel.pp_rank == 0
        # A pipeline's stages form each batch separately and must form the same one, so there none is cut.
        chunk = (scheduler.chunked_prefill_size or 0) * (parallel.pp_size == 1)
        guess = first_guess(scheduler.model_config.hf_text_config.to_dict(), chunk)
        page, mixes = scheduler.page_size, scheduler.is_mixed_chunk
        self.exchange = Exchange(parallel.attn_dp_rank, guess, chunk, page, fits=first, mixes=mixes)
        self._reports = Reports(instance, receives=False) if first else None
        self._gauges = _gauges() if first and get_server_args().enable_metrics else {}
        self.last_key = self._prompts = self._cached = 0

    def budget(self, first: Any, start: int) -> Budget | None:
        """Return the time for the batch that begins with this request, which has `start` tokens done or cached."""
        queue = chain([(start, first.seqlen - start)], self._waiting(first))
        return self.exchange.budget(uncut_batch(queue, self.exchange.chunk))

    def admitted(self, request: Any) -> None:
        self._prompts, self._cached = self._prompts + request.seqlen, self._cached + request.prefix_len

    def row(self, batch: Any) -> np.ndarray:
        """Describe this rank to the others. batch: the `ScheduleBatch` that it has just formed, or None."""
        scheduler, own, begun = self._scheduler, Batch(), []
        running = scheduler.running_batch.reqs
        if batch is not None and batch.forward_mode.is_decode():
            own = Batch(len(batch.reqs))
        elif batch is not None and batch.forward_mode.is_extend():
            spans = zip(batch.prefix_lens, batch.extend_lens, strict=True)
            pairs = sum(tokens * (start + tokens / 2) for start, tokens in spans)
            own = Batch(batch.extend_num_tokens, pairs, True, self._prompts, self._cached)
            # These join the running batch only in the next step.
            running = [*running, *batch.reqs]
        self._prompts = self._cached = 0
        if chunked := scheduler.chunked_req:
            begun = [(chunked.extend_end, chunked.seqlen - chunked.extend_end)]

        waiting, arriving = len(scheduler.waiting_queue), 0
        if self._role == "prefill":
            waiting += len(scheduler.disagg_prefill_bootstrap_queue.queue)
        elif self._role == "decode":
            queue = scheduler.disagg_decode_prealloc_queue
            # The others have their part of the KV cache already.
            arriving = waiting + len(scheduler.disagg_decode_transfer_queue.queue)
            waiting = len(queue.queue) + len(queue.retracted_queue)
        capacity, (_, usage) = (
            scheduler.max_total_num_tokens,
            scheduler.pool_stats_observer.get_pool_stats().get_kv_token_stats(),
        )
        start, left = begun[0] if begun else (0, 0)
        load = len(running) + arriving, round(usage * capacity), capacity, scheduler.max_running_requests
        # A request for one token is among the running ones until the overlap scheduler has seen its result.
        decodes = self._role == "null" and any(
            each.sampling_params.max_new_tokens > 1 and each.output_ids and not each.finished() for each in running
        )
        following = [] if self._role == "decode" else uncut_batch(chain(begun, self._waiting()), self.exchange.chunk)
        state = RankState(self.last_key, waiting, start, left, *load)
        return self.exchange.row(_mode() == ON, not scheduler.tree_cache.disable, own, state, decodes, following)

    def gathered(self, rows: np.ndarray) -> None:
        if self.exchange.gathered(rows, time.perf_counter()) and self._gauges:
            figures = self.exchange.figures()
            for name, gauge in self._gauges.items():
                gauge.set(math.nan if figures[name] is None else figures[name])
        if self._reports:
            self._reports.send(rows)

    def _waiting(self, besides: object = None) -> Iterator[Span]:
        for request in self._scheduler.waiting_queue:
            if request is not besides:
                yield request.num_matched_prefix_tokens, request.seqlen - request.num_matched_prefix_tokens


def _mode() -> str:
    """A model with no experts has no controller, and keeps the mode that it was launched with."""
    if not EpRuntime.current:
        return EpConfig.of(get_server_args()).ep_mode
    controller = EpRuntime.current.controller
    # An idle server has no step in which to take up a mode, or to end a trial.
    return controller.serving if controller.trial and controller.trial.request.running else controller.requests.mode


def _gauges() -> dict[str, Any]:
    # Only now: the library looks for SGLang's multiprocess folder when it is imported.
    from prometheus_client import Gauge

    return {
        name: Gauge(f"sglang_ep_{name}_share", text, multiprocess_mode="mostrecent") for name, text in _GAUGES.items()
    }
