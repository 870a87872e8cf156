"""Measure the balance of every step, from counts that stay on the device and are summed over ranks every few steps."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from sglang_ep.config import TABLE_WINDOW
from sglang_ep.eplb.background import RankSum
from sglang_ep.layers.moe.balancer import StepCounts

PREFILL, DECODE = PHASES = ("prefill", "decode")
# Decode's windows double from this many steps, so that a new server soon has figures and a table.
_FIRST_WINDOW = 4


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
    """Every rank makes the same calls."""

    def __init__(
        self,
        shape: tuple[int, int, int],
        device: torch.device,
        rank_sum: RankSum,
        report: Callable[[str, Balance], None],
    ) -> None:
        """shape: (layers, experts, ranks). report: is told of each window, on another thread."""
        layers, experts, self._ranks = shape
        self._rank_sum, self._report = rank_sum, report
        # Each step's loads are kept apart, since every layer of every step waits for its own busiest rank.
        self._loads = torch.zeros((TABLE_WINDOW, 2, layers, self._ranks), dtype=torch.int32, device=device)
        self._by_expert = torch.zeros((layers, experts), dtype=torch.int32, device=device)
        self._window, self._steps = _FIRST_WINDOW, 0
        self._totals = dict.fromkeys(PHASES, Balance())

    def add(self, counts: StepCounts, phase: str, *, alone: bool = False) -> Future[np.ndarray] | None:
        """If the step ends a window, returns that window's mean routes a step from all ranks, [layers, experts].

        alone: the step is a window by itself. So is every prefill step, since those are long.
        """
        if alone or phase == PREFILL:
            loads = self._rank_loads(counts, torch.empty_like(self._loads[0]))
            return self._rank_sum.submit((loads[None], counts.by_expert), partial(self._summed, phase))
        self._rank_loads(counts, self._loads[self._steps])
        self._by_expert += counts.by_expert
        self._steps += 1
        if self._steps < self._window:
            return None
        summed = self._rank_sum.submit((self._loads[: self._steps], self._by_expert), partial(self._summed, phase))
        self._by_expert.zero_()
        self._window, self._steps = min(2 * self._window, TABLE_WINDOW), 0
        return summed

    def totals(self) -> dict[str, Balance]:
        """By phase, since the start, up to the last window that has been summed."""
        self._rank_sum.catch_up()
        return dict(self._totals)

    def _rank_loads(self, counts: StepCounts, loads: torch.Tensor) -> torch.Tensor:
        """loads: [2, layers, ranks], to be filled as routed and as computed."""
        for by_row, out in zip((counts.routed, counts.computed), loads, strict=True):
            torch.sum(by_row.view(len(by_row), self._ranks, -1), dim=2, dtype=torch.int32, out=out)
        return loads

    def _summed(self, phase: str, loads: np.ndarray, by_expert: np.ndarray) -> np.ndarray:
        routed, computed = loads.max(axis=3).sum(axis=(0, 2)).tolist()
        window = Balance(len(loads), int(by_expert.sum()) / self._ranks, routed, computed)
        self._totals[phase] += window
        self._report(phase, window)
        return by_expert / len(loads)
