"""What the outside sees of the balancing: the latest figures, Prometheus metrics, and the placement on disk."""

import logging
import math
import time

import numpy as np

from sglang_ep.config import MODES
from sglang_ep.eplb.meter import Balance
from sglang_ep.eplb.metrics import Metrics
from sglang_ep.eplb.placement_file import PlacementFile
from sglang_ep.eplb.steps import PHASES

logger = logging.getLogger(__name__)

STAGES = ("routed", "computed", "shadow")
# The figures follow about the last fifty steps.
_DECAY = 0.98


class Observer:
    """The metrics and the file may be off, and are on most ranks.

    memory: bytes on this rank, by use. last_rebalance: the last that was carried out. last_skip: the last that was not.
    """

    def __init__(self, metrics: Metrics | None = None) -> None:
        self.metrics = metrics
        self.file: PlacementFile | None = None
        self.memory: dict[str, int] = {}
        self.last_rebalance: dict[str, object] | None = None
        self.last_skip: dict[str, object] | None = None
        self.late_jobs: dict[str, int] = {}
        # The mean load and the peak, by stage and phase. The phase None has both.
        self._recent: dict[tuple[str, str | None], np.ndarray] = {}
        self._moves = 0

    def balancedness(self) -> dict[str, dict[str, float | None]]:
        """Of late, by phase and stage. None where no step has been measured since the mode last changed."""
        return {phase: {stage: self._ratio(stage, phase) for stage in STAGES} for phase in PHASES}

    def measured(self, phase: str, window: Balance) -> None:
        self._add("routed", phase, window.steps, window.mean_load, window.peak_as_routed)
        self._add("computed", phase, window.steps, window.mean_load, window.peak_as_computed)
        if self.metrics:
            self.metrics.steps.labels(phase).inc(window.steps)

    def shadowed(self, phase: str, steps: int, mean_load: float, peak: float) -> None:
        self._add("shadow", phase, steps, mean_load, peak)

    def mode_changed(self, mode: str) -> None:
        earlier, self._recent = self._recent, {}
        for stage, phase in list(earlier):
            self._export(stage, phase)
        if self.metrics:
            for each in MODES:
                self.metrics.mode.labels(each).set(each == mode)

    def takes(self, use: str, nbytes: int) -> None:
        self.memory[use] = nbytes
        if self.metrics:
            self.metrics.memory.labels(use).set(nbytes)

    def planned(self, planner: str, seconds: float) -> None:
        if self.metrics:
            self.metrics.planner.labels(planner).observe(seconds)

    def late(self, job: str, seconds: float) -> None:
        logger.warning("The background job `%s` has not finished in %g s. Serving goes on without it", job, seconds)
        self.late_jobs[job] = self.late_jobs.get(job, 0) + 1
        if self.metrics:
            self.metrics.late.labels(job).inc()

    def prefetched(self, copies: int, hits: int) -> None:
        if self.metrics:
            self.metrics.copies.inc(copies)
            self.metrics.hits.inc(hits)

    def skipped(self, reason: str, why: str) -> None:
        self.last_skip = {"time": time.time(), "reason": reason, "why": why}
        if self.metrics:
            self.metrics.skipped.labels(reason).inc()

    def moved(self, moves: int, placement: np.ndarray) -> None:
        """Some layers have changed. placement: the live one."""
        self._moves += moves
        if self.file:
            self.file.save(placement)
        if self.metrics:
            self.metrics.moves.inc(moves)

    def rebalanced(self, before: float | None = None, after: float | None = None) -> None:
        """before, after: the balancedness that was planned for, if it is known."""
        self.last_rebalance = {"time": time.time(), "moves": self._moves, "before": before, "after": after}
        self._moves = 0
        if self.metrics:
            self.metrics.rebalances.inc()

    def _add(self, stage: str, phase: str, steps: int, mean_load: float, peak: float) -> None:
        for key in (None, phase):
            self._recent[stage, key] = self._recent.get((stage, key), np.zeros(2)) * _DECAY**steps + (mean_load, peak)
            if mean_load:
                self._export(stage, key)

    def _ratio(self, stage: str, phase: str | None) -> float | None:
        mean_load, peak = self._recent.get((stage, phase), (0, 0))
        return float(mean_load / peak) if peak else None

    def _export(self, stage: str, phase: str | None) -> None:
        if self.metrics:
            gauge = self.metrics.by_phase.labels(phase, stage) if phase else self.metrics.balancedness.labels(stage)
            # A series cannot be removed from SGLang's multiprocess registry.
            gauge.set(self._ratio(stage, phase) or math.nan)
