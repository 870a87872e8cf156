"""Move tensors between the ranks of a torch.distributed group: over NCCL on a GPU, and gloo on the CPU.

All go as bytes, since not every backend knows FP8.
"""

import itertools
import struct
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from sglang_ep.distributed.pages import HostPages, connect_peers, exchange_blocks

Transfer = tuple[int, torch.Tensor]  # (peer, tensor)


class Transport:
    def __init__(self, group: dist.ProcessGroup, timeout: timedelta | None = None) -> None:
        """Wrap a group. timeout: for a copy between CPUs. On a GPU, NCCL's watchdog has the group's own."""
        if not isinstance(group, dist.ProcessGroup):
            raise ValueError(f"This process is not a member of the expert-parallel group (got {group!r})")
        self._group, self._timeout = group, timeout
        self.rank, self.size = group.rank(), group.size()

    def all_gather(self, values: torch.Tensor) -> torch.Tensor:
        """Gather every rank's values, [n], into [ranks, n] on the same device."""
        gathered = values.new_empty(self.size * len(values))
        dist.all_gather_into_tensor(gathered, values, group=self._group)
        return gathered.view(self.size, -1)

    def all_to_all(
        self, tensors: Sequence[torch.Tensor], sent: list[int], received: list[int] | None = None
    ) -> tuple[list[torch.Tensor], list[int]]:
        """Deal out each matrix's rows, so many to each rank in turn.

        received: the rows that will come from each rank, if that is known. Otherwise the host waits to learn it.
        Returns what arrives, in rank order too, and those numbers.
        """
        if received is None:
            received = self.all_gather(torch.tensor(sent, device=tensors[0].device))[:, self.rank].tolist()
        # Side by side, since a collective costs more than a copy.
        parts = [tensor.view(torch.uint8) for tensor in tensors]
        outgoing = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
        incoming = outgoing.new_empty((sum(received), outgoing.shape[1]))
        dist.all_to_all_single(incoming, outgoing, received, sent, self._group)
        arrived = incoming.split_with_sizes([part.shape[1] for part in parts], dim=1)
        return [part.contiguous().view(like.dtype) for part, like in zip(arrived, tensors, strict=True)], received

    def fence(self, device: torch.device) -> None:
        """Have the device's further work wait until every rank has done its work so far. The host of a GPU goes on."""
        dist.all_reduce(torch.zeros(1, device=device), group=self._group)

    def warm_up(self, device: torch.device) -> int:
        """Exchange a few bytes with every rank, and return the device memory that this took.

        NCCL allocates its buffers for a peer at the first transfer, when the KV cache may have left it no memory.
        """
        peers = [peer for peer in range(self.size) if peer != self.rank]
        sent, received = torch.zeros((2, len(peers), 256), dtype=torch.uint8, device=device)
        sends, receives = list(zip(peers, sent, strict=True)), list(zip(peers, received, strict=True))
        return memory_taken_by(lambda: self.copy(sends, receives), device)

    def copy(self, sends: Sequence[Transfer], receives: Sequence[Transfer]) -> None:
        """Send and receive tensors of any strides. Two peers must list theirs in the same order.

        On a GPU the transfers come after the current stream's work so far, and its further work waits for them.
        """
        targets = [(peer, in_memory_order(tensor)) for peer, tensor in receives]
        buffers = [(peer, target.contiguous()) for peer, target in targets]
        self._exchange([(peer, in_memory_order(tensor).contiguous()) for peer, tensor in sends], buffers)
        for (_, target), (_, buffer) in zip(targets, buffers, strict=True):
            if buffer is not target:
                target.copy_(buffer)

    def _exchange(self, sends: Sequence[Transfer], receives: Sequence[Transfer]) -> None:
        """Transfer contiguous tensors as one batch: NCCL would deadlock if two ranks began by receiving."""
        operations = [
            dist.P2POp(operation, as_bytes(tensor), group=self._group, group_peer=peer)
            for operation, transfers in ((dist.irecv, receives), (dist.isend, sends))
            for peer, tensor in transfers
        ]
        if not operations:
            return
        # With a timeout, NCCL's `wait` would hold the host too.
        timeout = self._timeout if operations[0].tensor.is_cpu else None
        peers = waiting_for = [operation.group_peer for operation in operations]
        try:
            works = dist.batch_isend_irecv(operations)
            for index, work in enumerate(works):
                # NCCL gives one handle for the whole batch.
                waiting_for = [peers[index]] if len(works) == len(peers) else peers
                work.wait(timeout) if timeout else work.wait()
        except RuntimeError as error:
            names = " or ".join(map(str, sorted(set(waiting_for))))
            within = f" within {timeout.total_seconds():g} s" if timeout else ""
            raise RuntimeError(
                f"rank {self.rank} could not exchange an expert with rank {names}{within}: {error}"
            ) from error


def memory_taken_by(action: Callable[[], None], device: torch.device) -> int:
    """Run the work, and return the bytes of a GPU that it took. NCCL's are not in torch's own count."""
    before = _free_bytes(device)
    action()
    return max(before - _free_bytes(device), 0)


def _free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    torch.cuda.synchronize(device)
    return int(torch.cuda.mem_get_info(device)[0])


def in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """Permute the dimensions by falling stride. A transposed weight is then contiguous, and is sent with no copy."""
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True))


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_contiguous():
        raise ValueError(f"Only contiguous tensors can be exchanged, not one with strides {tensor.stride()}")
    # `view(-1)` would keep the stride of a lone element, which may be anything.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


# Carry tokens between CPU ranks on one host through shared pages.
#
# A gloo collective passes through two more threads, which have to share the rank's cores, and copies its bytes through
# TCP. Three of them in each layer take much of a decode step.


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
