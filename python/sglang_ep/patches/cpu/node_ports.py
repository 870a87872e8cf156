"""Lets a server's later nodes start on the same host as its first.

Why: under DP attention every node insists that the ports at `--dist-init-addr` are free, though only the first listens
on them.

Drop when: SGLang checks them only on the first node.
"""

from typing import Any

from sglang.srt.runtime_context import get_parallel
from sglang.srt.utils.network import wait_port_available

from sglang_ep.patches import hooks


def apply() -> None:
    hooks.assign("sglang.srt.server_args.wait_port_available", _wait_on_first_node)


def _wait_on_first_node(*args: Any, **kwargs: Any) -> bool:
    return bool(get_parallel().node_rank > 0 or wait_port_available(*args, **kwargs))
