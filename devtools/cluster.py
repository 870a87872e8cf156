"""Several servers that work as one: prefill and decode behind SGLang's router, or the nodes of one server."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import requests

from devtools.network import Network, private_network
from devtools.ports import free_port
from devtools.server import READY, Server, start

_ROUTER_TIMEOUT = 300
_BOOTSTRAP_FAULTS = ("Server error: ", "failed to register to bootstrap server")


class Pair(NamedTuple):
    prefill: Server
    decode: Server
    router: Server
    isolated: bool  # they run in a network namespace


@contextmanager
def serve_pair(model: str | Path, prefill: Sequence[str], decode: Sequence[str], **options: Any) -> Iterator[Pair]:
    """prefill, decode: each one's flags. They run in a network namespace, if one can be made. options: `start`'s."""
    bootstrap = str(free_port())
    # The router would now and then reuse a connection just as a server closes it for being idle.
    options["env"] = {"SGLANG_TIMEOUT_KEEP_ALIVE": "3600", **options.get("env", {})}
    with private_network() as network, ExitStack() as stack:
        servers = []
        for mode, flags in (("prefill", prefill), ("decode", decode)):
            role = ("--disaggregation-mode", mode, "--disaggregation-bootstrap-port", bootstrap)
            arguments = ["--model-path", str(model), *role, "--dist-init-addr", loopback_address(), *flags]
            servers.append(stack.enter_context(start(arguments, network=network, **options)))
        for server in servers:
            server.wait_for(READY)
        _check_bootstrap(servers[0])
        workers = ["--pd-disaggregation", "--prefill", servers[0].url, bootstrap, "--decode", servers[1].url]
        router = stack.enter_context(serve_router(workers, network))
        yield Pair(*servers, router, network is not None)


@contextmanager
def serve_router(arguments: Sequence[str], network: Network | None = None) -> Iterator[Server]:
    # A retry would hide a failure.
    own = ["--disable-retries", "--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
    with start([*arguments, *own], module="sglang_router.launch_router", network=network) as router:
        _wait_for_workers(router)
        yield router


def _check_bootstrap(prefill: Server) -> None:
    """SGLang only logs that its bootstrap server is missing, and every request then fails after five minutes."""
    if faults := [line for line in prefill.log.splitlines() if any(text in line for text in _BOOTSTRAP_FAULTS)]:
        raise RuntimeError("The prefill server has no bootstrap server:\n" + "\n".join(faults))


def _wait_for_workers(router: Server) -> None:
    deadline = time.monotonic() + _ROUTER_TIMEOUT
    while router.process.is_alive() and time.monotonic() < deadline:
        with suppress(requests.RequestException):
            if requests.get(f"{router.url}/readiness", timeout=10).ok:
                return
        time.sleep(0.2)
    raise RuntimeError(f"The router did not start. Its log ends:\n{router.log[-6000:]}")


@contextmanager
def serve_nodes(model: str | Path, flags: Sequence[str], nodes: int, **options: Any) -> Iterator[list[Server]]:
    """Only the first takes requests. options: `start`'s."""
    arguments = ["--model-path", str(model), *flags, "--nnodes", str(nodes), "--dist-init-addr", loopback_address()]
    with ExitStack() as stack:
        servers = [
            stack.enter_context(start([*arguments, "--node-rank", str(node)], **options)) for node in range(nodes)
        ]
        servers[0].wait_for(READY)
        yield servers


def loopback_address() -> str:
    return f"127.0.0.1:{free_port()}"
