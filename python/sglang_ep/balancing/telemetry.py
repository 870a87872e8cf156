"""Our Prometheus metrics, and the figures of where the time goes."""

import json
import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple, cast

import numpy as np

from sglang_ep.balancing.windows import PHASES, PLANS
from sglang_ep.config import MODES, TRIAL
from sglang_ep.planning.cost.measured import Measured, Work

SKIP_REASONS = ("balanced", "not_worth_it", "no_load", "failed")
TRIAL_FIGURES = ("speed_up", "low", "high")
# A trial's figures while it cannot tell, and a phase's before the first pair of blocks.
NO_INTERVAL: dict[str, Any] = dict.fromkeys(TRIAL_FIGURES)
NO_STEPS = NO_INTERVAL | {"steps": 0, "pairs": 0, "seconds": 0.0}
AUDITED = ("experts", "routes")


class Metrics:
    """One rank keeps them, and they cover all ranks."""

    def __init__(self) -> None:
        # Only now: the library looks for SGLang's multiprocess folder when it is imported.
        from prometheus_client import Counter, Gauge, Summary

        gauge = partial(Gauge, multiprocess_mode="mostrecent")
        self.balancedness = gauge(
            "sglang_ep_phase_balancedness", "Mean rank load over the busiest rank's, of late.", ["phase", "stage"]
        )
        self.crossings = gauge(
            "sglang_ep_crossings_per_token", "Slow links that a token crosses in a layer, of late.", ["phase", "stage"]
        )
        self.step_share = gauge("sglang_ep_step_share", "Each part's share of a step, of late.", ["phase", "part"])
        self.slowness = gauge("sglang_ep_rank_slowness", "A rank's time for its load over a typical one's.", ["rank"])
        self.costs = gauge("sglang_ep_cost_seconds", "What a route, a crossing and a move take.", ["of"])
        self.trial = gauge("sglang_ep_trial", "The last trial's speed-up, and its interval.", ["phase", "figure"])
        self.mode = gauge("sglang_ep_mode", "1 for the mode that is in effect.", ["mode"])
        self.memory = gauge("sglang_ep_memory_bytes", "Device memory that balancing takes on each rank.", ["use"])
        self.steps = Counter("sglang_ep_steps", "Steps whose balance has been measured.", ["phase"])
        self.planner = Summary("sglang_ep_planner_seconds", "Time spent planning.", ["planner"])
        # Prometheus keeps the label `job` for itself.
        self.late = Counter("sglang_ep_late_jobs", "Background jobs that missed their deadline.", ["work"])
        self.copies = Counter("sglang_ep_prefetch_copies", "Experts copied into prefetch slots.")
        self.hits = Counter("sglang_ep_prefetch_slot_hits", "Uses of a prefetch slot that needed no copy.")
        self.moves = Counter("sglang_ep_moves", "Experts that a rebalance brought to a rank that lacked them.")
        self.rebalances = Counter("sglang_ep_rebalances", "Rebalances carried out.")
        self.skipped = Counter("sglang_ep_skipped_rebalances", "Rebalances not carried out.", ["reason"])
        self.audited = Counter("sglang_ep_audited", "Experts in rows, and routes, that the audit has checked.", ["of"])
        # An alert cannot see the first increase of a series that did not exist before.
        for metric, labels in (
            (self.planner, ("step", *PLANS)),
            (self.skipped, SKIP_REASONS),
            (self.late, ("counts", *PLANS, "save")),
            (self.audited, AUDITED),
            (self.steps, PHASES),
            (self.mode, (*MODES, TRIAL)),
        ):
            for label in labels:
                metric.labels(label)
        for phase, figure in product(PHASES, TRIAL_FIGURES):
            self.trial.labels(phase, figure).set(math.nan)


class _Unexported:
    """Stands for any metric, and any of its methods."""

    def __getattr__(self, _: str) -> "_Unexported":
        return self

    def __call__(self, *_: object) -> "_Unexported":
        return self


NO_METRICS = cast(Metrics, _Unexported())


# Divide a timed step into compute, waiting for the busiest rank, links, and the rest.


DISPATCH, EXPERTS, COMBINE = SPANS = range(3)
PARTS = ("compute", "waiting", "links", "other")


class StepTimes(NamedTuple):
    """parts: the microseconds in each of PARTS. work: of the layers that were timed."""

    phase: str
    parts: tuple[float, ...]
    work: Work


def divide(
    phase: str, step_us: float, spans_us: np.ndarray, by_row: np.ndarray, crossings: np.ndarray, layers: int
) -> StepTimes:
    """Divide a step, of whose `layers` MoE layers the timed ones stand for all.

    spans_us: [timed, ranks, SPANS]. by_row: [timed, ranks, rows] the routes. crossings: [timed] as `Work` has them.
    """
    experts = spans_us[..., EXPERTS]
    mean, longest = experts.mean(axis=1), experts.max(axis=1)
    # A rank's dispatch includes its wait for the last to arrive, and its combine that for the busiest.
    # The last to arrive has waited only for the busiest rank and for the links.
    least = spans_us[..., DISPATCH].min(axis=1) + spans_us[..., COMBINE].min(axis=1)
    links = np.maximum(spans_us.sum(axis=2).min(axis=1) - longest, least)
    moe = np.array([mean.sum(), (longest - mean).sum(), links.sum()]) * layers / len(spans_us)
    moe *= min(step_us / max(moe.sum(), 1e-9), 1)
    loads = by_row.sum(axis=(0, 2)), np.count_nonzero(by_row, axis=(0, 2))
    work = Work(experts.sum(axis=0), *loads, float(links.sum()), float(crossings.sum()))
    return StepTimes(phase, (*moe.tolist(), max(float(step_us - moe.sum()), 0)), work)


def parts_of(steps: Sequence[tuple[float, ...]]) -> dict[str, float] | None:
    """Give some steps' number, their mean time, and each part's share of it. steps: each one's `parts`."""
    if not steps:
        return None
    sums = np.sum(steps, axis=0)
    shares = dict(zip(PARTS, (sums / sums.sum()).tolist(), strict=True))
    return {"steps": len(steps), "step_ms": float(sums.sum() / len(steps) / 1e3), **shares}


# What the outside sees of the time: where it goes, the measured costs, and the last trial.


# The shares are those of so many timed steps.
_RECENT = 16


class TimeFigures:
    """parts: by phase, from `parts_of`. trial: the last one's figures, on the first rank."""

    def __init__(self, metrics: Metrics, log: Callable[..., None]) -> None:
        self._metrics, self._log = metrics, log
        self._recent = {phase: deque[tuple[float, ...]](maxlen=_RECENT) for phase in PHASES}
        self.parts: dict[str, dict[str, float] | None] = dict.fromkeys(PHASES)
        self.measured = Measured()
        self.trial: dict[str, Any] | None = None

    def timed(self, step: StepTimes) -> None:
        self._recent[step.phase].append(step.parts)
        self._update(step.phase)

    def restart(self) -> None:
        for phase, steps in self._recent.items():
            steps.clear()
            self._update(phase)

    def fitted(self, measured: Measured, ranks: int) -> None:
        if measured.slowness != self.measured.slowness:
            slow = ", ".join(f"rank {rank} takes {own:.2f}x" for rank, own in enumerate(measured.slowness) if own != 1)
            self._log("Of a typical rank's time for the same load, %s", slow or "every rank takes as much")
        self.measured = measured
        for rank, own in enumerate(measured.slowness or [1] * ranks):
            self._metrics.slowness.labels(rank).set(own)
        for name, routes in (("route", 1), ("crossing", measured.crossing), ("move", measured.move)):
            self._metrics.costs.labels(name).set(routes * measured.route_us / 1e6 or math.nan)

    def tried(self, figures: dict[str, Any]) -> None:
        self.trial = figures
        for phase, figure in product(PHASES, TRIAL_FIGURES):
            self._metrics.trial.labels(phase, figure).set(figures[phase][figure] or math.nan)

    def log_trial(self) -> None:
        if self.trial:
            found = {name: self.trial.get(name) for name in ("pairs", "sure", "faster", "overall", "clients", "cost")}
            self._log("sglang-ep's trial found %s", json.dumps(found))

    def _update(self, phase: str) -> None:
        self.parts[phase] = shares = parts_of(self._recent[phase])
        for part in PARTS:
            self._metrics.step_share.labels(phase, part).set(shares[part] if shares else math.nan)
