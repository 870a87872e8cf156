"""The tokens that a load is replayed with: its own, or else ones that are drawn to have its counts."""

from typing import NamedTuple

import numpy as np

from sglang_ep.planning.cost.model_shape import ModelShape
from sglang_ep.planning.loads import SAMPLED_TOKENS
from sglang_ep.planning.split import Ints
from sglang_ep.planning.traffic.layer_plan import LEAST_TOKENS
from sglang_ep.planning.traffic.layer_traffic import shuffled
from sglang_ep.simulator.inputs import Load

# Draw tokens from a load that has only counts. They keep the router's limit on groups, and have no other structure.


# So many rounds, on so many tokens, bring the drawn routes' counts near the load.
_DRAWING_ROUNDS, _ROUND_TOKENS = 6, 2048


class Router(NamedTuple):
    """A token takes its `top_k` experts from the best `top_groups` of `groups` equal runs of them."""

    top_k: int
    groups: int = 1
    top_groups: int = 1


def draw_tokens(load: np.ndarray, router: Router, tokens: int, rng: np.random.Generator) -> np.ndarray:
    """Draw one layer's. load: [experts], not all 0. Returns [tokens, top_k]."""
    wanted = load / load.sum() * router.top_k * _ROUND_TOKENS
    liking = np.log(wanted + 1e-6)
    for done in range(_DRAWING_ROUNDS):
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


# Take a load's tokens, and suit them to a step's counts.


# So many rounds weigh a sample's tokens by how well they suit a step's counts.
_ROUNDS = 4


def has_tokens(load: Load) -> bool:
    return any(_own(load, layer) is not None for layer in np.flatnonzero(load.is_moe).tolist())


def tokens_of(load: Load, layer: int, model: ModelShape, seed: int = 0) -> Ints:
    """Return a sample of a layer's, [tokens, top_k], in no order."""
    if (own := _own(load, layer)) is not None:
        return own
    return draw_tokens(load.totals[layer] + 1e-9, _router(load, model), SAMPLED_TOKENS, np.random.default_rng(seed))


def resembling(sample: Ints, counts: np.ndarray, size: int, rng: np.random.Generator) -> Ints:
    """Draw so many of a sample's tokens, favouring those of the experts that are busy in a step. counts: [experts]."""
    weights, wanted = np.ones(len(sample)), (counts + 1) / (counts + 1).sum()
    for _ in range(_ROUNDS):
        drawn = np.bincount(sample.ravel() + 1, weights.repeat(sample.shape[1]), len(counts) + 1)[1:] + 1e-9
        weights *= np.exp(np.append(np.log(wanted * drawn.sum() / drawn), 0)[sample].mean(axis=1))
    # Evenly spaced draws stray less from the weights than independent ones.
    places = (np.arange(size) + rng.random()) / size * weights.sum()
    return sample[rng.permutation(np.searchsorted(weights.cumsum(), places).clip(max=len(sample) - 1))]


def with_counts(ids: Ints, counts: np.ndarray, rng: np.random.Generator) -> Ints:
    """Change as few routes as make the experts' shares those of the counts, so that few tokens stand for a step."""
    if not counts.any():
        return np.full_like(ids, -1)
    routes = ids.flatten()
    order = rng.permutation(np.flatnonzero(routes >= 0))
    order = order[np.argsort(routes[order], kind="stable")]
    experts, present = routes[order], np.bincount(routes[order], minlength=len(counts))
    wanted = np.diff(np.rint(counts.cumsum() / counts.sum() * len(order)).astype(np.int64), prepend=0)
    too_many = np.arange(len(order)) - (present.cumsum() - present)[experts] >= wanted[experts]
    routes[rng.permutation(order[too_many])] = np.arange(len(counts)).repeat((wanted - present).clip(0))
    return routes.reshape(ids.shape)


def guess_note(load: Load, model: ModelShape) -> list[str]:
    """Say that the transfers are a guess, if they are."""
    if has_tokens(load):
        return []
    top_k, groups, top_groups = _router(load, model)
    limit = f" from {top_groups} of {groups} groups" if top_groups < groups else ""
    return [
        f"{load.path} has counts and too few tokens, so the token transfers between ranks are a guess: tokens are "
        f"drawn from the counts, each with {top_k} experts{limit}, after {model.name} (--model). "
        "`sglang-ep record` saves real ones."
    ]


def _router(load: Load, model: ModelShape) -> Router:
    """The model may be only a stand-in. A token chooses an expert once, so the hottest one's share limits top-k."""
    totals = load.totals[load.is_moe]
    top_k = round((totals.sum(axis=1) / totals.max(axis=1)).min(initial=model.top_k))
    return Router(top_k, model.groups, model.top_groups) if load.experts == model.experts else Router(top_k)


def _own(load: Load, layer: int) -> Ints | None:
    ids = load.trace.tokens(layer)
    return own if ids is not None and len(own := shuffled(ids)) >= LEAST_TOKENS else None
