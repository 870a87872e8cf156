"""What the outside sees of the balancing: the latest figures, Prometheus metrics, and the placement on disk."""

import logging
import math
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sglang_ep.balancing.jobs import Job, Late
from sglang_ep.balancing.telemetry import AUDITED, NO_METRICS, Metrics, TimeFigures
from sglang_ep.balancing.windows import PHASES
from sglang_ep.config import MODES, OFF, TRIAL
from sglang_ep.formats.faults import FileError
from sglang_ep.formats.placement import SGLANG_KEY
from sglang_ep.formats.writing import keep_copy, write_arrays

logger = logging.getLogger(__name__)

# The figures of recent steps, each a ratio, and the stages that it is given for. `Metrics` has a gauge for each.
_STAGES = {"balancedness": ("baseline", "routed", "computed"), "crossings": ("baseline", "computed")}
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

    def ratio(self, figure: str, stage: str) -> tuple[float, float]:
        """Return a figure's numerator and denominator."""
        if figure == "balancedness":
            return self.mean_load, getattr(self, f"peak_as_{stage}")
        return getattr(self, f"crossings_as_{stage}"), self.tokens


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

    def __init__(self, metrics: Metrics = NO_METRICS, *, logs: bool = False, slots_last: bool = False) -> None:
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
        # By figure, phase and stage: the two sums whose ratio it is.
        self._recent: dict[tuple[str, ...], np.ndarray] = {}
        self._moves, self._mode = 0, ""

    def recent(self, figure: str) -> dict[str, dict[str, float | None]]:
        """Give the balancedness, or a token's crossings in a layer, by phase and stage. None before any step."""
        return {phase: {stage: self._ratio(figure, phase, stage) for stage in _STAGES[figure]} for phase in PHASES}

    def measured(self, phase: str, window: Balance) -> None:
        self.totals[phase] += window
        self.metrics.steps.labels(phase).inc(window.steps)
        for figure, stages in _STAGES.items():
            for stage in stages:
                # Nothing is planned while the mode is off, and so there is no baseline.
                if stage == "baseline" and self._mode == OFF:
                    continue
                key = figure, phase, stage
                earlier = self._recent.get(key, np.zeros(2)) * _DECAY**window.steps
                self._recent[key] = earlier + (added := window.ratio(figure, stage))
                if added[1]:
                    self._export(*key)

    def mode_changed(self, mode: str) -> None:
        earlier, self._recent, self._mode = self._recent, {}, mode
        self.times.restart()
        for key, (_, denominator) in earlier.items():
            if denominator:
                self._export(*key)
        for each in (*MODES, TRIAL):
            self.metrics.mode.labels(each).set(each == mode)

    def takes(self, use: str, nbytes: int) -> None:
        self.memory[use] = nbytes
        self.metrics.memory.labels(use).set(nbytes)

    def planned(self, planner: str, seconds: float) -> None:
        self.metrics.planner.labels(planner).observe(seconds)

    def late(self, job: str, seconds: float) -> None:
        logger.warning("The background job `%s` has not finished in %g s. Serving goes on without it", job, seconds)
        self.late_jobs[job] = self.late_jobs.get(job, 0) + 1
        self.metrics.late.labels(job).inc()

    def audited(self, **totals: int) -> None:
        for kind, total in totals.items():
            self.metrics.audited.labels(kind).inc(total - self.audit[kind])
            self.audit[kind] = total

    def prefetched(self, copies: int) -> None:
        self.slots.copies += copies
        self.metrics.copies.inc(copies)

    def slots_hit(self, hits: int) -> None:
        self.slots.slot_hits += hits
        self.metrics.hits.inc(hits)

    def slots_used(self, uses: int, routes: int) -> None:
        """Count the prefetch slots that had routes in a window's steps, and those routes."""
        self.slots.prefetched_routes += routes
        if self._slots_last:
            self.slots_hit(uses)

    def skipped(self, reason: str, why: str) -> None:
        self._log("EPLB rebalance skipped: %s", why)
        self.last_skip = {"time": time.time(), "reason": reason, "why": why}
        self.metrics.skipped.labels(reason).inc()

    def moved(self, moves: int, placement: np.ndarray) -> None:
        """Take note that some layers have changed. placement: the live one."""
        self._moves, self.moves = self._moves + moves, self.moves + moves
        if self.file:
            self.file.save(placement)
        self.metrics.moves.inc(moves)

    def rebalanced(self, record: Rebalance | None = None) -> None:
        """Take note that a rebalance has ended. record: None for one of SGLang's own."""
        figures = {name: getattr(record, name, None) for name in ("before", "after", "speed_up", "steps")}
        figures["by_sglang"] = not record or record.by_sglang
        self.last_rebalance, self._moves = {"time": time.time(), "moves": self._moves, **figures}, 0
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

    def _ratio(self, *key: str) -> float | None:
        numerator, denominator = self._recent.get(key, (0, 0))
        return float(numerator / denominator) if denominator else None

    def _export(self, figure: str, phase: str, stage: str) -> None:
        ratio = self._ratio(figure, phase, stage)
        # A series cannot be removed from SGLang's multiprocess registry.
        getattr(self.metrics, figure).labels(phase, stage).set(math.nan if ratio is None else ratio)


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
