"""Move experts between ranks, through memory that is reserved once."""

from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

_ALIGNMENT = 256


class Move(NamedTuple):
    """Rows are a rank's own: from 0 to its number of slots."""

    source: int
    source_row: int
    target: int
    target_row: int


class Staging:
    """Holds one layer's arriving experts until all are there, so that the layer can go on serving meanwhile."""

    def __init__(self, group: dist.ProcessGroup, timeout: timedelta) -> None:
        self._group, self._timeout = group, timeout
        self._memory = torch.empty(0, dtype=torch.uint8)
        self.rank, self.ranks = group.rank(), group.size()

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
        operations = []
        for move in moves:
            for index, tensor in enumerate(tensors):
                if move.source == move.target == self.rank:
                    self._row(tensors, index, move.target_row).copy_(_bytes(tensor[move.source_row]))
                elif move.source == self.rank:
                    row = _bytes(tensor[move.source_row])
                    operations.append(dist.P2POp(dist.isend, row, group=self._group, group_peer=move.target))
                elif move.target == self.rank:
                    row = self._row(tensors, index, move.target_row)
                    operations.append(dist.P2POp(dist.irecv, row, group=self._group, group_peer=move.source))
        peers = [operation.group_peer for operation in operations]
        waiting_for = peers
        try:
            works = dist.batch_isend_irecv(operations) if operations else []
            for index, work in enumerate(works):
                # NCCL gives one handle for the whole batch.
                waiting_for = [peers[index]] if len(works) == len(peers) else peers
                work.wait(self._timeout)
        except RuntimeError as error:
            names = " or ".join(map(str, sorted(set(waiting_for))))
            raise RuntimeError(
                f"EPLB: rank {self.rank} could not exchange an expert with rank {names} "
                f"within {self._timeout.total_seconds():g} s: {error}"
            ) from error

    def commit(self, tensors: Sequence[torch.Tensor], moves: Sequence[Move]) -> None:
        """Write what has arrived over the slots that it is for."""
        for move in moves:
            if move.target == self.rank:
                for index, tensor in enumerate(tensors):
                    row = _in_memory_order(tensor[move.target_row])
                    row.copy_(self._row(tensors, index, move.target_row).view(row.dtype).view(row.shape))

    def _row(self, tensors: Sequence[torch.Tensor], index: int, row: int) -> torch.Tensor:
        sizes = [_padded(tensor[0].nbytes) for tensor in tensors]
        start = row * sum(sizes) + sum(sizes[:index])
        return self._memory[start : start + tensors[index][0].nbytes]


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _in_memory_order(row: torch.Tensor) -> torch.Tensor:
    """A transposed weight is contiguous this way, and is sent with no copy."""
    return row.permute(sorted(range(row.ndim), key=row.stride().__getitem__, reverse=True))


def _bytes(row: torch.Tensor) -> torch.Tensor:
    return _in_memory_order(row).contiguous().view(-1).view(torch.uint8)
