"""Start `python -m sglang.launch_server` on loopback and talk to it: for the demo, the tests and the benchmarks."""

import multiprocessing
import os
import random
import runpy
import signal
import socket
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import requests

from devtools.forks import CONTEXT

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
DP_ATTENTION = ("--tp", "2", "--dp", "2", "--enable-dp-attention")
MOONEP_WITH_EPLB = (
    *DP_ATTENTION,
    "--moe-a2a-backend",
    "moonep",
    "--enable-eplb",
    "--ep-num-redundant-experts",
    "4",
)

# Without these, SGLang and gloo look for an address that other hosts could reach.
LOOPBACK = {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}

_LAUNCHER = "sglang.launch_server"
_START_TIMEOUT = 900
_REQUEST_TIMEOUT = 900


@dataclass(frozen=True)
class Server:
    url: str
    folder: Path  # holds the log and the recorder's dumps, until the server stops

    @property
    def log(self) -> str:
        return (self.folder / "server.log").read_text(errors="replace")

    def get(self, route: str) -> Any:
        return self._checked(requests.get(self.url + route, timeout=_REQUEST_TIMEOUT)).json()

    def post(self, route: str, **body: Any) -> Any:
        response = self._checked(requests.post(self.url + route, json=body, timeout=_REQUEST_TIMEOUT))
        return response.json() if "json" in response.headers.get("content-type", "") else response.text

    def moonep_totals(self) -> dict[str, float]:
        return self.get("/server_info")["internal_states"][0]["moonep"]

    def _checked(self, response: requests.Response) -> requests.Response:
        if not response.ok:
            raise RuntimeError(f"{response.url}: {response.status_code} {response.text}\n{self.log[-4000:]}")
        return response


@contextmanager
def serve(
    model: str | Path,
    flags: Sequence[str] = (),
    *,
    python: str = sys.executable,
    env: Mapping[str, str] | None = None,
    forked: bool = False,
) -> Iterator[Server]:
    """Yields once the server is ready. It runs outside the checkout, and all its processes end with the block.

    forked: its processes inherit their imports, where a user's each start a new interpreter.
    """
    with TemporaryDirectory(prefix="sglang-ep-") as folder:
        port = free_port()
        server = Server(f"http://127.0.0.1:{port}", Path(folder))
        arguments = ["--model-path", str(model), *flags, "--host", "127.0.0.1", "--port", str(port)]
        variables = {**os.environ, **LOOPBACK, "SGLANG_EXPERT_DISTRIBUTION_RECORDER_DIR": folder, **(env or {})}
        log = server.folder / "server.log"
        log.touch()
        process = CONTEXT.Process(target=_launch, args=(None if forked else python, arguments, variables, log))
        process.start()
        try:
            _wait_until_ready(server, process)
            yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()


def _launch(python: str | None, arguments: list[str], variables: dict[str, str], log: Path) -> None:
    """Become the server: a new interpreter if one is named, and otherwise this one."""
    os.setsid()
    os.chdir(log.parent)
    with log.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    if python:
        os.execve(python, [python, "-m", _LAUNCHER, *arguments], variables)
    os.environ.update(variables)
    sys.argv = [_LAUNCHER, *arguments]
    multiprocessing.set_start_method("fork", force=True)
    with mock.patch("multiprocessing.set_start_method"):
        runpy.run_module(_LAUNCHER, run_name="__main__")


def _wait_until_ready(server: Server, process: Any) -> None:
    deadline = time.monotonic() + _START_TIMEOUT
    while "The server is fired up" not in server.log:
        if not process.is_alive() or time.monotonic() > deadline:
            raise RuntimeError(f"The server did not start. Its log ends:\n{server.log[-6000:]}")
        time.sleep(0.2)


def free_port() -> int:
    """Below the ephemeral range, since DP attention takes further ports at fixed offsets from this one."""
    while True:
        port = random.SystemRandom().randrange(20000, 30000)
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
