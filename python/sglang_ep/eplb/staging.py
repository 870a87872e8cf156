"""Move experts between ranks, through memory that is reserved once."""

from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import NamedTuple

import torch

from sglang_ep.layers.moe.transport import Transport, in_memory_order

_ALIGNMENT = 256


class Move(NamedTuple):
    """Rows are a rank's own: from 0 to its number of slots."""

    source: int
    source_row: int
    target: int
    target_row: int


class Staging:
    """Holds one layer's arriving experts until all are there, so that the layer can go on serving meanwhile."""

    def __init__(self, transport: Transport, timeout: timedelta) -> None:
        self._transport, self._timeout = transport, timeout
        self._memory = torch.empty(0, dtype=torch.uint8)
        self.rank, self.ranks = transport.rank, transport.size

    @property
    def nbytes(self) -> int:
        return self._memory.nbytes

    def reserve(self, layers: Iterable[Sequence[torch.Tensor]]) -> None:
        """layers: each one's per-expert tensors, [slots, ...]. It grows only if their dtype has."""
        for tensors in layers:
            if (size := sum(len(tensor) * _padded(tensor[0].nbytes) for tensor in tensors)) > self.nbytes:
                self._memory = torch.zeros(size, dtype=torch.uint8, device=tensors[0].device)

    def fetch(self, tensors: Sequence[torch.Tensor], moves: Sequence[Move]) -> None:
        """Every rank calls this with the same moves, and so sends and receives match. Returns once they are done."""
        sends, receives = [], []
        for move in moves:
            for index, tensor in enumerate(tensors):
                if move.source == move.target == self.rank:
                    self._row(tensors, index, move.target_row).copy_(in_memory_order(tensor[move.source_row]))
                elif move.source == self.rank:
                    sends.append((move.target, tensor[move.source_row]))
                elif move.target == self.rank:
                    receives.append((move.source, self._row(tensors, index, move.target_row)))
        self._transport.copy(sends, receives, self._timeout)

    def commit(self, tensors: Sequence[torch.Tensor], moves: Sequence[Move]) -> None:
        """Write what has arrived over the slots that it is for."""
        for move in moves:
            if move.target == self.rank:
                for index, tensor in enumerate(tensors):
                    in_memory_order(tensor[move.target_row]).copy_(self._row(tensors, index, move.target_row))

    def _row(self, tensors: Sequence[torch.Tensor], index: int, row: int) -> torch.Tensor:
        """Where one row of one of the tensors is staged, in that tensor's memory order."""
        sizes, like = [_padded(tensor[0].nbytes) for tensor in tensors], in_memory_order(tensors[index][0])
        start = row * sum(sizes) + sum(sizes[:index])
        return self._memory[start : start + like.nbytes].view(like.dtype).view(like.shape)


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
