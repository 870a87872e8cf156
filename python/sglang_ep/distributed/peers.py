"""Hand blocks of pages to the other processes on this host."""

import os
import secrets
from collections.abc import Sequence
from multiprocessing.connection import Client, Listener
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any, TypeVar

import torch.distributed as dist

from sglang_ep.distributed.pages import Block, Mapping, Pages

Note = TypeVar("Note")


def map_peers(
    pages: Pages, blocks: Sequence[Block], note: Note, group: dist.ProcessGroup, node_size: int
) -> dict[int, tuple[list[Mapping], Note]]:
    """Let each rank read the blocks of the others in its node. Every rank of the group calls this, and waits.

    note: goes with this rank's blocks. Returns each peer's blocks and note, by its rank.
    """
    rank, peers, key = group.rank(), {}, secrets.token_bytes(32)
    first = rank // node_size * node_size
    # A descriptor can cross only a Unix socket. This one has no file, and gives nothing to a process without the key.
    with Listener(f"\0sglang-ep-{secrets.token_hex(8)}", "AF_UNIX", node_size, key) as listener:
        sockets: list[Any] = [None] * group.size()
        dist.all_gather_object(sockets, (listener.address, key), group)
        for owner in range(first, first + node_size):
            if owner != rank:
                peers[owner] = _receive(pages, *sockets[owner])
                continue
            for _ in range(node_size - 1):
                _send(pages, blocks, note, listener)
    return peers


def _send(pages: Pages, blocks: Sequence[Block], note: object, listener: Listener) -> None:
    with listener.accept() as connection:
        connection.send(([block.nbytes for block in blocks], note))
        for block in blocks:
            descriptor = pages.export(block)
            send_handle(connection, descriptor, None)
            os.close(descriptor)


def _receive(pages: Pages, address: str, key: bytes) -> tuple[list[Mapping], Any]:
    with Client(address, "AF_UNIX", key) as connection:
        sizes, note = connection.recv()
        return [pages.map([pages.open(recv_handle(connection), size)], writable=False) for size in sizes], note
