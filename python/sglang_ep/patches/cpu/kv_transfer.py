"""Lets Mooncake carry a cache that is in host memory: over TCP on a host with no RDMA device, and with page indices as
plain arrays. Names what is missing if it does not import. Has a decode server refuse a cache of another precision.

Why: SGLang stops at a `--disaggregation-ib-device` on such a host, and stages each chunk's indices in pinned memory,
behind a CUDA event. It compares the servers' `--kv-cache-dtype`, where `auto` may be float32 or 16 bits; pages are
copied as bytes, so the answers would be wrong.

Drop when: SGLang does that only for a cache that is on a GPU, and compares the pools' dtypes.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.overrides import declare_resolution, resolving_view
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

from sglang_ep.launch.disaggregation import require_mooncake, resolve_transfer
from sglang_ep.patches import hooks

_ENGINE = "sglang.srt.distributed.device_communicators.mooncake_transfer_engine.MooncakeTransferEngine"


def apply() -> None:
    register_resolution_hook("handle_pd_disaggregation")(_resolve)
    hooks.before(f"{_ENGINE}.__init__", _prepare)
    hooks.after("sglang.srt.disaggregation.utils.get_pd_kv_layout", lambda layout, pool: layout or str(pool.dtype))


def _prepare(*_: Any, **__: Any) -> None:
    require_mooncake()
    # Only now: this imports prometheus_client, which must not happen before SGLang has named its multiprocess folder.
    hooks.assign("sglang.srt.disaggregation.mooncake.conn.MooncakeKVSender.supports_host_tensor_indices", False)


def _resolve(server_args: Any, step: Callable[[Any], None]) -> None:
    if declared := resolve_transfer(resolving_view(server_args)):
        declare_resolution(server_args, "sglang-ep", **declared)
    step(server_args)
