"""Start the server's processes on the CPU platform, and name one that is lost."""

import ctypes
import gc
import logging
import multiprocessing.spawn
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.context import ForkProcess, SpawnProcess
from pathlib import Path
from typing import Any

import psutil
import torch.distributed as dist

logger = logging.getLogger(__name__)

_OMP_PAUSE_SOFT = 1
# A process's sockets close a little before it is seen to have ended.
_ENDING_SECONDS = 1.0
_POLL_SECONDS = 0.01


def is_launcher() -> bool:
    """Whether this process is SGLang's own command. Another program's state may not survive a fork."""
    main = sys.modules["__main__"]
    module, script = getattr(main.__spec__, "name", None), Path(getattr(main, "__file__", "")).name
    return multiprocessing.parent_process() is None and (module == "sglang.launch_server" or script == "sglang")


class ForkedIfSafe(ForkProcess):
    """A fork of the launcher, which has already imported all that the server's processes need."""

    # The child must spawn its own children, since it will have threads by then.
    _start_method = "spawn"

    @staticmethod
    def _Popen(process: Any) -> Any:
        if obstacle := _prepare_to_fork():
            logger.info("%s, so its child starts as a new interpreter, which is slower", obstacle)
            return SpawnProcess._Popen(process)
        logger.info("Starting %s in a fork of the launcher", getattr(process._target, "__name__", process.name))
        return ForkProcess._Popen(process)

    def run(self) -> None:
        # The launcher's handler is how a failing child ends the server. A new interpreter would have none.
        signal.signal(signal.SIGQUIT, signal.SIG_DFL)
        super().run()


def _prepare_to_fork() -> str | None:
    """Make this process ready to fork. Returns the reason if a fork would be unsafe, or not what was asked for."""
    if others := [thread.name for thread in threading.enumerate() if thread is not threading.current_thread()]:
        return f"The launcher has other threads ({', '.join(others)})"
    if os.fsdecode(multiprocessing.spawn.get_executable()) != sys.executable:
        return "The interpreter has a wrapper"
    # A child would wait for ever on the threads of an OpenMP pool that it inherited.
    end_pool = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)
    if end_pool is None or end_pool(_OMP_PAUSE_SOFT) != 0:
        return "OpenMP cannot end its threads"
    # Otherwise each child's collector would walk, and so copy, every object that it inherits.
    gc.freeze()
    return None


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
