"""Keep every layer's decode table planned for recent steps, without ever making a step wait."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from sglang_ep.layers.moe.table import LayerTable
from sglang_ep.planning.replica_table import plan_table, unplanned_table
from sglang_ep.settings import TABLE_WINDOW

logger = logging.getLogger(__name__)

# Windows double from this one, so that a new server soon has a table.
_FIRST_WINDOW = 4
# The overlap scheduler runs a step ahead of the device. After this many, the counts are on the host.
_COPY_STEPS = 2


class DecodeTables:
    """Every rank makes the same calls. Any table gives the right result, so they need not take a plan up together.

    group: all the ranks, on the host. placements: gives the live ones, [layers, slots].
    """

    def __init__(
        self, group: dist.ProcessGroup, placements: Callable[[], np.ndarray], expert_cost: float, device: torch.device
    ) -> None:
        self._group, self._placements, self._expert_cost = group, placements, expert_cost
        self._serving = placements().copy()
        self._entries = torch.from_numpy(unplanned_table(self._serving)).to(device)
        self._counts = torch.zeros((len(self._serving), self._serving.max() + 1), dtype=torch.int32, device=device)
        self._planner = ThreadPoolExecutor(1, "table-planner")
        self._planning: Future[tuple[np.ndarray, np.ndarray]] | None = None
        self._leaving: tuple[torch.Tensor, Any, int] | None = None
        self._summing: list[tuple[torch.Tensor, dist.Work | None, int]] = []
        self._load: np.ndarray | None = None
        self._window, self._in_window, self._outdated = _FIRST_WINDOW, 0, False
        self.steps = self.plans = 0
        self.planner_seconds = 0.0

    def layer(self, index: int) -> LayerTable:
        return LayerTable(self._entries[index], self._counts[index], self._group.rank())

    def before_step(self) -> None:
        if not self.steps:
            # Warm-up and capture count their dummy tokens.
            self._counts.zero_()
        live = self._placements()
        if (moved := (live != self._serving).any(axis=1)).any():
            # These tables name slots that now hold other experts.
            self._serving, self._outdated = live.copy(), True
            self._write(moved, unplanned_table(live[moved]))
        if self._planning and self._planning.done():
            self._take_up(self._planning)
            self._planning = None
        if not self._planning and (self._summing or (self._outdated and self._load is not None)):
            self._planning = self._planner.submit(self._plan, self._summing, self._serving)
            self._summing, self._outdated = [], False

    def after_decode_step(self) -> None:
        self.steps, self._in_window = self.steps + 1, self._in_window + 1
        if self._leaving and self._in_window == _COPY_STEPS:
            counts, copied, steps = self._leaving
            copied.synchronize()
            self._summing.append((counts, dist.all_reduce(counts, group=self._group, async_op=True), steps))
        if self._in_window == self._window:
            counts, copied = self._counts.to("cpu", non_blocking=True, copy=True), self._event()
            copied.record()
            self._counts.zero_()
            self._leaving = (counts, copied, self._window)
            self._window, self._in_window = min(2 * self._window, TABLE_WINDOW), 0

    def _plan(self, windows: list[Any], placements: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        for counts, summed, steps in windows:
            summed.wait()
            load = counts.numpy() / steps
            self._load = load if self._load is None else (self._load + load) / 2
        assert self._load is not None
        started = time.perf_counter()
        table = plan_table(self._load, placements, self._group.size(), self._expert_cost)
        self.planner_seconds += time.perf_counter() - started
        if (placements[np.arange(len(table))[:, None, None], table[..., :-1]] != placements[..., None]).any():
            raise ValueError("the table sends a route to a slot that holds another expert")
        return placements, table

    def _take_up(self, planning: Future[tuple[np.ndarray, np.ndarray]]) -> None:
        if error := planning.exception():
            logger.error("The decode table's planner failed, and the old table goes on serving", exc_info=error)
            return
        placements, table = planning.result()
        still_placed = (placements == self._serving).all(axis=1)
        self._write(still_placed, table[still_placed])
        self.plans += 1

    def _write(self, layers: np.ndarray, tables: np.ndarray) -> None:
        """layers: [all layers] whether each is among `tables`. On the serving stream, and so between two steps."""
        device = self._entries.device
        indices, values = (_to_device(array, device) for array in (np.flatnonzero(layers), tables))
        self._entries.index_copy_(0, indices, values)

    def _event(self) -> Any:
        return torch.get_device_module(self._counts.device).Event()


def _to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """From pinned memory: any other large copy would wait for the step that is running."""
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)
