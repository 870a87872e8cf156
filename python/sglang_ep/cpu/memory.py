"""Share this host's memory between its ranks."""

import ctypes

from sglang.srt.runtime_context import get_parallel

# A CPU's memory is shared with everything else on the host, and SGLang writes to the whole cache at start-up.
_DEFAULT_FRACTION = 0.25
_DEFAULT_LIMIT = 4 * 2**30

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 2**29


def ranks_on_host() -> int:
    parallel = get_parallel()
    return int(max(parallel.dp_size * parallel.tp_size * parallel.pp_size // parallel.nnodes, 1))


def kv_cache_bytes(host_budget: int, ranks: int, *, sized_by_user: bool) -> int:
    """One rank's part of what SGLang would give the KV cache if the rank had the host to itself."""
    share = host_budget // ranks
    return share if sized_by_user else min(int(share * _DEFAULT_FRACTION), _DEFAULT_LIMIT)


def keep_freed_memory() -> None:
    """Have glibc reuse a prefill's large buffers. By default it unmaps each, and the next layer faults it in anew."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "gnu_get_libc_version"):
        libc.malloc_trim(0)
        libc.mallopt(_M_MMAP_THRESHOLD, _KEPT_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
