"""A KV cache in host memory.

Divides the KV cache's budget between the ranks of a host, and takes only a part of it unless the user sizes the
cache.

Why: SGLang gives each rank nearly all of the free memory, as if it had a device to itself.

Drop when: SGLang asks the platform for a rank's share of memory.

Lets Mooncake carry a cache that is in host memory, with page indices as plain arrays. Names what is missing if it does
not import. Has a decode server refuse a cache of another precision.

Why: SGLang stages each chunk's indices in pinned memory, behind a CUDA event. It compares the servers'
`--kv-cache-dtype`, where `auto` may be float32 or 16 bits; pages are copied as bytes, so the answers would be wrong.

Drop when: SGLang does that only for a cache that is on a GPU, and compares the pools' dtypes.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_server_args

from sglang_ep import compat
from sglang_ep.cpu.memory import kv_cache_bytes, ranks_on_host
from sglang_ep.launch.disaggregation import require_mooncake
from sglang_ep.patches import hooks

_MOONCAKE = "sglang.srt.distributed.device_communicators.mooncake_transfer_engine.MooncakeTransferEngine"


def apply() -> None:
    hooks.around("sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator._profile_available_bytes", _budget)
    # Used only to divide free memory by NUMA nodes, which our ranks are not tied to. It needs `lscpu`.
    hooks.replace(compat.path_of("get_cpu_ids_by_node"), lambda: ["all"])

    hooks.before(f"{_MOONCAKE}.__init__", _prepare_mooncake)
    hooks.after("sglang.srt.disaggregation.utils.get_pd_kv_layout", lambda layout, pool: layout or str(pool.dtype))


def _budget(profile: Callable[..., int], *args: Any, **kwargs: Any) -> int:
    given = get_server_args()
    sized_by_user = given.max_total_tokens is not None or given.mem_fraction_static is not None
    return kv_cache_bytes(profile(*args, **kwargs), ranks_on_host(), sized_by_user=sized_by_user)


def _prepare_mooncake(*_: Any, **__: Any) -> None:
    require_mooncake()
    # Only now: this imports prometheus_client, which must not happen before SGLang has named its multiprocess folder.
    hooks.assign("sglang.srt.disaggregation.mooncake.conn.MooncakeKVSender.supports_host_tensor_indices", False)
