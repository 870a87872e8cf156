"""Start `python -m sglang.launch_server` on loopback and talk to it: for the demo, the tests and the benchmarks."""

import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import requests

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
) -> Iterator[Server]:
    """Yields once the server is ready. It runs outside the checkout, and all its processes end with the block."""
    with TemporaryDirectory(prefix="sglang-ep-") as folder:
        port = _free_port()
        server = Server(f"http://127.0.0.1:{port}", Path(folder))
        command = [python, "-m", "sglang.launch_server", "--model-path", str(model), *flags]
        variables = {
            **os.environ,
            **LOOPBACK,
            "SGLANG_EXPERT_DISTRIBUTION_RECORDER_DIR": folder,
            **(env or {}),
        }
        with (server.folder / "server.log").open("w") as log:
            process = subprocess.Popen(
                [*command, "--host", "127.0.0.1", "--port", str(port)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                cwd=folder,
                env=variables,
                start_new_session=True,
            )
        try:
            _wait_until_ready(server, process)
            yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _wait_until_ready(server: Server, process: subprocess.Popen) -> None:
    deadline = time.monotonic() + _START_TIMEOUT
    while "The server is fired up" not in server.log:
        if process.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"The server did not start. Its log ends:\n{server.log[-6000:]}")
        time.sleep(0.5)


def _free_port() -> int:
    """Below the ephemeral range, since DP attention takes further ports at fixed offsets from this one."""
    while True:
        port = random.SystemRandom().randrange(20000, 30000)
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
