"""Share this host's cores between its ranks, and their threads."""

import ctypes
import logging
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from sglang_ep.kernels.cpu.threads import use_threads

logger = logging.getLogger(__name__)

_PR_SET_TIMERSLACK, _PR_GET_TIMERSLACK = 29, 30
# Connecting a group waits for one such timeout, so more would slow the start.
_SLACK_NANOSECONDS = 40_000_000


def share_of(cores: Sequence[int], rank: int, ranks: int) -> list[int]:
    """An equal run of cores for each rank, since all wait for the slowest. With too few, ranks share them."""
    each = len(cores) // ranks
    return list(cores[rank * each : (rank + 1) * each]) if each else list(cores)


def parse_cores(text: str) -> list[int]:
    """Parse a list of cores, such as `0-3,8`."""
    try:
        spans = [[int(end) for end in part.split("-")] for part in text.split(",")]
    except ValueError:
        raise ValueError(f"{text!r} is not a list of cores such as 0-3,8") from None
    return [core for span in spans for core in range(span[0], span[-1] + 1)]


def take_share(rank: int, ranks: int) -> list[int]:
    """Pin this process to its share of the cores that it may use. Returns them."""
    allowed = sorted(os.sched_getaffinity(0))
    cores = share_of(allowed, rank, ranks)
    pin(cores, threads=max(int(min(len(allowed), _cpu_quota())) // ranks, 1))
    return cores


def pin(cores: Sequence[int], threads: int) -> None:
    for thread in _own_threads():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cores)
    use_threads(threads)
    _forbid_nested_threads()


def _forbid_nested_threads() -> None:
    """Numba enables OpenMP nesting. Each small matmul in torch's attention would then start threads, which is slow."""
    if limit_levels := getattr(ctypes.CDLL(None), "omp_set_max_active_levels", None):
        limit_levels(1)


def _own_threads() -> list[Path]:
    return list(Path("/proc/self/task").iterdir())


def _cpu_quota() -> float:
    """How many cores' worth of time a container allows, which may be far fewer than it shows."""
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
    except OSError:
        return math.inf
    return math.inf if quota == "max" else int(quota) / int(period)


def socket_threads() -> set[int]:
    found = set()
    for thread in _own_threads():
        with suppress(FileNotFoundError, ProcessLookupError):
            if (thread / "comm").read_text().strip() == "gloo_tcp_loop":
                found.add(int(thread.name))
    return found


@contextmanager
def calm_gloo_threads() -> Iterator[None]:
    """Keep the socket threads of process groups that are made within the block from interrupting the model.

    Each of a rank's 17 or so idle ones wakes every 10 ms, so their timer slack is raised. Messages are not delayed.
    Setting another thread's slack needs privileges, so the new threads inherit ours.
    """
    prctl = ctypes.CDLL(None).prctl
    before = prctl(_PR_GET_TIMERSLACK)
    prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(_SLACK_NANOSECONDS))
    try:
        yield
    finally:
        prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(before))
    _forbid_preemption()


def _forbid_preemption() -> None:
    """A socket thread that preempts the thread that woke it spins, for its time slice, on a lock that the other holds.

    When a rank has no core to spare, a small message then takes milliseconds.
    """
    try:
        for thread in socket_threads():
            with suppress(ProcessLookupError):
                os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))
    except OSError as error:
        logger.warning("This host does not allow SCHED_BATCH (%s), so messages between ranks may be slow", error)
