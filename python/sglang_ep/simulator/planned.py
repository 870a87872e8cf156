"""A load's placement. `plan` writes it, `report` draws it, and `simulate` and `check` replay from it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.windows import PREFILL
from sglang_ep.formats.placement import in_order
from sglang_ep.planning.cost.model_shape import ModelShape
from sglang_ep.planning.loads import rank_loads
from sglang_ep.planning.placement.plan import plan_placement
from sglang_ep.planning.placement.simple import eplb_rule
from sglang_ep.planning.split import Ints
from sglang_ep.simulator.crossings import Sent, send
from sglang_ep.simulator.inputs import TOKENS_A_RANK, Load
from sglang_ep.simulator.settings import Setting
from sglang_ep.simulator.tokens import has_tokens, tokens_of

# The crossings are counted on so many layers.
_LAYERS = 8


def plans_crossings(load: Load, model: ModelShape, deployment: Deployment) -> bool:
    """Drawn tokens show only the router's groups. Those are worth planning for where they can share a node."""
    grouped = deployment.nodes > 1 and load.experts == model.experts and model.top_groups < model.groups
    return bool(deployment.time_model) and (grouped or has_tokens(load))


def plan_load(load: Load, model: ModelShape, deployment: Deployment, **options: Any) -> Ints:
    """options: those of `plan_placement` that a deployment does not have."""
    options |= {"ranks": deployment.ranks, "nodes": deployment.nodes, "groups": deployment.groups}
    steps = load.steps(TOKENS_A_RANK[PREFILL] * deployment.ranks)
    if not plans_crossings(load, model, deployment):
        return plan_placement(steps, **options)
    by_layer = {layer: tokens_of(load, layer, model) for layer in np.flatnonzero(load.is_moe).tolist()}
    count, top_k = np.max([own.shape for own in by_layer.values()], axis=0)
    tokens = np.full((count, len(load.totals), top_k), -1, np.int16)
    for layer, own in by_layer.items():
        tokens[: len(own), layer, : own.shape[1]] = own
    options |= {"shared": bool(deployment.shared), "crossing_cost": deployment.costs.crossing}
    return plan_placement(steps, tokens=tokens, **options)


def placement_of(setting: Setting, load: Load, model: ModelShape, deployment: Deployment) -> Ints:
    """Fit a setting's placement to a load, [layers, slots]."""
    if setting.placement == "incremental":
        return plan_load(load, model, deployment, redundant=setting.redundant)
    if setting.placement == "eplb":
        return by_sglangs_rule(load.totals, setting.redundant, deployment, deployment.groups)
    return in_order(len(load.totals), load.experts, load.experts + setting.redundant)


def by_sglangs_rule(routes: np.ndarray, redundant: int, deployment: Deployment, groups: int | None) -> Ints:
    """routes: [layers, experts]. groups: to keep within their nodes."""
    return eplb_rule(routes, ranks=deployment.ranks, redundant=redundant, nodes=deployment.nodes, groups=groups)


def sent_under(load: Load, model: ModelShape, deployment: Deployment, *sides: tuple[Ints, str, bool]) -> list[Sent]:
    """Send a few layers' tokens under each side's placement, dispatch and Waterfill. Returns each one's mean layer.

    Drawn tokens are not those that a plan was fitted to.
    """
    layers, means = np.flatnonzero(load.is_moe), []
    tokens = {layer: tokens_of(load, layer, model, 1) for layer in layers[:: -(-len(layers) // _LAYERS)].tolist()}
    for placement, dispatch, fills in sides:
        layout = deployment.ranks, deployment.nodes, dispatch, deployment.costs.crossing, fills
        sent = [send(own, placement[layer], *layout) for layer, own in tokens.items()]
        means.append(Sent(*(np.mean(part, axis=0) for part in zip(*sent, strict=True))))
    return means


# How a placement fares on a load, step by step, in little memory.


_COUNTS_AT_ONCE = 2**20


@dataclass(frozen=True)
class Score:
    """The ranks' loads under one placement.

    mean, peak: [steps, layers] the mean and the busiest rank's routes. by_rank: [layers, ranks] over all steps.
    """

    mean: np.ndarray
    peak: np.ndarray
    by_rank: np.ndarray

    @classmethod
    def of(cls, steps: np.ndarray, placement: np.ndarray, ranks: int) -> "Score":
        """Score a placement on some steps. steps: [steps, layers, experts]; placement: [layers, slots]."""
        means, peaks, by_rank = [], [], np.zeros((len(placement), ranks))
        size = max(_COUNTS_AT_ONCE // placement.size, 1)
        for start in range(0, len(steps), size):
            loads = rank_loads(steps[start : start + size], placement, ranks)
            means.append(loads.mean(axis=2))
            peaks.append(loads.max(axis=2))
            by_rank += loads.sum(axis=0)
        return cls(np.concatenate(means), np.concatenate(peaks), by_rank)

    @property
    def balancedness(self) -> float:
        return float(self.mean.sum() / self.peak.sum())

    def along(self, axis: str) -> np.ndarray:
        """The balancedness of each "step" or of each "layer"; 1 where there is no load."""
        mean, peak = (part.sum(axis=int(axis == "step")) for part in (self.mean, self.peak))
        return np.divide(mean, peak, out=np.ones_like(mean), where=peak > 0)
