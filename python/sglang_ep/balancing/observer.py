"""[]"""

import logging
import math
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sglang_ep.balancing.jobs import Job, Late
from sglang_ep.balancing.telemetry import AUDITED, Metrics, TimeFigures
from sglang_ep.balancing.windows import PHASES
from sglang_ep.config import MODES, OFF, TRIAL
from sglang_ep.formats.faults import FileError
from sglang_ep.formats.placement import SGLANG_KEY
from sglang_ep.formats.writing import keep_copy, write_arrays

logger = logging.getLogger(__name__)

# What the outside sees of the balancing: the latest figures, Prometheus metrics, and the placement on disk.


STAGES, _CROSSING_STAGES = ("baseline", "routed", "computed"), ("baseline", "computed")
# The figures follow about the last fifty steps.
_DECAY = 0.98


@dataclass(frozen=True)
class Balance:
    """Routes, summed over layers and steps. `mean_load / peak_as_routed` is the balancedness of plain dispatch.

    as_baseline: under SGLang's EPLB, with its own placement.
    tokens: counted once in each layer, if their crossings are.
    """

    steps: int = 0
    mean_load: float = 0.0
    peak_as_routed: int = 0
    peak_as_computed: int = 0
    peak_as_baseline: int = 0
    tokens: int = 0
    crossings_as_baseline: int = 0
    crossings_as_computed: int = 0

    def __add__(self, other: "Balance") -> "Balance":
        return Balance(*(own + more for own, more in zip(vars(self).values(), vars(other).values(), strict=True)))


@dataclass
class PrefetchTotals:
    """What the prefetch slots have done since the start, over all layers and ranks."""

    copies: int = 0
    slot_hits: int = 0
    prefetched_routes: int = 0


@dataclass
class Rebalance:
    """A rebalance by our mover. before, after: the balancedness that it was planned for.

    speed_up: the layers' estimated gain in the time of their routes and crossings, if it was planned by that.
    started: by `time.perf_counter`. by_sglang: it is the baseline's. after_alarm: the old placement was losing time.
    steps: those in which it moved experts. longest_step: the most seconds that the host spent on that in one.
    """

    before: float = 0.0
    after: float = 0.0
    speed_up: float | None = None
    started: float = 0.0
    planner_seconds: float = 0.0
    by_sglang: bool = False
    after_alarm: bool = False
    moves: int = 0
    steps: int = 0
    longest_step: float = 0.0


class Observer:
    """Is told of all that happens, and keeps the figures, the metrics, the log and the placement file up to date.

    totals: by phase, since the start. memory: bytes on this rank, by use. audit: what all ranks have checked.
    last_rebalance: the last that was carried out. last_skip: the last that was not.
    """

    def __init__(self, metrics: Metrics | None = None, *, logs: bool = False, slots_last: bool = False) -> None:
        """Start with no figures.

        logs: this rank logs for all. slots_last: a prefetch slot is filled before the steps that use it.
        """
        self.metrics, self._slots_last = metrics, slots_last
        self._log = logger.info if logs else logger.debug
        self.times = TimeFigures(metrics, self._log)
        self.file: PlacementFile | None = None
        self.totals, self.slots = dict.fromkeys(PHASES, Balance()), PrefetchTotals()
        self.memory: dict[str, int] = {}
        self.expert_bytes = 0
        self.moves = 0
        self.last_rebalance: dict[str, float | None] | None = None
        self.last_skip: dict[str, object] | None = None
        self.late_jobs: dict[str, int] = {}
        self.audit = dict.fromkeys(AUDITED, 0)
        # The mean load and the peak, by stage and phase.
        self._recent: dict[tuple[str, str], np.ndarray] = {}
        # The tokens, and their crossings as the baseline and as computed, by phase.
        self._crossed: dict[str, np.ndarray] = {}
        self._moves, self._mode = 0, ""

    def crossings(self) -> dict[str, dict[str, float | None]]:
        """Give a token's recent crossings in a layer, by phase and stage. None where they have not been counted."""
        recent = {phase: self._crossed.get(phase, np.zeros(3)) for phase in PHASES}
        return {
            phase: {
                stage: float(each / tokens) if tokens and self._shows(stage) else None
                for stage, each in zip(_CROSSING_STAGES, by, strict=True)
            }
            for phase, (tokens, *by) in recent.items()
        }

    def balancedness(self) -> dict[str, dict[str, float | None]]:
        """Give the recent balancedness, by phase and stage. None where this mode has had no step yet."""
        return {phase: {stage: self._ratio(stage, phase) for stage in STAGES} for phase in PHASES}

    def measured(self, phase: str, window: Balance) -> None:
        self.totals[phase] += window
        if self._shows("baseline"):
            self._add("baseline", phase, window.steps, window.mean_load, window.peak_as_baseline)
        self._add("routed", phase, window.steps, window.mean_load, window.peak_as_routed)
        self._add("computed", phase, window.steps, window.mean_load, window.peak_as_computed)
        if window.tokens:
            counts = window.tokens, window.crossings_as_baseline, window.crossings_as_computed
            self._crossed[phase] = self._crossed.get(phase, np.zeros(3)) * _DECAY**window.steps + counts
            self._export_crossings(phase)
        if self.metrics:
            self.metrics.steps.labels(phase).inc(window.steps)

    def mode_changed(self, mode: str) -> None:
        earlier, self._recent, self._mode = self._recent, {}, mode
        self.times.restart()
        for stage, phase in list(earlier):
            self._export(stage, phase)
        for phase in list(self._crossed):
            del self._crossed[phase]
            self._export_crossings(phase)
        if self.metrics:
            for each in (*MODES, TRIAL):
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

    def audited(self, **totals: int) -> None:
        for kind, total in totals.items():
            if self.metrics:
                self.metrics.audited.labels(kind).inc(total - self.audit[kind])
            self.audit[kind] = total

    def prefetched(self, copies: int) -> None:
        self.slots.copies += copies
        if self.metrics:
            self.metrics.copies.inc(copies)

    def slots_hit(self, hits: int) -> None:
        self.slots.slot_hits += hits
        if self.metrics:
            self.metrics.hits.inc(hits)

    def slots_used(self, uses: int, routes: int) -> None:
        """Count the prefetch slots that had routes in a window's steps, and those routes."""
        self.slots.prefetched_routes += routes
        if self._slots_last:
            self.slots_hit(uses)

    def skipped(self, reason: str, why: str) -> None:
        self._log("EPLB rebalance skipped: %s", why)
        self.last_skip = {"time": time.time(), "reason": reason, "why": why}
        if self.metrics:
            self.metrics.skipped.labels(reason).inc()

    def moved(self, moves: int, placement: np.ndarray) -> None:
        """Take note that some layers have changed. placement: the live one."""
        self._moves, self.moves = self._moves + moves, self.moves + moves
        if self.file:
            self.file.save(placement)
        if self.metrics:
            self.metrics.moves.inc(moves)

    def rebalanced(self, record: Rebalance | None = None) -> None:
        """Take note that a rebalance has ended. record: None for one of SGLang's own."""
        figures = {name: getattr(record, name, None) for name in ("before", "after", "speed_up", "steps")}
        figures["by_sglang"] = not record or record.by_sglang
        self.last_rebalance, self._moves = {"time": time.time(), "moves": self._moves, **figures}, 0
        if self.metrics:
            self.metrics.rebalances.inc()
        if record:
            seconds, remark = time.perf_counter() - record.started, ". It is the baseline's" * record.by_sglang
            if record.speed_up:
                remark = f". Routes and crossings are an estimated {record.speed_up:.3f}x as quick"
            self._log(
                "EPLB rebalance end: balancedness %.3f -> %.3f, %d moves, %.1f MB, %.3f s "
                "(planned in %.0f ms; moved in %d steps, of at most %.0f ms)%s",
                *(record.before, record.after, record.moves, record.moves * self.expert_bytes / 1e6, seconds),
                *(record.planner_seconds * 1e3, record.steps, record.longest_step * 1e3),
                remark,
            )

    def moves_ended(self, given_up: bool = False) -> None:
        if given_up:
            self._log("EPLB rebalance given up after %d moves, since the mode has changed", self._moves)
        self._moves = 0

    def _shows(self, stage: str) -> bool:
        """Nothing is planned while the mode is off, and so there is no baseline."""
        return stage != "baseline" or self._mode != OFF

    def _add(self, stage: str, phase: str, steps: int, mean_load: float, peak: float) -> None:
        self._recent[stage, phase] = self._recent.get((stage, phase), np.zeros(2)) * _DECAY**steps + (mean_load, peak)
        if mean_load:
            self._export(stage, phase)

    def _ratio(self, stage: str, phase: str) -> float | None:
        mean_load, peak = self._recent.get((stage, phase), (0, 0))
        return float(mean_load / peak) if peak else None

    def _export_crossings(self, phase: str) -> None:
        if self.metrics:
            for stage, value in self.crossings()[phase].items():
                self.metrics.crossings.labels(phase, stage).set(math.nan if value is None else value)

    def _export(self, stage: str, phase: str) -> None:
        if self.metrics:
            # A series cannot be removed from SGLang's multiprocess registry.
            self.metrics.balancedness.labels(phase, stage).set(self._ratio(stage, phase) or math.nan)


# `--eplb-save-placement`: keep the live placement on disk, and lose none that was there before.


class PlacementFile:
    """Writes the file on another thread. Saves that come meanwhile are merged into one.

    from_earlier_launch: the file holds a placement that this server did not start from, and that must not be lost.
    """

    def __init__(self, path: Path, resumed: bool, late: Late) -> None:
        """resumed: the server has started from this file."""
        self._path, self._late, self._lock = path, late, threading.Lock()
        self.from_earlier_launch = not resumed and path.exists()
        self._latest = np.empty(0)
        self._job: Job[None] | None = None
        self._missed = 0

    def save(self, placement: np.ndarray) -> None:
        with self._lock:
            self._latest = placement.copy()
            self._job = self._job or Job("save", self._write_latest, self._missed)

    def check_deadline(self) -> None:
        if (job := self._job) and job.overdue:
            self._late("save", job.seconds)
            self._job, self._missed = None, self._missed + 1
            self.save(self._latest)

    def _write_latest(self) -> None:
        while True:
            placement = self._latest
            try:
                self._keep_earlier()
                write_arrays(self._path, {SGLANG_KEY: placement})
            except FileError as error:
                logger.error("--eplb-save-placement was not updated: %s", error)
            with self._lock:
                if placement is self._latest:
                    self._job, self._missed = None, 0
                    return

    def _keep_earlier(self) -> None:
        if self.from_earlier_launch and self._path.exists():
            kept = keep_copy(self._path)
            logger.warning("The placement that an earlier launch saved in %s is kept as %s", self._path, kept)
        self.from_earlier_launch = False
