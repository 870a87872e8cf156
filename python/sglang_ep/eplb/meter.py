"""Measure the balance of every step, from counts that stay on the device and are summed over ranks every few steps."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from sglang_ep.config import TABLE_WINDOW
from sglang_ep.eplb.background import RankSum
from sglang_ep.eplb.steps import DECODE, FIRST_WINDOW, PHASES, PREFILL, Window
from sglang_ep.layers.moe.balancer import StepCounts
from sglang_ep.layers.moe.rows import Rows


@dataclass(frozen=True)
class Balance:
    """Routes, summed over layers and steps. `mean_load / peak_as_routed` is the balancedness of plain dispatch."""

    steps: int = 0
    mean_load: float = 0.0
    peak_as_routed: int = 0
    peak_as_computed: int = 0

    def __add__(self, other: "Balance") -> "Balance":
        return Balance(*(own + more for own, more in zip(vars(self).values(), vars(other).values(), strict=True)))


class BalanceMeter:
    """Every rank makes the same calls.

    listeners: are told of each window as it ends. They are all that the slots, decode's table and EPLB plan from.
    paused: they are told of none.
    slots_used: is told, on another thread, of a window's uses of prefetch slots, and of their routes.
    """

    def __init__(
        self,
        shape: tuple[int, int],
        rows: Rows,
        device: torch.device,
        rank_sum: RankSum,
        report: Callable[[str, Balance], None],
    ) -> None:
        """shape: (layers, experts). report: is told of each window, on another thread."""
        self._rows, self._rank_sum, self._report = rows, rank_sum, report
        # Each step's loads are kept apart, since every layer of every step waits for its own busiest rank.
        loads = TABLE_WINDOW, 2 + rows.prefetch, shape[0], rows.ranks
        self._loads, self._by_expert = (torch.zeros(size, dtype=torch.int32, device=device) for size in (loads, shape))
        self._window, self._steps, self.paused = FIRST_WINDOW, 0, False
        self._totals = dict.fromkeys(PHASES, Balance())
        self.listeners: list[Callable[[Window], object]] = []
        self.slots_used: Callable[[int, int], None] = lambda *_: None

    def add(self, counts: StepCounts, phase: str, *, alone: bool = False) -> None:
        """alone: the step is a window by itself. So is every prefill step, since those are long."""
        if alone or phase == PREFILL:
            self._sum(phase, self._rank_loads(counts, torch.empty_like(self._loads[0]))[None], counts.by_expert)
            return
        self._rank_loads(counts, self._loads[self._steps])
        self._by_expert += counts.by_expert
        self._steps += 1
        if self._steps == self._window:
            self._window = min(2 * self._window, TABLE_WINDOW)
            self.end_window()

    def end_window(self) -> None:
        """Sum the decode steps so far."""
        if self._steps:
            self._sum(DECODE, self._loads[: self._steps], self._by_expert)
            self._by_expert.zero_()
            self._steps = 0

    def totals(self) -> dict[str, Balance]:
        """By phase, since the start, up to the last window that has been summed."""
        self._rank_sum.catch_up()
        return dict(self._totals)

    def _rank_loads(self, counts: StepCounts, loads: torch.Tensor) -> torch.Tensor:
        """loads: [2 + B, layers, ranks], to be filled as routed, as computed, and for each prefetch slot."""
        routed, computed = (by_row.view(len(by_row), self._rows.ranks, -1) for by_row in counts[1:])
        torch.sum(routed, dim=2, dtype=torch.int32, out=loads[0])
        torch.sum(computed, dim=2, dtype=torch.int32, out=loads[1])
        if self._rows.prefetch:
            loads[2:] = computed[..., self._rows.placed :].permute(2, 0, 1)
        return loads

    def _sum(self, phase: str, loads: torch.Tensor, by_expert: torch.Tensor) -> None:
        window = Window(phase, len(loads), self._rank_sum.submit((loads, by_expert), partial(self._summed, phase)))
        for listener in () if self.paused else self.listeners:
            listener(window)

    def _summed(self, phase: str, loads: np.ndarray, by_expert: np.ndarray) -> np.ndarray:
        routed, computed = loads[:, :2].max(axis=3).sum(axis=(0, 2)).tolist()
        window = Balance(len(loads), int(by_expert.sum()) / self._rows.ranks, routed, computed)
        self._totals[phase] += window
        self._report(phase, window)
        self.slots_used(int(np.count_nonzero(loads[:, 2:])), int(loads[:, 2:].sum()))
        return by_expert
