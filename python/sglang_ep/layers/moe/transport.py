"""Move tensors between the ranks of a torch.distributed group.

Everything is point to point. On gloo that skips the hop to a worker thread, which is half of a small
collective's time, and a rank's own share never touches a socket.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
import torch.distributed as dist

Transfer = tuple[int, torch.Tensor]


class Transport:
    def __init__(self, group: dist.ProcessGroup) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise ValueError(f"This process is not a member of the expert-parallel group (got {group!r})")
        self._group = group
        self.rank = group.rank()
        self.size = group.size()
        self._peers = [rank for rank in range(self.size) if rank != self.rank]

    def exchange(self, sends: Iterable[Transfer], receives: Iterable[Transfer]) -> None:
        """Send and receive (peer, contiguous tensor) pairs. Two peers must list theirs in the same order."""
        pending = [self._group.recv([tensor], peer, 0) for peer, tensor in receives if tensor.numel()]
        pending += [self._group.send([tensor], peer, 0) for peer, tensor in sends if tensor.numel()]
        for work in pending:
            work.wait()

    def all_gather(self, values: np.ndarray) -> np.ndarray:
        """values: [n]. Returns every rank's, [ranks, n]."""
        return self.transpose(np.tile(values, (self.size, 1)))

    def transpose(self, outgoing: np.ndarray) -> np.ndarray:
        """outgoing: [ranks, n], a row for each rank. Returns the rows that they had for this one."""
        incoming = outgoing.copy()
        self.exchange(
            ((peer, torch.from_numpy(outgoing[peer])) for peer in self._peers),
            ((peer, torch.from_numpy(incoming[peer])) for peer in self._peers),
        )
        return incoming

    def all_to_all(
        self, tensors: Sequence[torch.Tensor], send_sizes: list[int], receive_sizes: list[int]
    ) -> list[torch.Tensor]:
        """Deal out each tensor's rows, which are in rank order. Returns what arrives, in rank order too."""
        arrived = [tensor.new_empty((sum(receive_sizes), *tensor.shape[1:])) for tensor in tensors]
        sends, receives = [], []
        for source, target in zip(tensors, arrived, strict=True):
            outgoing, incoming = source.split_with_sizes(send_sizes), target.split_with_sizes(receive_sizes)
            incoming[self.rank].copy_(outgoing[self.rank])
            sends += [(peer, outgoing[peer]) for peer in self._peers]
            receives += [(peer, incoming[peer]) for peer in self._peers]
        self.exchange(sends, receives)
        return arrived
