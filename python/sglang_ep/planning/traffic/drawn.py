"""Draw tokens from a load that has only counts. They keep the router's limit on groups, and have no other structure."""

from typing import NamedTuple

import numpy as np

# So many rounds, on so many tokens, bring the drawn routes' counts near the load.
_ROUNDS, _ROUND_TOKENS = 6, 2048


class Router(NamedTuple):
    """A token takes its `top_k` experts from the best `top_groups` of `groups` equal runs of them."""

    top_k: int
    groups: int = 1
    top_groups: int = 1


def draw_tokens(load: np.ndarray, router: Router, tokens: int, rng: np.random.Generator) -> np.ndarray:
    """Draw one layer's. load: [experts], not all 0. Returns [tokens, top_k]."""
    wanted = load / load.sum() * router.top_k * _ROUND_TOKENS
    liking = np.log(wanted + 1e-6)
    for done in range(_ROUNDS):
        drawn = np.bincount(_choose(liking, router, _ROUND_TOKENS, rng).ravel(), minlength=len(load))
        liking += np.log((wanted + 1) / (drawn + 1)) * 2 / (done + 3)
    return _choose(liking, router, tokens, rng)


def _choose(liking: np.ndarray, router: Router, tokens: int, rng: np.random.Generator) -> np.ndarray:
    waits = rng.standard_exponential((tokens, len(liking)), np.float32)
    scores = (liking.astype(np.float32) - np.log(waits + 1e-30)).reshape(tokens, router.groups, -1)
    if router.top_groups < router.groups:
        # As V3 does, a group is judged by its two best experts.
        merit = np.sort(scores, axis=2)[..., -2:].sum(axis=2)
        scores[merit < np.sort(merit, axis=1)[:, -router.top_groups, None]] = -np.inf
    return np.argpartition(scores.reshape(tokens, -1), -router.top_k, axis=1)[:, -router.top_k :]
