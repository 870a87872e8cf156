"""Count each window's routes on the device, and measure its balance once the ranks' counts are summed."""

from concurrent.futures import Future
from functools import partial

import numpy as np
import torch

from sglang_ep.balancing.balancer import StepCounts
from sglang_ep.balancing.collectives import HostCollectives
from sglang_ep.balancing.holdings import Rows
from sglang_ep.balancing.observer import Balance, Observer
from sglang_ep.balancing.windows import DECODE, LONGEST_WINDOW, PHASES, PREFILL
from sglang_ep.kernels.balance import AS_COMPUTED, AS_ROUTED, BY_RANK

_STAGES = 3


class BalanceMeter:
    """Keeps an open window for each phase. The controller says when one closes."""

    def __init__(
        self,
        shape: tuple[int, int],
        rows: Rows,
        device: torch.device,
        collectives: HostCollectives,
        observer: Observer,
        *,
        home: int | None = None,
        crosses: bool = False,
    ) -> None:
        """Allocate the windows' counts.

        shape: (layers, experts). observer: is told of each window, on the thread that sums.
        home: this rank, if the shared expert is part of the load. crosses: the kernels count crossings.
        """
        self._home, self._crosses = home, crosses
        self._rows, self._collectives, self._observer = rows, collectives, observer
        zeros = partial(torch.zeros, dtype=torch.int32, device=device)
        # Each step's loads are kept apart, since every layer of every step waits for its own busiest rank.
        # A step has the ranks' loads as routed, as computed, as the baseline, and in each prefetch slot.
        step = _STAGES + rows.prefetch, shape[0], rows.ranks
        self._loads = {PREFILL: zeros((1, *step)), DECODE: zeros((LONGEST_WINDOW, *step))}
        self._by_expert = {phase: zeros(shape) for phase in PHASES}
        self._crossings = {phase: zeros((shape[0], BY_RANK)) for phase in PHASES}
        self._steps = dict.fromkeys(PHASES, 0)

    def add(self, counts: StepCounts, baseline: torch.Tensor | None, phase: str) -> None:
        """baseline: [layers, slots] where it would have sent the routes, or None if it has served the step."""
        loads = self._loads[phase][self._steps[phase]]
        stages = counts.routed, counts.computed, counts.computed if baseline is None else baseline
        by_rank = [by_row.view(len(by_row), self._rows.ranks, -1) for by_row in stages]
        for by_row, total in zip(by_rank, loads, strict=False):
            torch.sum(by_row, dim=2, dtype=torch.int32, out=total)
        if self._rows.prefetch:
            loads[_STAGES:] = by_rank[1][..., self._rows.placed :].permute(2, 0, 1)
        if counts.traffic is not None and self._home is not None:
            # Only the balancer sends the shared expert elsewhere.
            loads[:_STAGES:2, :, self._home] += counts.traffic[:, BY_RANK:].sum(dim=1)
            loads[1] += counts.traffic[:, BY_RANK:]
        if counts.traffic is not None and self._crosses:
            self._crossings[phase] += counts.traffic[:, :BY_RANK]
            if baseline is None:
                self._crossings[phase][:, AS_ROUTED] = self._crossings[phase][:, AS_COMPUTED]
        self._by_expert[phase] += counts.by_expert
        self._steps[phase] += 1

    def close(self, phase: str) -> Future[np.ndarray]:
        """Start summing a phase's window. The result is all ranks' routes, [layers, experts]."""
        tensors = self._loads[phase][: self._steps[phase]], self._by_expert[phase], self._crossings[phase]
        routes = self._collectives.submit(tensors, partial(self._summed, phase))
        self._by_expert[phase].zero_()
        self._crossings[phase].zero_()
        self._steps[phase] = 0
        return routes

    def _summed(self, phase: str, loads: np.ndarray, by_expert: np.ndarray, crossings: np.ndarray) -> np.ndarray:
        peaks = loads[:, :_STAGES].max(axis=3).sum(axis=(0, 2)).tolist()
        routes = int((by_expert if self._home is None else loads[:, 1]).sum())
        balance = Balance(len(loads), routes / self._rows.ranks, *peaks, *crossings.sum(axis=0).tolist())
        self._observer.measured(phase, balance)
        self._observer.slots_used(int(np.count_nonzero(loads[:, _STAGES:])), int(loads[:, _STAGES:].sum()))
        return by_expert
