"""The `incremental` rebalancer: plans on another thread, then migrates while serving goes on."""

import logging
import time
import zlib
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.distributed as dist

from sglang_ep.eplb.background import PlannerThread
from sglang_ep.eplb.migration import Migration, Switch, Weights
from sglang_ep.eplb.observer import Observer
from sglang_ep.eplb.staging import Staging
from sglang_ep.eplb.steps import PlanRejectedError
from sglang_ep.eplb.window import LoadWindow
from sglang_ep.planning.rebalance import Decision, RebalancePolicy

logger = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Rebalancer:
    """Every rank calls `after_step` after the same steps.

    group: all of them, on the host. placement: gives the live one, [layers, slots].
    paused: no rebalance begins, and one that is under way is given up, with the layers that it has switched.
    """

    policy: RebalancePolicy
    window: LoadWindow
    staging: Staging
    planner: PlannerThread
    group: dist.ProcessGroup
    placement: Callable[[], np.ndarray]
    weights: Callable[[], Weights]
    switch: Switch
    observer: Observer
    interval: int
    max_moves_per_step: int
    max_layers_per_step: int | None = None
    paused: bool = False

    def __post_init__(self) -> None:
        self._log = logger.info if self.group.rank() == 0 else logger.debug
        self._weights_changed = self._busy = False
        self._steps = self._run()

    def after_step(self) -> None:
        if self._busy or not self.paused:
            next(self._steps)

    def weights_changed(self) -> None:
        self._weights_changed = True

    def _run(self) -> Iterator[None]:
        while True:
            for _ in range(self.interval - 1):
                yield
            started, current, self._busy = time.perf_counter(), self.placement().copy(), True
            decision = yield from self._decide(current)
            if decision.skipped:
                self._log("EPLB rebalance skipped: %s", decision.why)
                self.observer.skipped(decision.skipped, decision.why)
            else:
                yield from self._migrate(current, decision, started)
            self._busy = False
            yield

    def _decide(self, current: np.ndarray) -> Generator[None, None, Decision]:
        plan = partial(self._plan, self.window.take(), current)
        try:
            decision = yield from self.planner.run(plan, lambda planned: zlib.crc32(planned.placement.tobytes()))
        except PlanRejectedError as error:
            self.policy.forget()
            return Decision(current, 0, 0, "failed", f"{error}; the old placement goes on serving")
        self.observer.planned("placement", self._planner_seconds)
        return decision

    def _plan(self, summed: Future[tuple[np.ndarray, int]], current: np.ndarray) -> Decision:
        (counts, steps), started = summed.result(), time.perf_counter()
        decision = self.policy.decide(counts, steps, current)
        self._planner_seconds = time.perf_counter() - started
        _require_every_expert(decision.placement, current.shape, counts.shape[-1])
        return decision

    def _migrate(self, current: np.ndarray, decision: Decision, started: float) -> Iterator[None]:
        migration = Migration(self.staging, current, decision.placement, self.policy.nodes, self.switch)
        moves, steps, longest = 0, 0, 0.0
        while migration.layers_left:
            if steps:
                yield
            if self.paused:
                self._log("EPLB rebalance given up after %d moves, since balancing has been switched off", moves)
                return
            step_started, weights = time.perf_counter(), self.weights()
            # An update may reach the ranks a step apart, and all must stage the layer again.
            if self._on_any_rank(self._weights_changed):
                self._weights_changed = False
                self.staging.reserve(weights.values())
                migration.restart_layer()
            left = migration.layers_left
            moved = migration.advance(weights, self.max_moves_per_step, self.max_layers_per_step)
            if migration.layers_left < left:
                self.observer.moved(moved, self.placement())
            moves, steps, longest = moves + moved, steps + 1, max(longest, time.perf_counter() - step_started)
        self.observer.rebalanced(decision.before, decision.after)
        self._log(
            "EPLB rebalance end: balancedness %.3f -> %.3f, %d moves, %.1f MB, %.3f s "
            "(planned in %.0f ms; moved in %d steps, of at most %.0f ms)",
            *(decision.before, decision.after, moves, migration.nbytes / 1e6, time.perf_counter() - started),
            *(self._planner_seconds * 1e3, steps, longest * 1e3),
        )

    def _on_any_rank(self, flag: bool) -> bool:
        votes = torch.tensor([flag], dtype=torch.int64, device="cpu")
        dist.all_reduce(votes, group=self.group)
        return bool(votes)


def _require_every_expert(placement: np.ndarray, shape: tuple[int, ...], experts: int) -> None:
    if placement.shape != shape or any(not np.array_equal(np.unique(row), np.arange(experts)) for row in placement):
        raise ValueError("its placement does not have a slot for every expert")
