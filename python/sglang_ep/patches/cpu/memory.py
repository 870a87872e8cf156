"""Divides the KV cache's budget between the ranks of a host, and takes only a part of it unless the user sizes the
cache.

Why: SGLang gives each rank nearly all of the free memory, as if it had a device to itself.

Drop when: SGLang asks the platform for a rank's share of memory.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_server_args

from sglang_ep import compat
from sglang_ep.cpu.memory import kv_cache_bytes, ranks_on_host
from sglang_ep.patches import hooks


def apply() -> None:
    hooks.around("sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator._profile_available_bytes", _budget)
    # Used only to divide free memory by NUMA nodes, which our ranks are not tied to. It needs `lscpu`.
    hooks.replace(compat.path_of("get_cpu_ids_by_node"), lambda: ["all"])


def _budget(profile: Callable[..., int], *args: Any, **kwargs: Any) -> int:
    given = get_server_args()
    sized_by_user = given.max_total_tokens is not None or given.mem_fraction_static is not None
    return kv_cache_bytes(profile(*args, **kwargs), ranks_on_host(), sized_by_user=sized_by_user)
