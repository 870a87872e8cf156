"""`--ep-mode shadow`: replay the steps that are served, on the host, as `on` would have balanced them."""

import logging
from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from sglang_ep.eplb.background import RankSum
from sglang_ep.eplb.jobs import Job
from sglang_ep.eplb.observer import Observer
from sglang_ep.eplb.replay import Replay
from sglang_ep.eplb.steps import DECODE, PREFILL

logger = logging.getLogger(__name__)

_DECODE_STEPS_A_SUM = 8
# If the replay falls further behind than this many sums, it skips the oldest.
_BACKLOG = 16


class Shadow:
    """Every rank makes the same calls, and only the first replays."""

    def __init__(
        self, rank_sum: RankSum, observer: Observer, source: int | None, ranks: int, build: Callable[[], Replay] | None
    ) -> None:
        """source: this rank, if it balances its own routes. build: makes the replay, on the rank that runs it."""
        self._rank_sum, self._observer, self._source, self._ranks = rank_sum, observer, source, ranks
        self._build = build
        self._replay: Replay | None = None
        self._decoded: list[torch.Tensor] = []
        self._backlog: deque[tuple[str, np.ndarray]] = deque(maxlen=_BACKLOG)
        self._job: Job[None] | None = None
        self._missed, self._stopped = 0, False

    def add(self, by_expert: torch.Tensor, phase: str, *, alone: bool) -> None:
        """by_expert: [layers, experts] this rank's routes in a step. alone: its plan depends on who sent them."""
        if alone or phase == PREFILL:
            self._sum_decoded()
            by_source = by_expert.new_zeros((1, 1 if self._source is None else self._ranks, *by_expert.shape))
            by_source[0, self._source or 0] = by_expert
            self._rank_sum.submit([by_source], partial(self._summed, phase))
        else:
            self._decoded.append(by_expert)
            if len(self._decoded) == _DECODE_STEPS_A_SUM:
                self._sum_decoded()

    def stop(self) -> None:
        self._stopped = True

    def _sum_decoded(self) -> None:
        if self._decoded:
            self._rank_sum.submit([torch.stack(self._decoded)[:, None]], partial(self._summed, DECODE))
            self._decoded = []

    def _summed(self, phase: str, steps: np.ndarray) -> None:
        """steps: [steps, sources, layers, experts]. This is called on the thread that sums."""
        if not self._build:
            return
        self._backlog.append((phase, steps))
        if self._job and self._job.overdue:
            self._observer.late("shadow", self._job.seconds)
            self._job, self._replay, self._missed = None, None, self._missed + 1
        if not self._job or self._job.future.done():
            self._job = Job("shadow", partial(self._work, self._build), self._missed)

    def _work(self, build: Callable[[], Replay]) -> None:
        try:
            replay = self._replay = self._replay or build()
            # No further than what is there now, so that the deadline is for a bounded piece of work.
            for _ in range(_BACKLOG):
                if not self._backlog or replay is not self._replay:
                    return
                phase, steps = self._backlog.popleft()
                loads = np.stack([replay.step(counts, phase == PREFILL).routes for counts in steps])
                if not self._stopped:
                    self._observer.shadowed(phase, len(steps), loads.mean(axis=2).sum(), loads.max(axis=2).sum())
        except Exception:
            logger.exception("The shadow's replay failed, and starts again from the live placement")
            self._replay = None
