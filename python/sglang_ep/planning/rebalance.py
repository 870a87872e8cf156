"""Whether a rebalance will repay its moves, and which layers' will."""

from collections import deque
from dataclasses import dataclass

import numpy as np

from sglang_ep.planning.expected_routes import by_local_split
from sglang_ep.planning.metrics import arrivals, balancedness, rank_loads
from sglang_ep.planning.placement.plan import plan_placement
from sglang_ep.planning.plain_dispatch import static_rank_loads

_TOLERANCE = 0.005
# Looser plans move less, and a layer takes whichever nets it the most.
_LOOSER = (0.02, 0.08)
# The local split falls a little short of the best one, so that a plan for it may have to aim higher.
_FOR_SPLIT = (0.02, _TOLERANCE, 0)
# Counts vary by about their square root, and a difference of two doubled halves by up to twice that.
_NOISE = 2.5
# A load that did not repay a rebalance is remembered for this many steps, in this many parts, in case it lasts.
_MEMORY_STEPS, _MEMORY_PARTS = 1000, 16


@dataclass(frozen=True)
class Decision:
    """placement: [layers, slots]. before, after: balancedness. skipped: the metric's label, or empty."""

    placement: np.ndarray
    before: float
    after: float
    skipped: str = ""
    why: str = ""


@dataclass
class RebalancePolicy:
    """move_cost: in routes. threshold: no rebalance above this balancedness.

    static: routes go where SGLang's `static` dispatch sends them, and are not shared evenly among replicas.
    split: they go where `balanced` sends them.
    The rest are `plan_placement`'s.
    """

    ranks: int
    move_cost: float
    nodes: int = 1
    groups: int | None = None
    threshold: float = 1.0
    static: bool = False
    split: bool = False

    def __post_init__(self) -> None:
        self._windows: deque[tuple[np.ndarray, int]] = deque()

    def forget(self) -> None:
        self._windows.clear()

    def decide(self, counts: np.ndarray, steps: int, current: np.ndarray) -> Decision:
        """counts: [parts, layers, experts] the routes of the `steps` steps since the last call. Deterministic."""
        load, steps = self._remember(counts, steps)
        before = self._balance(load, current)
        if not load.any():
            return Decision(current, before, before, "no_load", "no routes were recorded")
        if before > min(self.threshold, 1 - _TOLERANCE):
            return Decision(current, before, before, "balanced", f"balancedness {before:.3f} is high enough")

        # Plans are fitted to a random half of the routes and judged on the rest, so that noise shows no gain.
        fitted = np.random.default_rng(0).binomial(load, 0.5)
        judged, totals = load - fitted, fitted.sum(axis=0)
        trials = [(totals, tolerance) for tolerance in (*reversed(_LOOSER), _TOLERANCE)] + [(fitted, _TOLERANCE)]
        if self._splits(load, current):
            trials = [(totals, tolerance) for tolerance in _FOR_SPLIT]
        plans = np.stack([current, *(self._plan(half, current, tolerance) for half, tolerance in trials)])
        peaks = np.stack([2 * self._rank_loads(judged, plan).max(axis=2).sum(axis=0) for plan in plans])
        # Ranks receive at the same time, so a layer's moves cost what those of its busiest receiver do.
        costs = np.stack([self.move_cost * arrivals(current, plan, self.ranks).max(axis=1) for plan in plans])
        # A load that has lasted n steps is expected to last n more. A gain within the judging's noise is none.
        hurdles = np.maximum(costs, (costs > 0) * _NOISE * np.sqrt(peaks[0]))
        placement = plans[(peaks + hurdles).argmin(axis=0), np.arange(len(current))]
        if (placement == current).all():
            gain, cost = max(peaks[0].sum() - peaks[-2].sum(), 0), costs[-2].sum()
            why = (
                f"the gain will not repay the moves: at balancedness {before:.3f} over {steps} steps, "
                f"it would take {gain:.0f} routes off the busiest ranks, and they would cost {cost:.0f}"
                + (", but a gain so small may be noise" if gain > cost else "")
            )
            return Decision(current, before, before, "not_worth_it", why)
        self.forget()
        return Decision(placement, before, self._balance(load, placement))

    def next_placement(self, counts: np.ndarray, steps: int, current: np.ndarray) -> np.ndarray:
        return self.decide(counts, steps, current).placement

    def _remember(self, counts: np.ndarray, steps: int) -> tuple[np.ndarray, int]:
        self._windows.append((counts, steps))
        while len(self._windows) > 1 and sum(length for _, length in self._windows) > _MEMORY_STEPS:
            self._windows.popleft()
        if len(self._windows) > _MEMORY_PARTS:
            # Short windows would otherwise pile up: join the two shortest neighbours.
            lengths = np.array([length for _, length in self._windows])
            index = int((lengths[:-1] + lengths[1:]).argmin())
            (first, _), (second, _) = self._windows[index], self._windows[index + 1]
            self._windows[index] = first + second, int(lengths[index : index + 2].sum())
            del self._windows[index + 1]
        parts = np.concatenate([window for window, _ in self._windows])
        starts = np.arange(0, len(parts), -(-len(parts) // _MEMORY_PARTS))
        return np.add.reduceat(parts, starts), sum(length for _, length in self._windows)

    def _plan(self, load: np.ndarray, current: np.ndarray, tolerance: float) -> np.ndarray:
        redundant = current.shape[1] - load.shape[-1]
        layout, split = {"ranks": self.ranks, "redundant": redundant, "nodes": self.nodes}, self._splits(load, current)
        return plan_placement(load, **layout, groups=self.groups, current=current, tolerance=tolerance, split=split)

    def _balance(self, load: np.ndarray, placement: np.ndarray) -> float:
        return balancedness(self._rank_loads(load, placement))

    def _splits(self, load: np.ndarray, placement: np.ndarray) -> bool:
        # Planning for the split saves moves, and where they are free, even shares leave it less to do.
        return self.split and self.move_cost > 0 and placement.shape[1] > load.shape[-1]

    def _rank_loads(self, load: np.ndarray, placement: np.ndarray) -> np.ndarray:
        if self._splits(load, placement):
            held = placement.reshape(len(placement), self.ranks, -1)
            by_row = [
                [by_local_split(own[None], rows, 1) for own, rows in zip(part, held, strict=True)] for part in load
            ]
            return np.reshape(by_row, (len(load), *held.shape)).sum(axis=3)
        if self.static:
            return static_rank_loads(load, placement, self.ranks, self.nodes)
        return rank_loads(load, placement, self.ranks)
