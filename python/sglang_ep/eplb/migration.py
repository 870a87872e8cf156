"""Carry out a new placement a few moves a step, one layer after another."""

from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from itertools import starmap

import numpy as np
import torch

from sglang_ep.eplb.staging import Move, Staging
from sglang_ep.planning.copy_sources import copy_sources

Weights = Mapping[int, Sequence[torch.Tensor]]  # each MoE layer's per-expert tensors, [slots on this rank, ...]
Switch = Callable[[int, np.ndarray], None]  # (layer, its placement)


def layer_moves(old: np.ndarray, new: np.ndarray, ranks: int, nodes: int) -> list[Move]:
    """old, new: [slots]. Each expert comes from its nearest holder, and the list goes round the ranks."""
    resident, wanted = (np.array(slots, np.int64).reshape(ranks, -1) for slots in (old, np.where(old != new, new, -1)))
    received: Counter[int] = Counter()
    moves = []
    for move in starmap(Move, copy_sources(resident, wanted, ranks // nodes).tolist()):
        moves.append((received[move.target], move))
        received[move.target] += 1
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
    def layers_left(self) -> int:
        return len(self._layers)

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
