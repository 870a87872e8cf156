"""`--moonep-plan ahead`: keep the prefetch slots planned for recent steps, without ever making a step wait."""

import logging
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from sglang_ep.eplb.steps import PREFILL, Planner, PlanRejectedError, Window
from sglang_ep.layers.moe.holdings import Holdings
from sglang_ep.layers.moe.moonep.base import Copier, MoonEP
from sglang_ep.layers.moe.rows import LogicalIds
from sglang_ep.planning.slot_planner import COPIES_IN_DECODE, COPIES_IN_PREFILL, PLAN_INTERVAL, SlotPlanner

logger = logging.getLogger(__name__)


class SlotsAhead(MoonEP):
    """Plans on another thread. All ranks take a plan up at the same step, and only if they have made the same one."""

    def __init__(
        self,
        balancer: Holdings,
        copier: Copier,
        layers: Sequence[int],
        policy: SlotPlanner,
        planner: Planner,
        planned: Callable[[float], None],
        refilled: Callable[[], None],
    ) -> None:
        """layers: those that this rank has, in order. planned: is told how many seconds each plan took.

        refilled: is called on every rank at the same step, once slots that decode may use have new experts.
        """
        super().__init__(balancer, copier)
        self._layers, self._policy, self._planner, self._planned = layers, policy, planner, planned
        self._refilled = refilled
        self._windows: list[Window] = []
        self._since_plan, self._updates = PLAN_INTERVAL, 0
        self._steps = self._run()

    def observe(self, window: Window) -> None:
        self._windows.append(window)

    def slots_used(self, uses: int, routes: int) -> None:
        """In one window. This is called on another thread."""
        self.totals.slot_hits += 0 if self._policy.shared else uses
        self.totals.prefetched_routes += routes

    def before_step(self, prefill: bool) -> None:
        super().before_step(prefill)
        self._since_plan += 1
        next(self._steps)

    def _run(self) -> Iterator[None]:
        balancer = self.balancer
        while True:
            while not self._windows or self._since_plan < PLAN_INTERVAL or balancer.paused:
                yield
            windows, held, updates = self._windows, balancer.held.copy(), self._updates
            self._windows, self._since_plan = [], 0
            try:
                planned = yield from self._planner.run(
                    partial(self._plan, windows, held), partial(_digest, held, updates)
                )
            except PlanRejectedError as error:
                # A weight update that reaches the ranks a step apart does this once.
                logger.warning("The prefetch slots keep their experts: %s", error)
                continue
            before = held[..., balancer.rows.placed :]
            changed = np.flatnonzero((planned != before).any(axis=(1, 2)))
            self._policy.changed(changed)
            yield from self._change(changed, LogicalIds(before), planned, updates)

    def _change(self, layers: np.ndarray, before: LogicalIds, after: LogicalIds, updates: int) -> Iterator[None]:
        """Is advanced before each step.

        layers: those whose slots change. before, after: [all layers, ranks, B]. updates: those before the plan.
        """
        raise NotImplementedError

    def _plan(self, windows: list[Window], held: LogicalIds) -> LogicalIds:
        for window in windows:
            self._policy.observe(window.routes.result(), window.steps)
        started, placed = time.perf_counter(), self.balancer.rows.placed
        planned = self._policy.plan(held[..., :placed], held[..., placed:])
        self._planned(time.perf_counter() - started)
        return LogicalIds(planned)


class LastingSlots(SlotsAhead):
    """Each layer has slots of its own. One that changes is out of use for one step, while its copy runs."""

    _arriving: tuple[np.ndarray, LogicalIds] | None = None
    _outdated = False

    def weights_changed(self) -> None:
        self._updates, self._outdated = self._updates + 1, True

    def before_step(self, prefill: bool) -> None:
        # Not before the update, which loads each slot's expert for the ranks that do not know of it yet.
        if self._outdated:
            self.balancer.set_prefetched(np.array(self._layers), LogicalIds(np.array(-1)))
            self._outdated = False
        super().before_step(prefill)

    def after_step(self) -> None:
        super().after_step()
        if self._arriving:
            self.balancer.set_prefetched(*self._arriving)
            self._arriving = None

    def _change(self, layers: np.ndarray, before: LogicalIds, after: LogicalIds, updates: int) -> Iterator[None]:
        left = layers
        while len(left) and not self.balancer.paused:
            copies = COPIES_IN_PREFILL if self.prefill else COPIES_IN_DECODE
            some, left = np.split(left, [max(copies // self.balancer.rows.prefetch, 1)])
            changing = after[some] != before[some]
            # After an update the slots stay empty, but the copies go on: another rank may not know of it yet.
            if updates == self._updates:
                self.balancer.set_prefetched(some, LogicalIds(np.where(changing, -1, before[some])))
                self._arriving = some, LogicalIds(after[some])
            for layer, wanted in zip(some.tolist(), np.where(changing, after[some], -1), strict=True):
                self.totals.copies += self.copier.start(layer, wanted)
            yield
        if len(layers):
            self._refilled()


class SharedSlots(SlotsAhead):
    """The layers share two sets of slots. In a prefill step, each layer's are filled while the layer before runs."""

    def observe(self, window: Window) -> None:
        if window.phase == PREFILL:
            super().observe(window)

    def before_step(self, prefill: bool) -> None:
        super().before_step(prefill)
        self._started = set[int]()
        self._fill(self._layers[0])

    def before_dispatch(self, layer: int) -> None:
        if self.prefill:
            self._fill(layer)
            self._fill(next((later for later in self._layers if later > layer), layer))

    def before_experts(self, layer: int) -> None:
        self.copier.join(layer)

    def _fill(self, layer: int) -> None:
        if self.prefill and layer not in self._started and not self.balancer.paused:
            self._started.add(layer)
            wanted = self.balancer.held[layer, :, self.balancer.rows.placed :]
            self.totals.copies += self.copier.start(layer, LogicalIds(wanted))

    def _change(self, layers: np.ndarray, before: LogicalIds, after: LogicalIds, updates: int) -> Iterator[None]:
        if len(layers):
            self.balancer.set_prefetched(layers, LogicalIds(after[layers]))
        yield


def _digest(held: LogicalIds, updates: int, planned: LogicalIds) -> int:
    return zlib.crc32(planned.tobytes(), zlib.crc32(held.tobytes(), updates))
