"""Move experts to a placement, a few after each step, and tell the observer."""

import time

import numpy as np

from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.eplb.migration import Migration
from sglang_ep.balancing.holdings import Holdings
from sglang_ep.balancing.interfaces import Device
from sglang_ep.balancing.telemetry.observer import Observer, Rebalance
from sglang_ep.balancing.windows import LENGTHS


class Migrator:
    """Carries out one migration at a time."""

    def __init__(self, deployment: Deployment, holdings: Holdings, device: Device, observer: Observer) -> None:
        self._deployment, self._holdings, self._device, self._observer = deployment, holdings, device, observer
        self._migration: Migration | None = None
        self._record: Rebalance | None = None
        self._by_length, self._reported = False, 0

    @property
    def moving(self) -> bool:
        return self._migration is not None

    @property
    def target(self) -> np.ndarray | None:
        """The placement that the experts are on their way to."""
        return self._migration.new if self._migration else None

    def begin(self, placement: np.ndarray, record: Rebalance | None, quickly: bool = False) -> None:
        """Start towards a placement. record: to complete and report, if this is a rebalance.

        quickly: nearly every expert may have to move, so unless the user has set a pace, about a layer does after each
        decode step. Then, and after an alarm, a prefill step has the moves of as many decode steps as `LENGTHS` says.
        """
        deployment, config = self._deployment, self._deployment.config
        unpaced = not config.given("eplb_max_moves_per_step") and not deployment.layers_per_step
        self._by_length = unpaced and (quickly or bool(record and record.after_alarm))
        budget = max(config.eplb_max_moves_per_step, self._holdings.rows.placed * (quickly and unpaced))
        layout = deployment.ranks, deployment.node_size
        self._migration = Migration(self._holdings.placements, placement, *layout, budget, deployment.layers_per_step)
        self._record, self._reported = record, 0
        self._end_if_done()

    def move(self, phase: str) -> np.ndarray:
        """Make one step's moves. Returns the layers that have switched to their new placement."""
        migration, started, switched = self._migration, time.perf_counter(), []
        assert migration
        for _ in range(LENGTHS[phase] if self._by_length else 1):
            batch, layers = migration.advance()
            self._device.stage(batch)
            if len(layers):
                self._device.switch(layers, migration.new[layers])
                self._holdings.place(layers, migration.new[layers])
                switched += layers.tolist()
            if migration.done:
                break
        if switched:
            self._observer.moved(migration.moves - self._reported, self._holdings.placements)
            self._reported = migration.moves
        if record := self._record:
            record.moves, record.steps = migration.moves, record.steps + 1
            record.longest_step = max(record.longest_step, time.perf_counter() - started)
        self._end_if_done()
        return np.array(switched, np.int64)

    def weights_updated(self) -> None:
        if self._migration:
            self._device.discard_staged()
            self._migration.restart()

    def cancel(self) -> None:
        """Give up the migration that is under way. The layers that have switched stay so."""
        if self._migration:
            self._device.discard_staged()
            self._observer.moves_ended(given_up=bool(self._record))
        self._migration = None

    def _end_if_done(self) -> None:
        if self._migration and self._migration.done:
            self._migration = None
            if self._record:
                self._observer.rebalanced(self._record)
            self._observer.moves_ended()
