"""What the outside sees of the balancing: Prometheus metrics, and the placement on disk."""

import json
import logging
import os
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from sglang_ep.eplb.metrics import Metrics

logger = logging.getLogger(__name__)


class Observer:
    """Either part may be off, and both are on most ranks."""

    def __init__(self, metrics: Metrics | None = None, placement_file: Path | None = None) -> None:
        self.metrics, self._file = metrics, placement_file
        self._writer = ThreadPoolExecutor(1, "eplb-writer")

    def planned(self, balancedness: float, seconds: float) -> None:
        if self.metrics:
            self.metrics.placement_planned(balancedness, seconds)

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
        save_placement(placement, path)
    except OSError as error:
        logger.error("--eplb-save-placement: %s was not updated: %s", path, error)


def save_placement(placement: np.ndarray, path: Path) -> None:
    """As `--init-expert-location` takes it. A reader, or a crash, finds the old file or the new one, whole."""
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("x") as file:
            file.write(json.dumps({"physical_to_logical_map": placement.tolist()}))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
