"""A network namespace that has only loopback. Mooncake listens on every interface, and takes no password."""

import ctypes
import fcntl
import os
import socket
import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from devtools.forks import CONTEXT

_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


@dataclass(frozen=True)
class Network:
    """keeper: the id of the process that holds the namespace open."""

    keeper: int
    _listeners: Connection

    def expose(self, port: int) -> None:
        """Make the namespace's 127.0.0.1:port answer at the same address outside it."""
        with socket.create_server(("127.0.0.1", port)) as listener:
            self._listeners.send(listener)


@contextmanager
def private_network() -> Iterator[Network | None]:
    """None, with a warning, where this user may not make one."""
    ours, theirs = CONTEXT.Pipe()
    keeper = CONTEXT.Process(target=_keep, args=(theirs,))
    keeper.start()
    theirs.close()
    try:
        if refusal := ours.recv():
            warnings.warn(f"No network namespace ({refusal}): other hosts can reach Mooncake's ports", stacklevel=3)
        yield None if refusal else Network(keeper.pid, ours)
    finally:
        keeper.kill()
        keeper.join()


def enter(keeper: int) -> None:
    """In a process that has one thread."""
    for kind in ("user", "net"):
        with open(f"/proc/{keeper}/ns/{kind}") as namespace:
            if not os.path.samefile(namespace.name, f"/proc/self/ns/{kind}"):
                _call("setns", namespace.fileno(), 0)


def _keep(parent: Connection) -> None:
    try:
        _unshare()
        with socket.socket() as handle:
            fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    except OSError as error:
        parent.send(str(error))
        return
    parent.send(None)
    with suppress(EOFError):
        while True:
            threading.Thread(target=_accept, args=(parent.recv(),), daemon=True).start()


def _unshare() -> None:
    user, group = os.geteuid(), os.getegid()
    try:
        _call("unshare", _CLONE_NEWNET)
    except PermissionError:
        _call("unshare", _CLONE_NEWUSER | _CLONE_NEWNET)
        for name, text in {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}.items():
            Path("/proc/self", name).write_text(text)


def _call(name: str, *args: int) -> None:
    """Python 3.11's `os` has neither call."""
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*args):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def _accept(listener: socket.socket) -> None:
    """A socket stays in the namespace that it was made in, so this one listens outside."""
    while True:
        threading.Thread(target=_relay, args=(listener.accept()[0],), daemon=True).start()


def _relay(outer: socket.socket) -> None:
    with outer, suppress(OSError), socket.create_connection(outer.getsockname()) as inner:
        replies = threading.Thread(target=_pump, args=(inner, outer), daemon=True)
        replies.start()
        _pump(outer, inner)
        replies.join()


def _pump(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(2**16):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)
