"""`--eplb-save-placement`: keep the live placement on disk, and lose none that was there before."""

import logging
import threading
from pathlib import Path

import numpy as np

from sglang_ep.balancing.jobs import Job, Late
from sglang_ep.formats.faults import FileError
from sglang_ep.formats.placement import SGLANG_KEY
from sglang_ep.formats.writing import keep_copy, write_arrays

logger = logging.getLogger(__name__)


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
