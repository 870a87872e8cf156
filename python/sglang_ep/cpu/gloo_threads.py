"""Keep gloo's socket threads, one for each process group, from interrupting the thread that runs the model."""

import ctypes
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sglang_ep.cpu.cores import own_threads

logger = logging.getLogger(__name__)

_PR_SET_TIMERSLACK, _PR_GET_TIMERSLACK = 29, 30
# Connecting a group waits for one such timeout, so more would slow the start.
_SLACK_NANOSECONDS = 40_000_000


@contextmanager
def calm_gloo_threads() -> Iterator[None]:
    """Keep the socket threads of process groups that are made within the block from interrupting the model."""
    with _late_timeouts():
        yield
    _forbid_preemption()


def socket_threads() -> set[int]:
    found = set()
    for thread in own_threads():
        with suppress(FileNotFoundError, ProcessLookupError):
            if (thread / "comm").read_text().strip() == "gloo_tcp_loop":
                found.add(int(thread.name))
    return found


@contextmanager
def _late_timeouts() -> Iterator[None]:
    """Raise the timer slack, since each of a rank's 17 or so idle socket threads wakes every 10 ms.

    Messages are not delayed. Setting another thread's slack needs privileges, so the new threads inherit ours.
    """
    prctl = ctypes.CDLL(None).prctl
    before = prctl(_PR_GET_TIMERSLACK)
    prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(_SLACK_NANOSECONDS))
    try:
        yield
    finally:
        prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(before))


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
