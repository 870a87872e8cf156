"""Crossings: a token that is sent over a slow link. A backend sends a token once to each unit that computes it.

A unit is a node, or a rank where there is one node. A layer takes as long as its busiest rank's routes, plus a price
for each crossing on its busiest link, a rank.
"""

import math
from typing import NamedTuple

import numpy as np


class Links(NamedTuple):
    """How a backend carries tokens.

    unit: the ranks in each unit; 0 if there is no all-to-all, so that the traffic does not depend on us.
    once_in_prefill, once_in_decode: a token crosses once to a unit. Otherwise it crosses once for each route.
    """

    unit: int = 0
    once_in_prefill: bool = True
    once_in_decode: bool = True


NO_LINKS = Links()


def unit_of(ranks: int, nodes: int) -> int:
    """Return the ranks in a unit under DeepEP's normal mode."""
    return ranks // nodes if nodes > 1 else 1


def even_crossings(experts: int, top_k: int, units: int) -> float:
    """Return a token's mean crossings, if every set of experts is as likely."""
    elsewhere = experts - experts / units
    return (units - 1) * (1 - math.prod(max(elsewhere - chosen, 0) / (experts - chosen) for chosen in range(top_k)))


def sent_to_units(to: np.ndarray, units: int, unit: int) -> np.ndarray:
    """Count the tokens that have a route in each unit. to: [tokens, routes] ranks, -1 for none. Returns [units]."""
    visits = np.zeros((len(to), units + 1), np.bool_)
    visits[np.arange(len(to))[:, None], to // unit] = True
    return visits[:, :units].sum(axis=0)


def busiest_link(sent: np.ndarray) -> np.ndarray:
    """Return the most that any unit sends to the others, or receives. sent: [..., from, to]. Returns [...]."""
    remote = sent * (1 - np.eye(sent.shape[-1]))
    return np.maximum(remote.sum(axis=-1).max(axis=-1), remote.sum(axis=-2).max(axis=-1))


# How each of SGLang's all-to-all backends carries a token, which decides what a crossing is.


# By backend and mode: whether the unit is the node where there are several, and the two other fields of `Links`.
_BACKENDS = {
    ("deepep", "normal"): (True, True, True),
    ("deepep", "auto"): (True, True, False),
    ("deepep_v2", "hybrid"): (True, True, True),
    ("deepep_v2", "direct"): (False, True, True),
    ("flashinfer", None): (False, True, True),
}
# DeepEP's low-latency mode and `megamoe` send a token once for each route. So may any backend that is not listed.
_FOR_EACH_ROUTE = (True, False, False)


def links_of(backend: str, deepep_mode: str, deepep_v2_mode: str, ranks: int, nodes: int) -> Links:
    if backend == "none":
        return NO_LINKS
    mode = {"deepep": deepep_mode, "deepep_v2": deepep_v2_mode}.get(backend)
    by_node, *once = _BACKENDS.get((backend, mode), _FOR_EACH_ROUTE)
    return Links(unit_of(ranks, nodes) if by_node else 1, *once)
