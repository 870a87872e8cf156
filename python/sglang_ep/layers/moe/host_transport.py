"""Move tensors between ranks on one host over Unix sockets, from the calling thread.

gloo hands every message to its socket thread and back, and on a rank with one core those switches cost more than the
message. The kernel orders the bytes and reports a dead peer, which shared memory would not.
"""

import functools
import os
import secrets
import select
import socket
import struct
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from sglang_ep.layers.moe.transport import Transfer, Transport, as_bytes

_LENGTH = struct.Struct("q")
_CREDENTIALS = struct.Struct("iII")
_BUFFERS_PER_CALL = os.sysconf("SC_IOV_MAX")


class LostPeerError(RuntimeError):
    """The other rank has closed its socket, or does not answer."""


class HostTransport(Transport):
    def __init__(self, group: dist.ProcessGroup, timeout: float | None = None) -> None:
        """Every rank of the group calls this together.

        timeout: the seconds that an exchange may stand still; gloo's default if None.
        """
        super().__init__(group)
        self.timeout = timeout or dist.default_pg_timeout.total_seconds()
        self._sockets = _connect(group, self.timeout)

    def all_gather(self, values: torch.Tensor) -> torch.Tensor:
        gathered = values.repeat(self.size, 1)
        self.exchange([(peer, values) for peer in self._sockets], [(peer, gathered[peer]) for peer in self._sockets])
        return gathered

    def all_to_all(self, tensors: Sequence[torch.Tensor], sent: list[int], received: list[int]) -> list[torch.Tensor]:
        arrived = [tensor.new_empty((sum(received), tensor.shape[1])) for tensor in tensors]
        sends, receives = [], []
        for source, target in zip(tensors, arrived, strict=True):
            outgoing, incoming = source.split_with_sizes(sent), target.split_with_sizes(received)
            incoming[self.rank].copy_(outgoing[self.rank])
            sends += [(peer, outgoing[peer]) for peer in self._sockets]
            receives += [(peer, incoming[peer]) for peer in self._sockets]
        self.exchange(sends, receives)
        return arrived

    def exchange(
        self, sends: Sequence[Transfer], receives: Sequence[Transfer], timeout: timedelta | None = None
    ) -> None:
        pending = [
            kind(peer, self._sockets[peer], buffers)
            for kind, transfers in ((_Outgoing, sends), (_Incoming, receives))
            for peer, buffers in _buffers_by_peer(transfers).items()
        ]
        while pending := [message for message in pending if not message.advance()]:
            self._wait_for_any(pending, timeout.total_seconds() if timeout else self.timeout)

    def _wait_for_any(self, messages: Sequence["_Message"], seconds: float) -> None:
        events: dict[socket.socket, int] = {}
        for message in messages:
            events[message.link] = events.get(message.link, 0) | message.ready_event
        poller = select.poll()
        for link, mask in events.items():
            poller.register(link, mask)
        if not poller.poll(1000 * seconds):
            peers = sorted({message.peer for message in messages})
            raise LostPeerError(f"Ranks {peers} of the expert-parallel group did not answer in {seconds:g} s")


@functools.cache
def host_transport(group: dist.ProcessGroup, timeout: float | None = None) -> HostTransport:
    """One for all layers, which would otherwise each hold a socket to every rank."""
    return HostTransport(group, timeout)


class _Message:
    """All that one exchange moves one way between two ranks: its length in bytes, and then the buffers."""

    ready_event: int

    def __init__(self, peer: int, link: socket.socket, buffers: list[memoryview]) -> None:
        self.peer, self.link = peer, link
        self._length = sum(map(len, buffers))
        self._header = bytearray(_LENGTH.pack(self._length))
        self._left = [memoryview(self._header), *buffers]

    def advance(self) -> bool:
        """Move what the socket takes or has at once. Returns whether that was the last of it."""
        try:
            moved = self._move(self._left[:_BUFFERS_PER_CALL])
        except BlockingIOError:
            return False
        except ConnectionError:
            moved = 0
        if not moved:
            raise LostPeerError(f"Rank {self.peer} of the expert-parallel group has closed its socket")
        while self._left and moved >= len(self._left[0]):
            moved -= len(self._left.pop(0))
        if moved:
            self._left[0] = self._left[0][moved:]
        return not self._left

    def _move(self, buffers: list[memoryview]) -> int:
        raise NotImplementedError


class _Outgoing(_Message):
    ready_event = select.POLLOUT

    def _move(self, buffers: list[memoryview]) -> int:
        return self.link.sendmsg(buffers, (), socket.MSG_NOSIGNAL)


class _Incoming(_Message):
    ready_event = select.POLLIN

    def _move(self, buffers: list[memoryview]) -> int:
        moved = self.link.recvmsg_into(buffers)[0]
        (sent,) = _LENGTH.unpack(self._header)
        if sent != self._length:
            raise RuntimeError(f"The ranks are out of step: rank {self.peer} sent {sent} bytes, not {self._length}")
        return moved


def _buffers_by_peer(transfers: Sequence[Transfer]) -> dict[int, list[memoryview]]:
    buffers: dict[int, list[memoryview]] = {}
    for peer, tensor in transfers:
        if tensor.numel():
            buffers.setdefault(peer, []).append(as_bytes(tensor).numpy().data)
    return buffers


def _connect(group: dist.ProcessGroup, timeout: float) -> dict[int, socket.socket]:
    """A non-blocking socket to each other rank. The names are abstract, so no file is left behind."""
    rank, links = group.rank(), {}
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"\0sglang-ep-{secrets.token_hex(16)}")
        listener.listen(group.size())
        listener.settimeout(timeout)
        ranks: list[Any] = [None] * group.size()
        dist.all_gather_object(ranks, (listener.getsockname(), os.getpid()), group)
        for peer, (address, _) in enumerate(ranks[:rank]):
            links[peer] = socket.socket(socket.AF_UNIX)
            links[peer].connect(address)
        # Any process may connect to an abstract name, so a caller is known by the id that the kernel gives for it.
        awaited = {pid: peer for peer, (_, pid) in enumerate(ranks) if peer > rank}
        while awaited:
            link, _ = listener.accept()
            pid, *_ = _CREDENTIALS.unpack(link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
            if pid in awaited:
                links[awaited.pop(pid)] = link
            else:
                link.close()
    for link in links.values():
        link.setblocking(False)
    return links
