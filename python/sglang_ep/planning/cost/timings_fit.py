"""Fit `Timings` to measured times, and say how well it predicts those that it has not seen."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from sglang_ep.planning.cost.model_shape import MODELS
from sglang_ep.planning.cost.timings import NODE_SIZE, POWERS, Experts, Link, Timings

V3 = MODELS["v3"]
JUDGED_RANKS = (8, 16, 32)


class TimedCases(NamedTuple):
    """Each is [rows]: the ranks, the tokens of each, and the microseconds, with even routes."""

    ranks: np.ndarray
    tokens: np.ndarray
    time: np.ndarray

    def where(self, chosen: np.ndarray) -> "TimedCases":
        return TimedCases(*(column[chosen] for column in self))


class Case(NamedTuple):
    """One layer's experts, dispatch and combine."""

    phase: str
    ranks: int
    tokens: int
    measured_us: float
    predicted_us: float

    @property
    def error(self) -> float:
        return self.predicted_us / self.measured_us - 1


def fit(
    name: str, memory_gb: float, experts: dict[str, TimedCases], links: dict[str, TimedCases]
) -> tuple[Timings, list[Case]]:
    """experts, links: by phase. Each case is predicted by a fit that had no row of its size, on any number of ranks."""
    cases: list[Case] = []
    for fold in range(2):

        def seen(rows: TimedCases, fold: int = fold) -> TimedCases:
            return rows.where(np.log2(rows.tokens).astype(int) % 2 == fold)

        partial = _fit(name, memory_gb, *({key: seen(rows) for key, rows in by.items()} for by in (experts, links)))
        for phase in experts:
            cases += _cases(partial, phase, seen(experts[phase], 1 - fold), links[phase])
    if not cases:
        raise ValueError(f"no size has times for both the experts and DeepEP on {JUDGED_RANKS} ranks")
    error = float(np.quantile([abs(case.error) for case in cases], 0.9))
    return replace(_fit(name, memory_gb, experts, links), error=round(error, 3)), sorted(cases)


def _fit(name: str, memory_gb: float, experts: dict[str, TimedCases], links: dict[str, TimedCases]) -> Timings:
    by_nodes = {
        phase: {int(ranks) // NODE_SIZE: _fit_link(rows.where(rows.ranks == ranks)) for ranks in np.unique(rows.ranks)}
        for phase, rows in links.items()
    }
    return Timings(name, memory_gb, 0, {phase: _fit_experts(phase, rows) for phase, rows in experts.items()}, by_nodes)


def _expert_time(experts: Experts, phase: str, rows: TimedCases) -> np.ndarray:
    routes = rows.tokens * V3.top_k
    return experts.time(routes, np.minimum(routes, V3.experts / rows.ranks), rows.tokens * rows.ranks, POWERS[phase])


def _fit_experts(phase: str, rows: TimedCases) -> Experts:
    start = [20, 10, 0.1] + ([0.01, rows.time.min()] if phase == "prefill" else [])
    return Experts(*_least_relative_error(lambda values: _expert_time(Experts(*values), phase, rows), start, rows))


def _fit_link(rows: TimedCases) -> Link:
    return Link(*_least_relative_error(lambda link: link[0] + link[1] * V3.top_k * rows.tokens, [50, 0.1], rows))


def _least_relative_error(
    predict: Callable[[np.ndarray], np.ndarray], start: list[float], rows: TimedCases
) -> list[float]:
    if len(rows.time) < len(start):
        raise ValueError("it has too few sizes to fit half of them and judge by the rest")
    # Errors beyond a twentieth count for less, so that a stray measurement does not move the fit.
    found = least_squares(
        lambda values: np.log(predict(values) / rows.time), start, bounds=(0, np.inf), x_scale=start, loss="soft_l1",
        f_scale=0.05,
    )  # fmt: skip
    return [float(f"{value:.3g}") for value in found.x.round(6)]


def _cases(timings: Timings, phase: str, experts: TimedCases, links: TimedCases) -> Iterator[Case]:
    for ranks, tokens in sorted(set(zip(experts.ranks.tolist(), experts.tokens.tolist(), strict=True))):
        own, carried = (rows.where((rows.ranks == ranks) & (rows.tokens == tokens)) for rows in (experts, links))
        if ranks in JUDGED_RANKS and len(carried.time):
            link = timings.link(phase, ranks // NODE_SIZE)
            predicted = _expert_time(timings.experts[phase], phase, own)[0] + link.fixed_us
            predicted += link.route_us * V3.top_k * tokens
            yield Case(phase, ranks, tokens, float(own.time.mean() + carried.time.mean()), float(predicted))
