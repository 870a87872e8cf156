"""Divide a step's plan between the ranks that the routes come from."""

import numpy as np

from sglang_ep.jit.cache import cached
from sglang_ep.planning.split import Ints


@cached()
def source_share(counts: Ints, routes: Ints, source: int, node_size: int) -> Ints:
    """Where one source sends its routes: to itself first, then within its node, then anywhere.

    counts: [ranks, experts]; routes: [experts, ranks]. Returns [experts, ranks].
    Every source computes the same matching, so their shares add up to `routes`.
    """
    ranks, experts = counts.shape
    share = np.zeros((experts, ranks), np.int64)
    supply = np.empty(ranks, np.int64)
    demand = np.empty(ranks, np.int64)
    for expert in range(experts):
        if counts[source, expert] == 0:
            continue
        # Most experts are computed on one rank, and need no matching.
        takers = 0
        for rank in range(ranks):
            takers += routes[expert, rank] > 0
        if takers == 1:
            for rank in range(ranks):
                share[expert, rank] = counts[source, expert] * (routes[expert, rank] > 0)
            continue
        for rank in range(ranks):
            supply[rank], demand[rank] = counts[rank, expert], routes[expert, rank]
        for span in (1, node_size, ranks):
            for start in range(0, ranks, span):
                sender, receiver = start, start
                while sender < start + span and receiver < start + span:
                    moved = min(supply[sender], demand[receiver])
                    supply[sender] -= moved
                    demand[receiver] -= moved
                    if sender == source:
                        share[expert, receiver] += moved
                    if supply[sender] == 0:
                        sender += 1
                    else:
                        receiver += 1
    return share
