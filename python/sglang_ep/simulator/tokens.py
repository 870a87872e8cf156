"""The tokens that a load's crossings are counted on: its own, or else ones that are drawn from its counts."""

import numpy as np

from sglang_ep.planning.cost.model_shape import ModelShape
from sglang_ep.planning.split import Ints
from sglang_ep.planning.traffic.drawn import Router, draw_tokens
from sglang_ep.planning.traffic.layer_plan import LEAST_TOKENS
from sglang_ep.planning.traffic.layer_traffic import SAMPLED_TOKENS, shuffled
from sglang_ep.simulator.inputs import Load


def has_tokens(load: Load) -> bool:
    return any(_own(load, layer) is not None for layer in np.flatnonzero(load.is_moe).tolist())


def tokens_of(load: Load, layer: int, model: ModelShape, seed: int = 0) -> Ints:
    """Return a sample of a layer's, [tokens, top_k], in no order."""
    if (own := _own(load, layer)) is not None:
        return own
    return draw_tokens(load.totals[layer], _router(load, model), SAMPLED_TOKENS, np.random.default_rng([seed, layer]))


def halves_of(load: Load, layer: int, model: ModelShape) -> tuple[Ints, Ints]:
    """Return some of a layer's tokens to fit on, and others to score: the later ones, if the file has their order."""
    if (own := _own(load, layer)) is None:
        return tokens_of(load, layer, model), tokens_of(load, layer, model, 1)
    ids = own if load.trace.topk_ids is None else load.trace.tokens(layer)
    fitted, scored = map(shuffled, np.array_split(np.asarray(ids), 2))
    return (fitted, scored) if len(fitted) and len(scored) else (own, own)


def guess_note(load: Load, model: ModelShape) -> list[str]:
    """Say that the crossings are a guess, if they are."""
    if has_tokens(load):
        return []
    top_k, groups, top_groups = _router(load, model)
    limit = f" from {top_groups} of {groups} groups" if top_groups < groups else ""
    return [
        f"{load.path} has counts and too few tokens, so its crossings are a guess: tokens are drawn from the counts, "
        f"each with {top_k} experts{limit}, after {model.name} (--model). "
        "`sglang-ep record` saves real ones."
    ]


def _router(load: Load, model: ModelShape) -> Router:
    """The model may be only a stand-in. A token chooses an expert once, so the hottest one's share limits top-k."""
    totals = load.totals[load.is_moe]
    top_k = min(model.top_k, round((totals.sum(axis=1) / totals.max(axis=1)).min()))
    return Router(top_k, model.groups, model.top_groups) if load.experts == model.experts else Router(top_k)


def _own(load: Load, layer: int) -> Ints | None:
    ids = load.trace.tokens(layer)
    return own if ids is not None and len(own := shuffled(ids)) >= LEAST_TOKENS else None
