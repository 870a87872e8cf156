"""Send some tokens where a server would, and count what each rank computes and each link carries."""

from typing import NamedTuple

import numpy as np

from sglang_ep.config import BALANCED
from sglang_ep.planning.cost.crossings import busiest_link, sent_to_units, unit_of
from sglang_ep.planning.dispatch.plain import slots_of_experts, static_targets
from sglang_ep.planning.dispatch.route_tokens import route_tokens
from sglang_ep.planning.split import Ints
from sglang_ep.simulator.waterfill import sglangs_choice

STATIC, DYNAMIC = "static", "dynamic"
# All the sources together send no more tokens than this, unless each would have fewer than the second.
_MOST_TOKENS, _LEAST_A_SOURCE = 2**15, 512


class Sent(NamedTuple):
    """For each token of a rank. by_link: [units, units] the tokens from each to each. by_rank: [ranks] the routes."""

    by_link: np.ndarray
    by_rank: np.ndarray

    @property
    def busiest(self) -> float:
        """The crossings on the busiest link, a rank."""
        return float(busiest_link(self.by_link))

    @property
    def crossings(self) -> float:
        """A token's mean."""
        return float(self.by_link.sum() - self.by_link.trace()) / len(self.by_link)


def send(
    tokens: Ints, placement: Ints, ranks: int, nodes: int, dispatch: str, cost: float = 0, shared: bool = False
) -> Sent:
    """Have a rank of each unit send the tokens.

    tokens: [tokens, top_k]. placement: [slots]. cost: of a crossing, under `balanced`.
    shared: the shared expert is one more route, by our choice under `balanced`, and otherwise by SGLang's Waterfill.
    """
    unit, width, rng = unit_of(ranks, nodes), len(placement) // ranks, np.random.default_rng(0)
    units = ranks // unit
    size = min(max(_MOST_TOKENS // units, _LEAST_A_SOURCE), len(tokens))
    by_link, by_rank = np.zeros((units, units)), np.zeros(ranks)
    replicas = np.bincount(placement)
    slots = (
        static_targets(placement, ranks, nodes)
        if dispatch == STATIC
        else slots_of_experts(placement, len(replicas), replicas.max())
    )
    for index in range(units):
        source, ids = index * unit + index % unit, tokens.take(np.arange(size) + index * size, axis=0, mode="wrap")
        if dispatch == BALANCED:
            held = placement.reshape(ranks, width)
            to = route_tokens(ids, held, rank=source, nodes=nodes, shared=shared, crossing_cost=cost)
        else:
            taken = slots[source, ids] if dispatch == STATIC else slots[ids, rng.integers(replicas[ids])]
            to = np.where(ids < 0, -1, taken // width)
            to = np.column_stack((to, sglangs_choice(to, source, ranks, rng))) if shared else to
        by_link[index] = sent_to_units(to, units, unit) / size
        by_rank += np.bincount(to[to >= 0], minlength=ranks) * unit / size
    return Sent(by_link, by_rank)
