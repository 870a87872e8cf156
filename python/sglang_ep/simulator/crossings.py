"""Send tokens where a server would, and count what each rank computes and each link carries."""

from typing import NamedTuple

import numpy as np

from sglang_ep.config import BALANCED
from sglang_ep.planning.cost.crossings import busiest_link, unit_of
from sglang_ep.planning.dispatch.plain import slots_of_experts, static_targets
from sglang_ep.planning.dispatch.route_tokens import route_tokens
from sglang_ep.planning.split import Ints

STATIC, DYNAMIC = "static", "dynamic"
# All the sources together send no more tokens than this, unless each would have fewer than the second.
_MOST_TOKENS, _LEAST_A_SOURCE = 2**15, 512
# SGLang's Waterfill weighs a token's own rank this much higher.
_HOME = 1.1


class Sent(NamedTuple):
    """For each token of a rank. by_link: [units, units] the tokens from each to each. by_rank: [ranks] the routes."""

    by_link: np.ndarray
    by_rank: np.ndarray

    @classmethod
    def of(cls, to: Ints, ranks: int, unit: int) -> "Sent":
        """to: [sources, tokens, routes] each route's rank, or -1. Every unit has as many of the sources, in order."""
        units, tokens = ranks // unit, to.shape[0] * to.shape[1]
        visits = np.zeros((tokens, units + 1), np.bool_)
        visits[np.arange(tokens)[:, None], to.reshape(tokens, -1) // unit] = True
        by_link = visits.reshape(units, -1, units + 1).mean(axis=1)[:, :units]
        return cls(by_link, np.bincount(to.ravel() + 1, minlength=ranks + 1)[1:] * ranks / tokens)

    @property
    def busiest(self) -> float:
        """The crossings on the busiest link, a rank."""
        return float(busiest_link(self.by_link))

    @property
    def crossings(self) -> float:
        """A token's mean."""
        return float(self.by_link.sum() - self.by_link.trace()) / len(self.by_link)


class PlainRouter:
    """Chooses as SGLang does under one layer's placement, [slots]. fills: it runs SGLang's Waterfill."""

    def __init__(self, placement: Ints, ranks: int, nodes: int, dispatch: str, fills: bool) -> None:
        self._ranks, self._static, self._fills = ranks, dispatch == STATIC, fills
        self._replicas, self._rng = np.bincount(placement), np.random.default_rng(0)
        if self._static:
            slots = static_targets(placement, ranks, nodes)
        else:
            slots = slots_of_experts(placement, len(self._replicas), self._replicas.max())
        self._holders = slots // (len(placement) // ranks)

    def choose(self, ids: Ints, sources: Ints) -> Ints:
        """ids: [sources, tokens, top_k]. Returns each route's rank or -1, with a last route for the shared expert."""
        if self._static:
            to = self._holders[sources[:, None, None], ids]
        else:
            to = self._holders[ids, (self._rng.random(ids.shape) * self._replicas[ids]).astype(np.int64)]
        to[ids < 0] = -1
        if not self._fills:
            return to
        # It draws a rank by how far each is under the mean, wherever the token's other routes go.
        routes = np.bincount(to[to >= 0], minlength=self._ranks)
        slack = np.tile(np.maximum((routes.sum() + ids[..., 0].size) / self._ranks - routes, 0), (len(ids), 1))
        slack[np.arange(len(ids)), sources] *= _HOME
        edges = slack.cumsum(axis=1)[:, None] / slack.sum(axis=1)[:, None, None]
        return np.dstack((to, (self._rng.random((*ids.shape[:2], 1)) >= edges[..., :-1]).sum(axis=2)))


def send(
    tokens: Ints, placement: Ints, ranks: int, nodes: int, dispatch: str, cost: float = 0, shared: bool = False
) -> Sent:
    """Have a rank of each unit send the tokens.

    tokens: [tokens, top_k]. placement: [slots]. cost: of a crossing, under `balanced`.
    shared: the shared expert is one more route, by our choice under `balanced`, and otherwise by SGLang's Waterfill.
    """
    unit = unit_of(ranks, nodes)
    units = np.arange(ranks // unit)
    size = min(max(_MOST_TOKENS // len(units), _LEAST_A_SOURCE), len(tokens))
    ids = tokens.take(np.arange(size * len(units)), axis=0, mode="wrap").reshape(len(units), size, -1)
    sources, held = units * unit + units % unit, placement.reshape(ranks, -1)
    if dispatch != BALANCED:
        return Sent.of(PlainRouter(placement, ranks, nodes, dispatch, shared).choose(ids, sources), ranks, unit)
    to = [
        route_tokens(own, held, rank=source, nodes=nodes, shared=shared, crossing_cost=cost)
        for own, source in zip(ids, sources.tolist(), strict=True)
    ]
    return Sent.of(np.stack(to), ranks, unit)


def filled(routes: np.ndarray, top_k: float) -> np.ndarray:
    """Deal the shared expert's routes to the ranks by how far each is under the mean, and take off an even share.

    So the mean stays, and the result compares with one that has no Waterfill. routes: [..., ranks].
    """
    mean = routes.mean(axis=-1, keepdims=True)
    slack = np.maximum(mean + mean / top_k - routes, 0)
    return routes + mean / top_k * (slack / np.maximum(slack.mean(axis=-1, keepdims=True), 1e-9) - 1)
