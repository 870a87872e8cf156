"""How each of SGLang's all-to-all backends carries a token, which decides what a crossing is."""

from typing import NamedTuple

from sglang_ep.planning.cost.crossings import NO_LINKS, Links, unit_of


class _Sending(NamedTuple):
    """by_node: on several nodes the unit is the node, and otherwise always the rank. The rest are `Links`'."""

    by_node: bool
    once_in_prefill: bool
    once_in_decode: bool


# By backend and mode.
_BACKENDS = {
    ("deepep", "normal"): _Sending(True, True, True),
    ("deepep", "auto"): _Sending(True, True, False),
    ("deepep_v2", "hybrid"): _Sending(True, True, True),
    ("deepep_v2", "direct"): _Sending(False, True, True),
    ("flashinfer", None): _Sending(False, True, True),
}
# DeepEP's low-latency mode and `megamoe` send a token once for each route. So may any backend that is not listed.
_FOR_EACH_ROUTE = _Sending(True, False, False)


def links_of(backend: str, deepep_mode: str, deepep_v2_mode: str, ranks: int, nodes: int) -> Links:
    if backend == "none":
        return NO_LINKS
    mode = {"deepep": deepep_mode, "deepep_v2": deepep_v2_mode}.get(backend)
    by_node, *once = _BACKENDS.get((backend, mode), _FOR_EACH_ROUTE)
    return Links(unit_of(ranks, nodes) if by_node else 1, *once)
