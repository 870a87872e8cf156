"""The `incremental` rebalancer: plans on another thread, then migrates while serving goes on."""

import logging
import time
import zlib
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist

from sglang_ep.eplb.migration import Migration, Switch, Weights
from sglang_ep.eplb.observer import Observer
from sglang_ep.eplb.staging import Staging
from sglang_ep.eplb.window import LoadWindow
from sglang_ep.planning.rebalance import Decision, RebalancePolicy

logger = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Rebalancer:
    """Every rank calls `on_forward_pass_end` after the same steps.

    group: all of them, on the host. placement: gives the live one, [layers, slots].
    """

    policy: RebalancePolicy
    window: LoadWindow
    staging: Staging
    group: dist.ProcessGroup
    placement: Callable[[], np.ndarray]
    weights: Callable[[], Weights]
    switch: Switch
    observer: Observer
    interval: int
    max_moves_per_step: int
    max_layers_per_step: int | None = None

    def __post_init__(self) -> None:
        self._planner = ThreadPoolExecutor(1, "eplb-planner")
        self._log = logger.info if self.group.rank() == 0 else logger.debug
        self._weights_changed = False
        self._steps = self._run()

    def on_forward_pass_end(self) -> None:
        next(self._steps)

    def weights_changed(self) -> None:
        self._weights_changed = True

    def _run(self) -> Iterator[None]:
        while True:
            for _ in range(self.interval - 1):
                yield
            started, current = time.perf_counter(), self.placement().copy()
            decision = yield from self._decide(current)
            if decision.skipped:
                self._log("EPLB rebalance skipped: %s", decision.why)
                self.observer.skipped(decision.skipped)
            else:
                yield from self._migrate(current, decision, started)
            yield

    def _decide(self, current: np.ndarray) -> Generator[None, None, Decision]:
        counts, steps = self.window.take()
        summed = dist.all_reduce(counts, group=self.group, async_op=True)
        planning = self._planner.submit(self._plan, summed, counts, steps, current)
        while True:
            yield
            decision = planning.result() if planning.done() else None
            failed = decision is not None and decision.skipped == "failed"
            digest = zlib.crc32(decision.placement.tobytes()) if decision else 0
            unfinished, any_failed, highest, lowest = self._highest(decision is None, failed, digest, -digest)
            if decision and not unfinished:
                break
        if any_failed or highest != -lowest:
            self.policy.forget()
            why = "the planner failed on another rank" if any_failed else "the ranks planned different placements"
            return decision if failed else _failure(current, why)
        self.observer.planned(decision.before, self._planner_seconds)
        return decision

    def _plan(self, summed: dist.Work | None, counts: torch.Tensor, steps: int, current: np.ndarray) -> Decision:
        try:
            if summed:
                summed.wait()
            started = time.perf_counter()
            decision = self.policy.decide(counts.numpy(), steps, current)
            self._planner_seconds = time.perf_counter() - started
            _require_every_expert(decision.placement, current.shape, counts.shape[-1])
        except Exception as error:
            logger.exception("The EPLB planner failed")
            return _failure(current, f"the planner failed ({error})")
        return decision

    def _migrate(self, current: np.ndarray, decision: Decision, started: float) -> Iterator[None]:
        migration = Migration(self.staging, current, decision.placement, self.policy.nodes, self.switch)
        moves, steps, longest = 0, 0, 0.0
        while not migration.done:
            if steps:
                yield
            step_started, weights = time.perf_counter(), self.weights()
            # An update may reach the ranks a step apart, and all must stage the layer again.
            if self._highest(self._weights_changed)[0]:
                self._weights_changed = False
                self.staging.reserve(weights.values())
                migration.restart_layer()
            moved = migration.advance(weights, self.max_moves_per_step, self.max_layers_per_step)
            self.observer.moved(moved)
            moves, steps, longest = moves + moved, steps + 1, max(longest, time.perf_counter() - step_started)
        self.observer.rebalanced(decision.placement)
        self._log(
            "EPLB rebalance end: balancedness %.3f -> %.3f, %d moves, %.1f MB, %.3f s "
            "(planned in %.0f ms; moved in %d steps, of at most %.0f ms)",
            *(decision.before, decision.after, moves, migration.nbytes / 1e6, time.perf_counter() - started),
            *(self._planner_seconds * 1e3, steps, longest * 1e3),
        )

    def _highest(self, *values: int) -> list[int]:
        """Each value's maximum over the ranks."""
        votes = torch.tensor(values, dtype=torch.int64, device="cpu")
        dist.all_reduce(votes, dist.ReduceOp.MAX, group=self.group)
        return votes.tolist()


def _failure(current: np.ndarray, why: str) -> Decision:
    return Decision(current, 0, 0, "failed", f"{why}; the old placement goes on serving")


def _require_every_expert(placement: np.ndarray, shape: tuple[int, ...], experts: int) -> None:
    if placement.shape != shape or any(not np.array_equal(np.unique(row), np.arange(experts)) for row in placement):
        raise ValueError("its placement does not have a slot for every expert")
