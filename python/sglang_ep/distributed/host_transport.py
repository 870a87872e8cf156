"""Carry tokens between CPU ranks on one host through shared pages.

A gloo collective passes through two more threads, which have to share the rank's cores, and copies its bytes through
TCP. Three of them in each layer take much of a decode step.
"""

import itertools
import struct
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from sglang_ep.distributed.pages import HostPages
from sglang_ep.distributed.peers import connect_peers, exchange_blocks
from sglang_ep.distributed.transport import Transport

# Only the pages that are written take memory.
_OUTBOX_BYTES = 2**34
# What a rank tells a peer: the first row that is for it, and how many there are.
_NOTICE = struct.Struct("qq")


class HostTransport(Transport):
    """A `Transport` whose all-to-all has each rank write its rows once, and the others read their parts in place.

    A rank writes its two outboxes in turn. It returns to one only after every peer's next notice, and a peer sends
    that after it has read.
    """

    def __init__(self, group: dist.ProcessGroup, timeout: timedelta | None = None) -> None:
        """Connect the ranks, which all call this. timeout: for a peer's notice."""
        super().__init__(group, timeout)
        pages, self._peers = HostPages(), connect_peers(group, self.size)
        blocks = [pages.create(_OUTBOX_BYTES, "tokens") for _ in range(2)]
        mapped = {rank: mappings for rank, (mappings, _) in exchange_blocks(pages, blocks, None, self._peers).items()}
        mapped[self.rank] = [pages.map([block], writable=True) for block in blocks]
        self._outboxes = itertools.cycle(
            [[pages.tensor(mapped[rank][turn]) for rank in range(self.size)] for turn in (0, 1)]
        )

    def all_to_all(
        self, tensors: Sequence[torch.Tensor], sent: list[int], received: list[int] | None = None
    ) -> tuple[list[torch.Tensor], list[int]]:
        outboxes, parts = next(self._outboxes), [tensor.view(torch.uint8) for tensor in tensors]
        widths, starts = [part.shape[1] for part in parts], [0, *itertools.accumulate(sent)]

        def rows(rank: int, first: int, count: int) -> torch.Tensor:
            return outboxes[rank][first * sum(widths) : (first + count) * sum(widths)].view(count, sum(widths))

        torch.cat(parts, dim=1, out=rows(self.rank, 0, starts[-1]))
        notices = self._swap(list(zip(starts, sent, strict=False)))
        theirs = [rows(rank, *notice).split_with_sizes(widths, dim=1) for rank, notice in enumerate(notices)]
        arrived = [
            torch.cat(each).view(like.dtype) for each, like in zip(zip(*theirs, strict=True), tensors, strict=True)
        ]
        return arrived, [count for _, count in notices]

    def _swap(self, notices: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """Send each peer its notice, and wait for each one's."""
        try:
            for rank, peer in self._peers.items():
                peer.send_bytes(_NOTICE.pack(*notices[rank]))
            for rank, peer in self._peers.items():
                if self._timeout and not peer.poll(self._timeout.total_seconds()):
                    raise TimeoutError(f"no answer within {self._timeout.total_seconds():g} s")
                notices[rank] = _NOTICE.unpack(peer.recv_bytes())
        except (EOFError, OSError) as error:
            raise ConnectionError(f"rank {self.rank} could not exchange tokens with rank {rank} ({error!r})") from error
        return notices
