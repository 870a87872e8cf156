"""Share this host's memory between its ranks."""

from sglang.srt.runtime_context import get_parallel

# A CPU's memory is shared with everything else on the host, and SGLang writes to the whole cache at start-up.
_DEFAULT_FRACTION = 0.25
_DEFAULT_LIMIT = 4 * 2**30


def ranks_on_host() -> int:
    parallel = get_parallel()
    return int(max(parallel.dp_size * parallel.tp_size * parallel.pp_size // parallel.nnodes, 1))


def kv_cache_bytes(host_budget: int, ranks: int, *, sized_by_user: bool) -> int:
    """One rank's part of what SGLang would give the KV cache if the rank had the host to itself."""
    share = host_budget // ranks
    return share if sized_by_user else min(int(share * _DEFAULT_FRACTION), _DEFAULT_LIMIT)
