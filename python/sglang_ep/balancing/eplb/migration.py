"""Carry out a new placement over many steps, while serving goes on."""

import time

import numpy as np

from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.holdings import Holdings
from sglang_ep.balancing.interfaces import Device, Transfers
from sglang_ep.balancing.observer import Observer, Rebalance
from sglang_ep.balancing.windows import LENGTHS
from sglang_ep.planning.transfers import SOURCE, TARGET, layer_moves, within_budget


def staging_rows(placed: int, budget: int) -> int:
    """How many arriving experts a rank must have room for: a whole layer's, and on narrow ranks a step's."""
    return max(placed, min(budget, 2 * placed))


class MoveOrder:
    """The order of the moves. A layer goes on serving from its old homes until all its experts are staged.

    A layer begins only when every rank has room to stage all that it gets of it, so no two wait for each other.
    moves: those between ranks, in the layers that have switched.
    """

    def __init__(
        self, old: np.ndarray, new: np.ndarray, ranks: int, node_size: int, budget: int, most_layers: int | None = None
    ) -> None:
        """List the moves from one placement to another.

        old, new: [layers, slots]. budget: a rank's sends in a step, and its receives. most_layers: at a time.
        """
        self.new, self._ranks, self._budget, self._most_layers = new, ranks, budget, most_layers or budget
        self._moves = {
            layer: layer_moves(old[layer], new[layer], ranks, node_size)
            for layer in np.flatnonzero((old != new).any(axis=1)).tolist()
        }
        self._arrivals = {layer: np.bincount(own[:, TARGET], minlength=ranks) for layer, own in self._moves.items()}
        self._staging_rows = staging_rows(old.shape[1] // ranks, budget)
        # The moves that are left in the layers that have begun.
        self._left: Transfers = {}
        self.moves = 0

    @property
    def done(self) -> bool:
        return not self._moves

    def restart(self) -> None:
        """Stage again all that has been staged."""
        self._left = {}

    def advance(self) -> tuple[Transfers, np.ndarray]:
        """Return one step's moves, and the layers that can switch once those are staged."""
        room = self._staging_rows - sum((self._arrivals[layer] for layer in self._left), np.zeros(self._ranks, int))
        for layer, arrivals in self._arrivals.items():
            if len(self._left) < self._most_layers and layer not in self._left and (arrivals <= room).all():
                self._left[layer], room = self._moves[layer], room - arrivals

        taken = within_budget(np.concatenate(list(self._left.values())), self._ranks, self._budget)
        batch, whole = {}, []
        for layer, left in list(self._left.items()):
            own, taken = np.split(taken, [len(left)])
            batch[layer], self._left[layer] = left[own], left[~own]
            if own.all():
                whole.append(layer)
                del self._left[layer], self._arrivals[layer]
                moves = self._moves.pop(layer)
                self.moves += int((moves[:, SOURCE] != moves[:, TARGET]).sum())
        return batch, np.array(whole, np.int64)


class Migrator:
    """Moves the experts to one placement at a time, a few after each step, and tells the observer."""

    def __init__(self, deployment: Deployment, holdings: Holdings, device: Device, observer: Observer) -> None:
        self._deployment, self._holdings, self._device, self._observer = deployment, holdings, device, observer
        self._migration: MoveOrder | None = None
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
        self._migration = MoveOrder(self._holdings.placements, placement, *layout, budget, deployment.layers_per_step)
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
