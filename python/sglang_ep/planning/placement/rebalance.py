"""Whether a rebalance will repay its moves, and which layers' will."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from sglang_ep.planning.cost.measured import rank_shares
from sglang_ep.planning.dispatch.expected_routes import by_local_split
from sglang_ep.planning.dispatch.plain import static_rank_loads
from sglang_ep.planning.loads import LEAST_STEPS, arrivals, judging, rank_loads
from sglang_ep.planning.placement.plan import plan_placement
from sglang_ep.planning.traffic.layer_plan import LEAST_TOKENS, SURE
from sglang_ep.planning.traffic.layer_traffic import LayerTraffic, TimeModel, shuffled
from sglang_ep.planning.traffic.moves import keep_rows
from sglang_ep.planning.traffic.rebalance import COUNT_NOISE, LEAST_GAIN, MoveCosts, rebalance_by_time

_TOLERANCE = 0.005
# Looser plans move less, and a layer takes whichever nets it the most.
_LOOSER = (0.02, 0.08)
# The local split falls a little short of the best one, so that a plan for it may have to aim higher.
_FOR_SPLIT = (0.02, _TOLERANCE, 0)
# With all ranks in one unit, the tokens make no difference.
_NO_TOKENS = np.zeros((LEAST_TOKENS, 1), np.int64)


class Findings(NamedTuple):
    """What planning has found for some layers. placement: [layers, slots] the new one.

    The rest are [layers], in routes: the mean rank's load, the busiest rank's before and after, and what the most
    thorough plan would gain and cost. time, saved: what the routes and crossings take before, and how much less after;
    0 for a layer that was planned from its counts alone.
    """

    placement: np.ndarray
    mean: np.ndarray
    before: np.ndarray
    after: np.ndarray
    gain: np.ndarray
    cost: np.ndarray
    time: np.ndarray
    saved: np.ndarray


@dataclass(frozen=True)
class Decision:
    """Whether to rebalance. placement: [layers, slots]. before, after: balancedness. skipped: a label, or empty.

    speed_up: of the routes and crossings, if it was planned by their time.
    repaid_in: if it is not worth its moves, how many times as long the load would have to last.
    """

    placement: np.ndarray
    before: float
    after: float
    skipped: str = ""
    why: str = ""
    speed_up: float | None = None
    repaid_in: float = math.inf


@dataclass(frozen=True)
class RebalancePolicy:
    """Plans a rebalance in two stages: `plan` for any part of the layers, and `decide` on the findings for all.

    move_cost: in routes, over the slowest link. far: how many times slower than a link within a node that is.
    threshold: no rebalance above this balancedness.
    static: routes go where SGLang's `static` dispatch sends them, and are not shared evenly among replicas.
    split: they go where `balanced` sends them. time_model: to plan by, wherever there are tokens.
    slowness: as `rank_shares` takes it. The rest are `plan_placement`'s.
    """

    ranks: int
    move_cost: float
    nodes: int = 1
    groups: int | None = None
    threshold: float = 1.0
    static: bool = False
    split: bool = False
    far: float = 1
    time_model: TimeModel | None = None
    slowness: tuple[float, ...] = ()

    def plan(
        self,
        load: np.ndarray,
        current: np.ndarray,
        tokens: Sequence[np.ndarray] | None = None,
        *,
        baseline: np.ndarray | None = None,
        quick: bool = False,
    ) -> Findings:
        """Give each layer the plan that nets it the most. Deterministic.

        load: [steps, layers, experts], scaled to the routes that are expected to come. tokens: each layer's sample,
        [tokens, top_k] with -1 for none. baseline: one more placement to choose. quick: search only near `current`.
        """
        offered = []
        if baseline is not None and not self.groups:
            offered = [np.stack([keep_rows(*rows, self.ranks) for rows in zip(current, baseline, strict=True)])]
        found = self._by_counts(load, current, offered)
        if not self.slowness and (self.time_model is None or tokens is None):
            return found
        found = found._replace(placement=found.placement.copy())
        prices = MoveCosts(self.move_cost, self.far, self.nodes, self.groups)
        for layer, steps in enumerate(load.swapaxes(0, 1)):
            model, sample = self.time_model, shuffled(tokens[layer]) if tokens is not None else _NO_TOKENS[:0]
            if not model or len(sample) < LEAST_TOKENS:
                # Only the search by time knows of slow ranks.
                model, sample = self._without_links(self.split) if self.slowness else None, _NO_TOKENS
            if model and steps.sum() >= LEAST_TOKENS:
                own = [placement[layer] for placement in (found.placement, *offered)]
                plan = rebalance_by_time(model, prices, steps, sample, current[layer], own, effort=not quick)
                for column, value in plan._asdict().items():
                    getattr(found, column)[layer] = value
        return found._replace(after=self._peaks(load, found.placement).sum(axis=0))

    def rough_peaks(self, load: np.ndarray, placement: np.ndarray, *, ours: bool = True) -> np.ndarray:
        """Estimate the busiest rank's routes quickly, and with no tokens. ours: False for SGLang's own dispatch.

        load: [steps, layers, experts]. Returns [steps, layers].
        """
        model, peaks = self._without_links(self.split and ours), np.zeros(load.shape[:2])
        for layer in np.flatnonzero(load.any(axis=(0, 2))):
            steps = load[used := load[:, layer].any(axis=1), layer]
            times = LayerTraffic(model, steps, _NO_TOKENS).times(placement[layer])[0]
            peaks[used, layer] = times * steps.sum(axis=1).mean() / self.ranks
        return peaks

    def _without_links(self, split: bool) -> TimeModel:
        model = TimeModel(self.ranks, self.ranks, 0, slowness=self.slowness)
        return model if split else model._replace(evening=0)

    def _by_counts(self, load: np.ndarray, current: np.ndarray, offered: list[np.ndarray]) -> Findings:
        mean, before = load.sum(axis=(0, 2)) / self.ranks, self._peaks(load, current).sum(axis=0)
        if mean.sum() >= (1 - _TOLERANCE) * before.sum():
            return Findings(current, mean, before, before, *np.zeros((4, len(mean))))

        # Plans are fitted to half of the steps, or of the routes, and judged on the rest, so that noise shows no gain.
        if by_steps := len(load) >= LEAST_STEPS:
            fitted, judged = load[~judging(len(load))], load[judging(len(load))]
        else:
            judged = load - (fitted := np.random.default_rng(0).binomial(load, 0.5))
        totals = fitted.sum(axis=0)
        trials = [(totals, tolerance) for tolerance in (*reversed(_LOOSER), _TOLERANCE)] + [(fitted, _TOLERANCE)]
        if self._splits(load, current):
            trials = [(totals, tolerance) for tolerance in _FOR_SPLIT]
        plans = np.stack([current, *offered, *(self._plan(half, current, tolerance) for half, tolerance in trials)])
        scale = load.sum() / max(judged.sum(), 1)
        by_step = np.stack([scale * self._peaks(judged, plan) for plan in plans])
        peaks, noise = by_step.sum(axis=1), by_steps * SURE * (by_step - by_step[0]).std(axis=1) * len(judged) ** 0.5
        cost = partial(MoveCosts(self.move_cost, self.far, self.nodes).of, ranks=self.ranks)
        costs = np.array([list(map(cost, current, plan)) for plan in plans])
        moved = np.stack([arrivals(current, plan, self.ranks).sum(axis=1) for plan in plans]) / current.shape[1]
        # A load that has lasted n steps is expected to last n more. A gain within the judging's noise is none.
        hurdles = np.maximum(costs + LEAST_GAIN * moved * peaks[0], np.hypot(noise, COUNT_NOISE * np.sqrt(peaks[0])))
        placement = plans[(peaks + hurdles * (costs > 0)).argmin(axis=0), np.arange(len(current))]
        after, gain = self._peaks(load, placement).sum(axis=0), (peaks[0] - peaks[-2]).astype(np.float64)
        return Findings(placement, mean, before, after, gain, costs[-2], *np.zeros((2, len(mean))))

    def decide(self, found: Findings, current: np.ndarray, steps: int) -> Decision:
        """Go ahead, or say why not. found: for all layers, from a load of so many steps."""
        if not found.mean.any():
            return Decision(current, 1.0, 1.0, "no_load", "no routes were recorded")
        before, after = (float(found.mean.sum() / peaks.sum()) for peaks in (found.before, found.after))
        # An even load may still have crossings to cut.
        if before > min(self.threshold, 1 if found.saved.any() else 1 - _TOLERANCE):
            return Decision(current, before, before, "balanced", f"balancedness {before:.3f} is high enough")
        if (found.placement == current).all():
            gain, cost = max(found.gain.sum(), 0), found.cost.sum()
            busiest = "ranks and links" if found.time.any() else "ranks"
            why = (
                f"the gain will not repay the moves: at balancedness {before:.3f} over {steps} steps, "
                f"it would take {gain:.0f} routes off the busiest {busiest}, and they would cost {cost:.0f}"
                + (", but so small a gain is not worth a move, or may be noise" if gain > cost else "")
            )
            repaid_in = cost / gain if 0 < gain < cost else math.inf
            return Decision(current, before, before, "not_worth_it", why, repaid_in=repaid_in)
        time = found.time.sum()
        speed_up = float(time / (time - found.saved.sum())) if time else None
        return Decision(found.placement, before, after, speed_up=speed_up)

    def _plan(self, load: np.ndarray, current: np.ndarray, tolerance: float) -> np.ndarray:
        redundant = current.shape[1] - load.shape[-1]
        layout, split = {"ranks": self.ranks, "redundant": redundant, "nodes": self.nodes}, self._splits(load, current)
        return plan_placement(load, **layout, groups=self.groups, current=current, tolerance=tolerance, split=split)

    def _peaks(self, load: np.ndarray, placement: np.ndarray) -> np.ndarray:
        """Return the busiest rank's routes, [steps, layers]."""
        return (self._rank_loads(load, placement) / rank_shares(self.ranks, self.slowness)).max(axis=2)

    def _splits(self, load: np.ndarray, placement: np.ndarray) -> bool:
        # Planning for the split saves moves, and where they are free, even shares leave it less to do.
        return self.split and self.move_cost > 0 and placement.shape[1] > load.shape[-1]

    def _rank_loads(self, load: np.ndarray, placement: np.ndarray) -> np.ndarray:
        if self._splits(load, placement):
            held = placement.reshape(len(placement), self.ranks, -1)
            by_row = [
                [by_local_split(own[None], rows, 1, self.slowness) for own, rows in zip(part, held, strict=True)]
                for part in load
            ]
            return np.reshape(by_row, (len(load), *held.shape)).sum(axis=3)
        if self.static:
            return static_rank_loads(load, placement, self.ranks, self.nodes)
        return rank_loads(load, placement, self.ranks)
