"""Run a replay in a process of its own, so that its Python never holds the GIL that a serving thread needs."""

import math
import subprocess
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import NamedTuple

import numpy as np

from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.replay.replay import Replay
from sglang_ep.balancing.warm_up import warm_up_for


class Steps(NamedTuple):
    """Some steps of one phase. counts: int32 [steps, sources, layers, experts]. seconds: how long each took."""

    phase: str
    counts: np.ndarray
    seconds: float


class ReplayProcess:
    """A handle to that process, which ends when it is stopped or when this one does."""

    def __init__(self, deployment: Deployment, placement: np.ndarray) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            # Not `multiprocessing`: a fork would copy a CUDA context, and a spawn would import all of SGLang.
            command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
        self._start: tuple[Deployment, np.ndarray] | None = deployment, placement

    def replay(self, steps: Steps, timeout: float) -> tuple[float, float]:
        """Return the mean and the busiest rank's routes, summed over the steps and layers. Raises TimeoutError."""
        start, self._start = self._start, None
        # Sending blocks too, once the pipe is full, so the deadline is kept by ending the process.
        watchdog, started = threading.Timer(timeout, self._process.kill), time.monotonic()
        watchdog.daemon = True
        watchdog.start()
        try:
            self._connection.send((start, steps.phase, steps.counts.shape, steps.seconds))
            # As bytes, since pickling would copy them with the GIL held.
            self._connection.send_bytes(np.ascontiguousarray(steps.counts, np.int32).data.cast("B"))
            return self._connection.recv()
        except (EOFError, OSError) as error:
            if time.monotonic() - started >= timeout:
                raise TimeoutError from error
            raise
        finally:
            watchdog.cancel()

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()


def _serve(connection: Connection) -> None:
    step_seconds = math.inf

    def plan_steps(_: str, seconds: float) -> int:
        return 1 + int(seconds / step_seconds)

    while True:
        start, phase, shape, step_seconds = connection.recv()
        counts = np.frombuffer(connection.recv_bytes(), np.int32).reshape(shape)
        if start:
            deployment, placement = start
            replay = Replay(deployment, placement, plan_steps)
            # Otherwise loading the compiled code would count as the first plans' time.
            warm_up_for(deployment, replay.holdings)
        loads = np.stack([replay.step(step, phase).routes for step in counts])
        connection.send((float(loads.mean(axis=2).sum()), float(loads.max(axis=2).sum())))


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        _serve(Connection(int(sys.argv[1])))
