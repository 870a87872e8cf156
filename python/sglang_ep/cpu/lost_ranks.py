"""Say which rank is behind a broken connection."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch.distributed as dist

# A process's sockets close a little before it is seen to have ended.
_ENDING_SECONDS = 1.0
_POLL_SECONDS = 0.01


@contextmanager
def naming_lost_ranks(node: int) -> Iterator[None]:
    """Turn a broken connection into an error that names the lost rank, or the nodes. Every rank enters this."""
    ranks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, (node, os.getpid()))
    try:
        yield
    except (ConnectionError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "gloo" not in str(error):
            raise
        raise RuntimeError(f"Rank {dist.get_rank()} stops the server: {_cause(ranks, node)}") from error


def _cause(ranks: list[tuple[int, int]], node: int) -> str:
    """Find the rank that has died, and say so. ranks: each rank's node and process id."""
    deadline = time.monotonic() + _ENDING_SECONDS
    while time.monotonic() < deadline:
        for rank, (its_node, pid) in enumerate(ranks):
            if its_node == node and _has_ended(pid):
                return f"rank {rank} (pid {pid}) has died. If it logged no error, look for the OOM killer"
        time.sleep(_POLL_SECONDS)
    if others := sorted({its_node for its_node, _ in ranks} - {node}):
        return f"a rank no longer answers, and none on this node has died. See node {' or '.join(map(str, others))}"
    return "another rank is alive, but no longer answers"


def _has_ended(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True
