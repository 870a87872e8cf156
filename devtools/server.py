"""Start `python -m sglang.launch_server` on loopback and talk to it: for the demo, the tests and the benchmarks."""

import multiprocessing
import os
import runpy
import secrets
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import psutil
import requests

from devtools.forks import CONTEXT
from devtools.network import Network, enter
from devtools.ports import free_port

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
DP_ATTENTION = ("--tp", "2", "--attn-dp-size", "2")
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
# SGLang 1.0 answers its control routes only under such a key.
ADMIN_KEY = secrets.token_hex(8)
READY = "The server is fired up"

_START_TIMEOUT = 900
_REQUEST_TIMEOUT = 900
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Server:
    url: str
    folder: Path  # holds the log and the recorder's dumps, until the server stops
    process: Any = None  # the launcher
    api_key: str | None = None

    @property
    def log(self) -> str:
        return (self.folder / "server.log").read_text(errors="replace")

    def get(self, route: str) -> Any:
        return self._checked(
            requests.get(self.url + route, headers=self.headers(route), timeout=_REQUEST_TIMEOUT)
        ).json()

    def post(self, route: str, **body: Any) -> Any:
        response = self._checked(
            requests.post(self.url + route, json=body, headers=self.headers(route), timeout=_REQUEST_TIMEOUT)
        )
        # The router leaves the content type off a reply that it has merged.
        return response.json() if response.text.startswith(("{", "[")) else response.text

    def state(self) -> dict[str, Any]:
        """The first scheduler's."""
        return self.get("/server_info")["internal_states"][0]

    def balance(self, total: str) -> float:
        """Add up one of the balance's totals over both phases."""
        return sum(phase[total] for phase in self.state()["balance"].values())

    def moonep_totals(self) -> dict[str, float]:
        return self.state()["moonep"]

    def wait_for(self, text: str) -> None:
        deadline = time.monotonic() + _START_TIMEOUT
        while text not in self.log:
            if not self.process.is_alive() or time.monotonic() > deadline:
                raise RuntimeError(f"The server never logged {text!r}. Its log ends:\n{self.log[-6000:]}")
            time.sleep(_POLL_SECONDS)

    def processes(self) -> list[psutil.Process]:
        """All that still run, even if the launcher does not."""
        found = []
        for process in psutil.process_iter():
            with suppress(ProcessLookupError, psutil.NoSuchProcess):
                if os.getsid(process.pid) == self.process.pid and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()

    def headers(self, route: str) -> dict[str, str]:
        key = self.api_key if self.api_key and route in ("/generate", "/server_info") else ADMIN_KEY
        return {"Authorization": f"Bearer {key}"}

    def _checked(self, response: requests.Response) -> requests.Response:
        if not response.ok:
            raise RuntimeError(f"{response.url}: {response.status_code} {response.text}\n{self.log[-4000:]}")
        return response


def wait_until(condition: Callable[[], Any], seconds: float = 60) -> Any:
    """Return the condition's first true result."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"The condition was not met within {seconds:g} s")
        time.sleep(_POLL_SECONDS)
    return result


@contextmanager
def serve(model: str | Path, flags: Sequence[str] = (), **options: Any) -> Iterator[Server]:
    """Yields once the server is ready. options: `start`'s."""
    with start(["--model-path", str(model), *flags], **options) as server:
        server.wait_for(READY)
        yield server


@contextmanager
def start(
    arguments: Sequence[str],
    *,
    module: str = "sglang.launch_server",
    python: str = sys.executable,
    env: Mapping[str, str] | None = None,
    forked: bool = False,
    network: Network | None = None,
    prepare: Callable[[], None] | None = None,
) -> Iterator[Server]:
    """Yields at once. The server runs outside the checkout, and all its processes end with the block.

    forked: its processes inherit their imports, where a user's each start a new interpreter.
    prepare: called in the launcher first. A forked server's processes inherit what it changes.
    """
    with TemporaryDirectory(prefix="sglang-ep-") as folder:
        port, log = free_port(), Path(folder, "server.log")
        command = [module, *arguments, "--host", "127.0.0.1", "--port", str(port)]
        variables = {**os.environ, **LOOPBACK, "SGLANG_EXPERT_DISTRIBUTION_RECORDER_DIR": folder, **(env or {})}
        if module == "sglang.launch_server":
            command += ["--admin-api-key", ADMIN_KEY]
        log.touch()
        if network:
            network.expose(port)
        steps = [step for step in (network and partial(enter, network.keeper), prepare) if step]
        process = CONTEXT.Process(target=_launch, args=(None if forked else python, command, variables, log, steps))
        process.start()
        api_key = dict(pairwise(arguments)).get("--api-key")
        server = Server(f"http://127.0.0.1:{port}", Path(folder), process, api_key)
        try:
            yield server
        finally:
            server.kill()


def _launch(
    python: str | None, command: list[str], variables: dict[str, str], log: Path, steps: list[Callable]
) -> None:
    """Become the server: a new interpreter if one is named, and otherwise this one."""
    os.setsid()
    os.chdir(log.parent)
    with log.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    for step in steps:
        step()
    if python:
        os.execve(python, [python, "-m", *command], variables)
    os.environ.update(variables)
    sys.argv = command
    multiprocessing.set_start_method("fork", force=True)
    with mock.patch("multiprocessing.set_start_method"):
        runpy.run_module(command[0], run_name="__main__")
