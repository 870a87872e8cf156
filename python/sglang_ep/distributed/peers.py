"""Connect the ranks on one host, and let them map one another's pages."""

import os
import secrets
from collections.abc import Sequence
from multiprocessing.connection import Client, Connection, Listener
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any, TypeVar

import torch.distributed as dist

from sglang_ep.distributed.pages import Block, Mapping, Pages

Note = TypeVar("Note")


class Peers(dict[int, Connection]):
    """A Unix socket to each other rank of the node, by its rank. rank: this one's."""

    rank: int


def connect_peers(group: dist.ProcessGroup, node_size: int) -> Peers:
    """Open a socket between every two ranks of a node. Every rank of the group calls this, and waits."""
    peers, key = Peers(), secrets.token_bytes(32)
    peers.rank, first = group.rank(), group.rank() // node_size * node_size
    # The socket has no file, and admits no process that lacks the key.
    with Listener(f"\0sglang-ep-{secrets.token_hex(8)}", "AF_UNIX", node_size, key) as listener:
        sockets: list[Any] = [None] * group.size()
        dist.all_gather_object(sockets, (listener.address, key), group)
        for lower in range(first, peers.rank):
            address, their_key = sockets[lower]
            peers[lower] = Client(address, "AF_UNIX", their_key)
            peers[lower].send(peers.rank)
        for _ in range(peers.rank + 1, first + node_size):
            higher = listener.accept()
            peers[higher.recv()] = higher
    return peers


def exchange_blocks(
    pages: Pages, blocks: Sequence[Block], note: Note, peers: Peers
) -> dict[int, tuple[list[Mapping], Note]]:
    """Let each peer read these blocks, and map the peers'. All ranks of the node call this, and wait.

    note: goes with this rank's blocks. Returns each peer's blocks and note, by its rank.
    """
    theirs = {}
    # One rank sends at a time, so that no two wait for each other to read.
    for owner in sorted([*peers, peers.rank]):
        if owner in peers:
            sizes, their_note = peers[owner].recv()
            mapped = [pages.map([pages.open(recv_handle(peers[owner]), size)], writable=False) for size in sizes]
            theirs[owner] = mapped, their_note
            continue
        for peer in peers.values():
            peer.send(([block.nbytes for block in blocks], note))
            for block in blocks:
                send_handle(peer, descriptor := pages.export(block), None)
                os.close(descriptor)
    return theirs
