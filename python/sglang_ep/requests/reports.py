"""Carry the ranks' latest rows from the first rank, which has them all, to the DP controller on the same host."""

import zlib
from contextlib import suppress
from pathlib import Path
from tempfile import gettempdir

import numpy as np
import zmq

from sglang_ep.requests.exchange import WIDTH


def key_of(request_id: str | None) -> int:
    """Return a number by which a rank and the controller can name a request."""
    return zlib.crc32(str(request_id).encode(errors="replace"))


class Reports:
    """One end. Only the latest report is kept, and neither end ever waits. instance: SGLang's id of this launch."""

    def __init__(self, instance: str, *, receives: bool) -> None:
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PULL if receives else zmq.PUSH)
        self._socket.setsockopt(zmq.CONFLATE, 1)
        self._socket.setsockopt(zmq.LINGER, 0)
        self._sent = b""
        address = f"ipc://{Path(gettempdir(), f'sglang-ep-{instance}')}"
        self._socket.bind(address) if receives else self._socket.connect(address)

    def send(self, rows: np.ndarray) -> None:
        """An idle server gathers the same rows over and over, and those are sent once."""
        if (report := rows.tobytes()) != self._sent:
            with suppress(zmq.Again):
                self._socket.send(report, zmq.NOBLOCK)
                self._sent = report

    def receive(self) -> np.ndarray | None:
        """Return the rows, [ranks, WIDTH], or None if there are no new ones."""
        with suppress(zmq.Again):
            return np.frombuffer(self._socket.recv(zmq.NOBLOCK)).reshape(-1, WIDTH)
        return None
