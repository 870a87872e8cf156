"""What the outside sees of the balancing: Prometheus metrics, and the placement on disk."""

import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from sglang_ep.eplb.meter import Balance
from sglang_ep.eplb.metrics import Metrics
from sglang_ep.traces.faults import FileError
from sglang_ep.traces.placement import SGLANG_KEY
from sglang_ep.traces.writing import write_array

logger = logging.getLogger(__name__)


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
