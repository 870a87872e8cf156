"""Tokens that choose experts together, which their counts alone do not show."""

import numpy as np

from sglang_ep import route_tokens
from sglang_ep.formats.trace import count_routes
from sglang_ep.planning.cost.crossings import busiest_link, sent_to_units, unit_of

EXPERTS, TOP_K = 32, 4


def topic_tokens(count, topics=0, seed=0, layers=1, liking=4.0, among=8):
    """Returns [count, layers, TOP_K]. Each token likes one of 8 sets of experts, which `topics` chooses.

    among: the sets that a token may like.
    """
    rng = np.random.default_rng([seed, topics])
    topic_of = np.random.default_rng(topics).permuted(np.tile(np.arange(EXPERTS) % 8, (layers, 1)), axis=1)
    scores = rng.gumbel(size=(count, layers, EXPERTS)) + liking * (
        topic_of == rng.choice(among, size=(count, layers, 1))
    )
    return np.argsort(-scores)[..., :TOP_K]


def load_of(tokens):
    return count_routes(tokens, EXPERTS)


def served(tokens, slots, ranks, nodes=1, **options):
    """Have the ranks share one layer's tokens. Returns the busiest rank's routes and link's crossings, a token."""
    unit, held = unit_of(ranks, nodes), np.reshape(slots, (ranks, -1))
    to = [route_tokens(tokens[rank::ranks], held, rank=rank, nodes=nodes, **options) for rank in range(ranks)]
    sent = np.array([sent_to_units(own, ranks // unit, unit) for own in to]).reshape(ranks // unit, unit, -1)
    busiest = np.bincount(np.concatenate(to).ravel()).max(), busiest_link(sent.mean(axis=1))
    return np.array(busiest) * ranks / len(tokens)
