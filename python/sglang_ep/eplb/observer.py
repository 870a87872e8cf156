"""What the outside sees of the balancing: Prometheus metrics, and the placement on disk."""

import logging
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from sglang_ep.eplb.meter import Balance
from sglang_ep.traces.faults import FileError
from sglang_ep.traces.placement import SGLANG_KEY
from sglang_ep.traces.writing import write_array

logger = logging.getLogger(__name__)

SKIP_REASONS = ("balanced", "not_worth_it", "no_load", "failed")
# The gauges follow about the last fifty steps.
_DECAY = 0.98


class Metrics:
    """One rank keeps them, and they cover all ranks."""

    def __init__(self) -> None:
        # Only now: the library looks for SGLang's multiprocess folder when it is imported.
        from prometheus_client import Counter, Gauge, Summary

        meaning = "Mean rank load over the busiest rank's, of late"
        self._balancedness = Gauge("sglang_ep_balancedness", f"{meaning}.", ["stage"], multiprocess_mode="mostrecent")
        self._by_phase = Gauge(
            "sglang_ep_phase_balancedness", f"{meaning}, by phase.", ["phase", "stage"], multiprocess_mode="mostrecent"
        )
        self.planner = Summary("sglang_ep_planner_seconds", "Time spent planning.", ["planner"])
        self.copies = Counter("sglang_ep_prefetch_copies", "Experts copied into prefetch slots.")
        self.hits = Counter("sglang_ep_prefetch_slot_hits", "Uses of a prefetch slot that needed no copy.")
        self.moves = Counter("sglang_ep_moves", "Experts that a rebalance brought to a rank that lacked them.")
        self.rebalances = Counter("sglang_ep_rebalances", "Rebalances carried out.")
        self.skipped = Counter("sglang_ep_skipped_rebalances", "Rebalances not carried out.", ["reason"])
        for planner in ("step", "slots", "table", "placement"):
            self.planner.labels(planner)
        for reason in SKIP_REASONS:
            self.skipped.labels(reason)
        # The mean and the two peaks, for each phase and, under None, for both.
        self._recent: dict[str | None, np.ndarray] = defaultdict(lambda: np.zeros(3))

    def measured(self, phase: str, window: Balance) -> None:
        for key, gauge, labels in ((None, self._balancedness, ()), (phase, self._by_phase, (phase,))):
            latest = (window.mean_load, window.peak_as_routed, window.peak_as_computed)
            mean, routed, computed = self._recent[key] = self._recent[key] * _DECAY**window.steps + latest
            if window.mean_load:
                gauge.labels(*labels, "routed").set(mean / routed)
                gauge.labels(*labels, "computed").set(mean / computed)


class Observer:
    """Either part may be off, and both are on most ranks."""

    def __init__(self, metrics: Metrics | None = None, placement_file: Path | None = None) -> None:
        self.metrics, self._file = metrics, placement_file
        self._writer = ThreadPoolExecutor(1, "eplb-writer")

    def measured(self, phase: str, window: Balance) -> None:
        if self.metrics:
            self.metrics.measured(phase, window)

    def planned(self, planner: str, seconds: float) -> None:
        if self.metrics:
            self.metrics.planner.labels(planner).observe(seconds)

    def prefetched(self, copies: int, hits: int) -> None:
        if self.metrics:
            self.metrics.copies.inc(copies)
            self.metrics.hits.inc(hits)

    def skipped(self, reason: str) -> None:
        if self.metrics:
            self.metrics.skipped.labels(reason).inc()

    def moved(self, moves: int) -> None:
        if self.metrics:
            self.metrics.moves.inc(moves)

    def rebalanced(self, placement: np.ndarray) -> None:
        if self.metrics:
            self.metrics.rebalances.inc()
        self.save(placement)

    def save(self, placement: np.ndarray) -> None:
        if self._file:
            self._writer.submit(_save_or_log, placement.copy(), self._file)


def _save_or_log(placement: np.ndarray, path: Path) -> None:
    try:
        write_array(path, SGLANG_KEY, placement)
    except FileError as error:
        logger.error("--eplb-save-placement was not updated: %s", error)
