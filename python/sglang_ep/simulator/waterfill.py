"""The shared expert as filler, as `simulate` models it."""

import numpy as np

from sglang_ep.planning.split import Ints

# SGLang weighs the token's own rank this much higher.
_HOME = 1.1


def filled(routes: np.ndarray, top_k: float) -> np.ndarray:
    """Deal the shared expert's routes to the ranks by how far each is under the mean, and take off an even share.

    So the mean stays, and the result compares with one that has no filler. routes: [..., ranks].
    """
    mean = routes.mean(axis=-1, keepdims=True)
    slack = np.maximum(mean + mean / top_k - routes, 0)
    return routes + mean / top_k * (slack / np.maximum(slack.mean(axis=-1, keepdims=True), 1e-9) - 1)


def sglangs_choice(to: Ints, source: int, ranks: int, rng: np.random.Generator) -> Ints:
    """Draw the shared expert's rank as SGLang's Waterfill does, wherever the token goes.

    to: [tokens, top_k] each route's rank, or -1. Returns [tokens].
    """
    routes = np.bincount(to[to >= 0], minlength=ranks)
    slack = np.maximum((routes.sum() + len(to)) / ranks - routes, 0)
    slack[source] *= _HOME
    return rng.choice(ranks, len(to), p=slack / slack.sum())
