"""Plan a load's placement as `plan` and `report` do, and count the crossings before and after."""

from typing import Any

import numpy as np

from sglang_ep.planning.cost.model_shape import ModelShape
from sglang_ep.planning.placement.plan import plan_placement
from sglang_ep.planning.split import Ints
from sglang_ep.simulator.crossings import Sent, send
from sglang_ep.simulator.inputs import Load
from sglang_ep.simulator.tokens import has_tokens, tokens_of

# The crossings are counted on so many layers.
_LAYERS = 8


def plans_crossings(load: Load, model: ModelShape, nodes: int) -> bool:
    """Drawn tokens show only the router's groups. Those are worth planning for where they can share a node."""
    return has_tokens(load) or (nodes > 1 and load.experts == model.experts and model.top_groups < model.groups)


def plan_load(load: Load, model: ModelShape, cost: float, **options: Any) -> Ints:
    """cost: of a crossing. options: `plan_placement`'s."""
    if not cost or not plans_crossings(load, model, options["nodes"]):
        return plan_placement(load.trace.steps, **options)
    by_layer = {layer: tokens_of(load, layer, model) for layer in np.flatnonzero(load.is_moe).tolist()}
    count, top_k = np.max([own.shape for own in by_layer.values()], axis=0)
    tokens = np.full((count, len(load.totals), top_k), -1, np.int16)
    for layer, own in by_layer.items():
        tokens[: len(own), layer, : own.shape[1]] = own
    return plan_placement(load.trace.steps, tokens=tokens, crossing_cost=cost, **options)


def sample_layers(load: Load, model: ModelShape) -> dict[int, Ints]:
    """Return the tokens of a few layers. Drawn ones are not those that a plan was fitted to."""
    layers = np.flatnonzero(load.is_moe)
    return {layer: tokens_of(load, layer, model, 1) for layer in layers[:: -(-len(layers) // _LAYERS)].tolist()}


def sent_under(tokens: dict[int, Ints], placement: Ints, *layout: Any) -> list[Sent]:
    """Send each layer's tokens. layout: the rest of `send`'s arguments."""
    return [send(own, placement[layer], *layout) for layer, own in tokens.items()]
