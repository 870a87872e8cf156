"""`--ep-mode shadow`: replay the steps that are served, as `on` would have balanced them."""

import logging
import threading
import time
from collections import deque
from functools import partial

import numpy as np
import torch

from sglang_ep.balancing import jobs
from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.ranks import RankSum
from sglang_ep.balancing.replay.process import ReplayProcess, Steps
from sglang_ep.balancing.telemetry.observer import Observer
from sglang_ep.balancing.windows import DECODE

logger = logging.getLogger(__name__)

_DECODE_STEPS_A_SUM = 8
# If the replay falls further behind than this many sums, it skips the oldest.
_BACKLOG = 32


class Shadow:
    """Brings every step's counts to the first rank, which hands them to a replay. Every rank makes the same calls."""

    def __init__(
        self,
        deployment: Deployment,
        placement: np.ndarray,
        rank_sum: RankSum,
        observer: Observer,
        by_source: bool,
        replays: bool,
    ) -> None:
        """Start the replay, if this rank has it.

        by_source: each rank splits its own routes, so that it matters who sent them. replays: on the first rank.
        """
        self._deployment, self._placement, self._rank_sum, self._observer = deployment, placement, rank_sum, observer
        self._by_source, self._replays = by_source, replays
        self._decoded: list[torch.Tensor] = []
        self._backlog: deque[Steps] = deque(maxlen=_BACKLOG)
        self._arrived, self._stopped, self._last_sent = threading.Event(), False, time.monotonic()
        if replays:
            threading.Thread(target=self._feed, name="ep-shadow", daemon=True).start()

    def add(self, by_expert: torch.Tensor, phase: str) -> None:
        """Take this rank's routes in a step, [layers, experts]."""
        if phase == DECODE and not self._deployment.plans_decode:
            self._decoded.append(by_expert)
            if len(self._decoded) == _DECODE_STEPS_A_SUM:
                self._send_decoded()
            return
        self._send_decoded()
        if self._by_source:
            keep = partial(self._keep, phase, self._seconds_each(1))
            self._rank_sum.gather(by_expert, lambda every: keep(every[None]))
        else:
            self._send(phase, [by_expert])

    def stop(self) -> None:
        self._stopped = True
        self._arrived.set()

    def _send_decoded(self) -> None:
        if self._decoded:
            self._send(DECODE, self._decoded)
            self._decoded = []

    def _send(self, phase: str, steps: list[torch.Tensor]) -> None:
        self._rank_sum.submit([torch.stack(steps)[:, None]], partial(self._keep, phase, self._seconds_each(len(steps))))

    def _seconds_each(self, steps: int) -> float:
        before, self._last_sent = self._last_sent, time.monotonic()
        return (self._last_sent - before) / steps

    def _keep(self, phase: str, seconds: float, counts: np.ndarray) -> None:
        if self._replays:
            self._backlog.append(Steps(phase, counts, seconds))
            self._arrived.set()

    def _feed(self) -> None:
        missed = 0
        while not self._stopped:
            process = ReplayProcess(self._deployment, self._placement)
            try:
                while steps := self._next():
                    mean_load, peak = process.replay(steps, jobs.deadline(missed))
                    missed = 0
                    if not self._stopped:
                        self._observer.shadowed(steps.phase, len(steps.counts), mean_load, peak)
            except TimeoutError:
                self._observer.late("shadow", jobs.deadline(missed))
                missed += 1
            except (EOFError, OSError):
                logger.exception("The shadow's replay has ended, and starts again from the live placement")
            finally:
                process.stop()

    def _next(self) -> Steps | None:
        """Wait for more steps. Returns None once the shadow is stopped."""
        while not self._stopped and not self._backlog:
            self._arrived.wait()
            self._arrived.clear()
        return None if self._stopped else self._backlog.popleft()
