"""`plan_layer`: the one way in which a layer's placement is chosen by time, fresh, in a rebalance, or for the slots.

Searches are fitted to half of the steps and tokens. Their plans are timed on the other half, beside the placement that
is there and any that the caller offers, such as the plan for the counts. So grouping experts that are chosen together
is taken only where the steps afford it, and chance shows no gain.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sglang_ep.planning.loads import LEAST_STEPS, holders, judging, with_totals
from sglang_ep.planning.split import Ints
from sglang_ep.planning.traffic.layer_traffic import LayerTraffic, Search, TimeModel
from sglang_ep.planning.traffic.moves import keep_rows

# With fewer sampled tokens, a layer is planned from its counts alone.
LEAST_TOKENS = 128
# A gain counts if it is this many times what the steps and the sample may misjudge it by.
SURE = 2.0
_FITTED_STEPS, _JUDGED_STEPS = 96, 192
# An expert's load is taken to drift by so many tokens over those that were sampled, and at most by the second. That
# falls faster than a square root, since few tokens are also of few prompts.
_DRIFT_TOKENS, _MOST_DRIFT = 600, 0.9
_LAST_EFFORT = 0.3


class Option(NamedTuple):
    """A placement, as the judging half has timed it. doubt: by how much its gain may be chance."""

    placement: Ints
    moves: int
    time: float
    doubt: float
    search: Search | None = None


class Evidence:
    """A layer's recorded steps and sampled tokens, in one half to fit placements to and one to judge them on."""

    def __init__(self, model: TimeModel, steps: np.ndarray, tokens: Ints) -> None:
        """steps: [steps, experts], oldest first, with some route. tokens: from `shuffled`."""
        self.model, self.steps, self._tokens = model, steps[steps.any(axis=1)].astype(np.float64), tokens
        judges = judging(len(self.steps))
        halves = (self.steps[~judges], self.steps[judges]) if len(judges) >= LEAST_STEPS else (self.steps,) * 2
        self.fitted = self._traffic(halves[0], tokens[::2], _FITTED_STEPS, seed=0)
        self.judged = self._traffic(halves[1], tokens[1::2], _JUDGED_STEPS, seed=1)
        self._judging = halves[1], tokens[1::2]
        self._independent = min(len(halves[1]), _JUDGED_STEPS) if len(judges) >= LEAST_STEPS else _JUDGED_STEPS

    @cached_property
    def whole(self) -> LayerTraffic:
        return self._traffic(self.steps, self._tokens, _FITTED_STEPS, seed=2)

    @cached_property
    def as_recorded(self) -> LayerTraffic:
        """The judging half with no drift, for the gain that is reported."""
        return LayerTraffic(self.model, *self._judging)

    def judge(self, current: Ints, plans: Sequence[tuple[Ints, Search | None]]) -> list[Option]:
        """Time the current placement, which comes first, and each plan. plans: a placement, and its search if any."""
        shape = self.model.ranks, self.steps.shape[1]
        old, held = self.judged.times(current).sum(axis=0), holders(current, *shape)
        options = [Option(current, 0, float(old.mean()), 0.0)]
        for placement, search in plans:
            new, moves = self.judged.times(placement).sum(axis=0), int((holders(placement, *shape) & ~held).sum())
            by_steps = (new - old).std() / math.sqrt(self._independent)
            doubt = math.hypot(self.judged.noise(moves / len(current)), by_steps)
            options.append(Option(placement, moves, float(new.mean()), SURE * doubt, search))
        return options

    def _traffic(self, steps: np.ndarray, tokens: Ints, count: int, seed: int) -> LayerTraffic:
        """Take `count` of the steps, repeating some if need be, and let each one's load drift at random."""
        taken = steps[np.arange(count) * len(steps) // count]
        drift = min(_DRIFT_TOKENS / len(self._tokens), _MOST_DRIFT) * (self.model.price > 0)
        changes = np.random.default_rng(seed).normal(0, drift, taken.shape)
        # Experts that are chosen together change together. BLAS would round otherwise on another host.
        drifted = taken * np.exp(np.einsum("sf,ef->se", changes, _chosen_with(tokens, steps.shape[1])))
        drifted *= taken.sum(axis=1, keepdims=True) / drifted.sum(axis=1, keepdims=True)
        return LayerTraffic(self.model, with_totals(drifted, steps.sum(axis=0)), tokens)


class LayerPlan(NamedTuple):
    """The result of `plan_layer`.

    options: the first changes nothing. chosen: the one whose gain most exceeds its cost. placement: to take.
    """

    options: list[Option]
    chosen: Option
    placement: Ints


def list_options(
    evidence: Evidence, current: Ints, offered: Sequence[Ints], searches: Sequence[Search]
) -> list[Option]:
    """Time the current placement, those that are offered, and each search's, in that order."""
    found = [(_run(search, evidence.fitted, current), search) for search in searches]
    return evidence.judge(current, [*((plan, None) for plan in offered), *found])


def plan_layer(
    evidence: Evidence,
    current: Ints,
    offered: Sequence[Ints],
    searches: Sequence[Search],
    hurdle: Callable[[Option], float],
) -> LayerPlan:
    """Choose among `list_options`. hurdle: gives the time that an option must gain, for its moves and its doubt."""
    options = list_options(evidence, current, offered, searches)
    chosen = min(options, key=lambda option: option.time + hurdle(option))
    if not (search := chosen.search):
        return LayerPlan(options, chosen, chosen.placement)
    # The other half has done its judging, and can now be fitted too.
    last = search._replace(start=chosen.placement, hot=False, effort=search.effort * _LAST_EFFORT)
    return LayerPlan(options, chosen, _run(last, evidence.whole, current))


def _run(search: Search, traffic: LayerTraffic, current: Ints) -> Ints:
    found = traffic.improve(search)
    return found if search.movable is not None else keep_rows(current, found, traffic.model.ranks)


def _chosen_with(tokens: Ints, experts: int) -> np.ndarray:
    """Say how often an expert's tokens chose each other expert too. Returns [experts, experts], in unit rows."""
    ids = np.where(tokens < 0, experts, tokens)
    pairs = np.bincount((ids[:, :, None] * (experts + 1) + ids[:, None]).ravel(), minlength=(experts + 1) ** 2)
    pairs = pairs.reshape(experts + 1, -1)[:experts, :experts]
    shares = pairs / (pairs.diagonal()[:, None] + 2)
    np.fill_diagonal(shares, 1)
    return np.asarray(shares / np.sqrt((shares**2).sum(axis=1, keepdims=True)))
