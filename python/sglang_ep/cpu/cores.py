"""Share this host's cores between its ranks."""

import ctypes
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from sglang_ep.kernels.cpu.threads import use_threads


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
    for thread in own_threads():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cores)
    use_threads(threads)
    _forbid_nested_threads()


def _forbid_nested_threads() -> None:
    """Numba enables OpenMP nesting. Each small matmul in torch's attention would then start threads, which is slow."""
    if limit_levels := getattr(ctypes.CDLL(None), "omp_set_max_active_levels", None):
        limit_levels(1)


def own_threads() -> list[Path]:
    return list(Path("/proc/self/task").iterdir())


def _cpu_quota() -> float:
    """How many cores' worth of time a container allows, which may be far fewer than it shows."""
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
    except OSError:
        return math.inf
    return math.inf if quota == "max" else int(quota) / int(period)
