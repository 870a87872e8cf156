"""Divide a timed step into compute, waiting for the busiest rank, links, and the rest."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sglang_ep.planning.cost.measured import Work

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
