"""A server whose ranks each have a network namespace, joined by links that can be throttled and counted.

It needs root, `ip`, `tc` and `nsenter`. The namespaces reach only one another.
"""

import json
import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from devtools.network import Network, private_network
from devtools.server import READY, Server, start

_LINK = "link0"


class Cluster:
    """Each rank is a node. A link is throttled each way, at the rank's end and at the switch's."""

    def __init__(self, servers: list[Server], switch: Network, ranks: list[Network]) -> None:
        self.first, self._servers = servers[0], servers
        self._ends = [(own, _LINK) for own in ranks] + [(switch, f"port{rank}") for rank in range(len(ranks))]

    def throttle(self, bytes_a_second: float) -> None:
        for network, link in self._ends:
            _run(network, f"tc qdisc replace dev {link} root tbf rate {bytes_a_second:.0f}bps burst 32kb limit 64mb")

    def carried(self) -> np.ndarray:
        """Return the bytes that each rank has sent and received so far, [2, ranks]."""
        links = (json.loads(_run(network, f"ip -s -j link show dev {link}"))[0] for network, link in self._ends)
        return np.reshape([link["stats64"]["tx"]["bytes"] for link in links], (2, -1))

    def run(self, running: bool) -> None:
        """An idle server still polls, and would take time from another that is measured."""
        for server in self._servers:
            os.killpg(server.process.pid, signal.SIGCONT if running else signal.SIGSTOP)


@contextmanager
def serve_apart(model: Path, flags: Sequence[str], ranks: int) -> Iterator[Cluster]:
    with ExitStack() as stack:
        switch, *networks = (_required(stack.enter_context(private_network())) for _ in range(ranks + 1))
        _run(switch, "ip link add name switch up type bridge")
        servers, layout = [], ["--tp", str(ranks), "--attn-dp-size", str(ranks), "--nnodes", str(ranks)]
        cores = sorted(os.sched_getaffinity(0))
        for rank, network in enumerate(networks):
            address = f"10.0.0.{rank + 1}"
            _run(switch, f"ip link add name port{rank} master switch up type veth peer {_LINK} netns {network.keeper}")
            _run(network, f"ip address add {address}/24 dev {_LINK}")
            _run(network, f"ip link set dev {_LINK} up")
            own = ["--model-path", str(model), *layout, "--node-rank", str(rank), "--dist-init-addr", "10.0.0.1:5757"]
            # The ranks share their memory, so SGLang's message queue would look for them on loopback.
            env = {"SGLANG_HOST_IP": address, "GLOO_SOCKET_IFNAME": _LINK, "SGLANG_USE_MESSAGE_QUEUE_BROADCASTER": "0"}
            # A node would otherwise take every core.
            pin = partial(os.sched_setaffinity, 0, cores[rank % len(cores) :: ranks])
            server = start([*own, *flags], env=env, forked=True, network=network, prepare=pin)
            servers.append(stack.enter_context(server))
        servers[0].wait_for(READY)
        yield Cluster(servers, switch, networks)


def _required(network: Network | None) -> Network:
    if not network:
        raise SystemExit("This benchmark needs network namespaces")
    return network


def _run(network: Network, command: str) -> str:
    return subprocess.check_output(["nsenter", "--target", str(network.keeper), "--net", *command.split()], text=True)
