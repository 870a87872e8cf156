"""Carry out a new placement over many steps, with all ranks sending and receiving a few experts in each."""

import numpy as np

from sglang_ep.balancing.interfaces import Transfers
from sglang_ep.planning.transfers import SOURCE, TARGET, layer_moves, within_budget


def staging_rows(placed: int, budget: int) -> int:
    """How many arriving experts a rank must have room for: a whole layer's, and on narrow ranks a step's."""
    return max(placed, min(budget, 2 * placed))


class Migration:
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
