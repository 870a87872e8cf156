"""Carry out a new placement a few moves a step, one layer after another."""

from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from sglang_ep.eplb.staging import Move, Staging

Weights = Mapping[int, Sequence[torch.Tensor]]  # each MoE layer's per-expert tensors, [slots on this rank, ...]
Switch = Callable[[int, np.ndarray], None]  # (layer, its placement)


def layer_moves(old: np.ndarray, new: np.ndarray, ranks: int, nodes: int) -> list[Move]:
    """old, new: [slots]. Each expert comes from its nearest holder, and the list goes round the ranks."""
    width, node_size = len(old) // ranks, ranks // nodes
    sent: Counter[int] = Counter()
    received: Counter[int] = Counter()
    moves = []
    for slot in np.flatnonzero(old != new).tolist():
        target, row = divmod(slot, width)
        holders = (divmod(held, width) for held in np.flatnonzero(old == new[slot]).tolist())
        *_, source, source_row = min(
            (rank != target, rank // node_size != target // node_size, sent[rank], rank, own) for rank, own in holders
        )
        moves.append((received[target], Move(source, source_row, target, row)))
        sent[source] += 1
        received[target] += 1
    return [move for _, move in sorted(moves)]


class Migration:
    """Every rank makes the same calls, so a layer switches on all of them between the same two steps."""

    def __init__(self, staging: Staging, old: np.ndarray, new: np.ndarray, nodes: int, switch: Switch) -> None:
        """old, new: [layers, slots]."""
        self._staging, self._old, self._new, self._nodes, self._switch = staging, old, new, nodes, switch
        self._layers = deque(np.flatnonzero((old != new).any(axis=1)).tolist())
        self._moves: list[Move] = []
        self._fetched = 0
        self.nbytes = 0

    @property
    def done(self) -> bool:
        return not self._layers

    def restart_layer(self) -> None:
        """The weights have been updated, so what is staged is out of date."""
        self._fetched = 0

    def advance(self, weights: Weights, max_moves: int, max_layers: int | None = None) -> int:
        """Returns the moves between ranks that took effect."""
        moved = 0
        for _ in range(min(len(self._layers), max_layers or max_moves)):
            layer = self._layers[0]
            self._moves = self._moves or layer_moves(
                self._old[layer], self._new[layer], self._staging.ranks, self._nodes
            )
            batch = self._moves[self._fetched : self._fetched + max_moves]
            self._staging.fetch(weights[layer], batch)
            self._fetched, max_moves = self._fetched + len(batch), max_moves - len(batch)
            if self._fetched < len(self._moves):
                break
            self._staging.commit(weights[layer], self._moves)
            self._switch(layer, self._new[layer])
            between_ranks = sum(move.source != move.target for move in self._moves)
            moved += between_ranks
            self.nbytes += between_ranks * sum(tensor[0].nbytes for tensor in weights[layer])
            self._moves, self._fetched = [], 0
            self._layers.popleft()
        return moved
