"""The costs that a server has measured, and how they are fitted to its steps' times.

A figure changes only if each quarter of the recent steps, taken alone, puts it well to the same side. So neither noise
nor a passing disturbance changes a plan.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

LEAST_STEPS, LEAST_MOVES = 32, 8
# How far to that side, as a ratio: for a rank's speed, and for the others. And how far apart the quarters may be.
_RANK_MARGIN, _MARGIN, _WIDEST = 1.08, 1.25, 2
# A time is taken to be a rate times (work + a fixed part). These fixed parts are tried, in units of the mean work.
_FIXED_PARTS = np.geomspace(0.01, 16, 28)
# One is ruled out if its log-likelihood is this far below the best one's.
_RULED_OUT = 4
# Steps, and ranks' loads, that are smaller than this part of the large ones say little about those.
_SMALLEST = 1 / 8


class Measured(NamedTuple):
    """0 for what is not sure yet.

    prefill_route_us, decode_route_us: a further route's time on a rank. crossing, move: as `Costs` has them, in routes.
    slowness: each rank's time for its load over a typical rank's, or none while all are alike.
    """

    prefill_route_us: float = 0
    decode_route_us: float = 0
    crossing: float = 0
    move: float = 0
    slowness: tuple[float, ...] = ()

    @property
    def route_us(self) -> float:
        """The unit of `crossing` and `move`."""
        return self.prefill_route_us or self.decode_route_us

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self[:4], np.float64), np.array(self.slowness, np.float64)

    @classmethod
    def of(cls, figures: np.ndarray, slowness: np.ndarray) -> "Measured":
        prefill, decode, crossing, move = figures.tolist()
        return cls(prefill, decode, crossing, move, tuple(slowness.tolist()) if (slowness != 1).any() else ())


class Work(NamedTuple):
    """One step's timed layers, added up. Times are in microseconds.

    experts_us, routes, active: [ranks] the experts' time, their routes, and the rows that had any.
    links_us: of dispatch and combine. crossings: from the unit that sent most, for each of its ranks; 0 if unknown.
    """

    experts_us: np.ndarray
    routes: np.ndarray
    active: np.ndarray
    links_us: float
    crossings: float


def fit_costs(prefill: Sequence[Work], decode: Sequence[Work], moves_us: Sequence[float], old: Measured) -> Measured:
    """Fit the costs to recent steps, oldest first. moves_us: what one move over the slowest link has taken."""
    new, prefill, decode = old, _usable(prefill), _usable(decode)
    if decode:
        rates = _expert_rates(decode)
        # Reading weights takes much of a decode step, so a route's cost is known only if that part is.
        new = new._replace(decode_route_us=_settle(old.decode_route_us, _quarters(rates.mean(axis=2))))
    if prefill:
        rates = _expert_rates(prefill)
        # If all steps are of one size, the fixed part is unknown. The least that fits is right for full batches.
        route = rates[0].mean(axis=1)
        new = new._replace(prefill_route_us=_settle(old.prefill_route_us, _quarters(route)))
        links_us, crossings = np.array([(step.links_us, step.crossings) for step in prefill]).T[..., None]
        if links_us.all() and crossings.all():
            crossing = _rates(links_us, crossings, np.ones_like(crossings))[0, :, 0]
            new = new._replace(crossing=_settle(old.crossing, _quarters(crossing - route)))
    if prefill or decode:
        new = new._replace(slowness=_slowness(old.slowness, rates))
    if new.route_us and len(moves_us) >= LEAST_MOVES:
        new = new._replace(move=_settle(old.move, _quarters(np.log(moves_us) - np.log(new.route_us))))
    return new


def _usable(steps: Sequence[Work]) -> list[Work]:
    """Return none, if there are too few."""
    large = np.quantile([step.routes.mean() for step in steps] or [0], 0.9)
    usable = [
        step
        for step in steps
        if step.routes.mean() > _SMALLEST * large
        and step.routes.min() > _SMALLEST * step.routes.mean()
        and step.experts_us.min() > 0
    ]
    return usable if len(usable) >= LEAST_STEPS else []


def _expert_rates(steps: list[Work]) -> np.ndarray:
    times, routes, active = (np.array(column, np.float64) for column in list(zip(*steps, strict=True))[:3])
    return _rates(times, routes, active)


def _rates(times: np.ndarray, work: np.ndarray, fixed: np.ndarray) -> np.ndarray:
    """Return the rates' logarithms, [parts, steps, ranks], for each fixed part that is not ruled out, the least first.

    The arguments are [steps, ranks]. fixed: what the fixed part is in proportion to.
    """
    rates = np.log(times / (work + _FIXED_PARTS[:, None, None] * fixed * work.mean() / fixed.mean()))
    spread = np.abs(rates - np.median(rates, axis=1, keepdims=True)).mean(axis=(1, 2)) + 1e-4
    return np.asarray(rates[len(times) * np.log(spread / spread.min()) <= _RULED_OUT])


def _quarters(logs: np.ndarray) -> np.ndarray:
    """logs: [..., steps]. Returns [4, ...] the median of each quarter of the steps, and not its logarithm."""
    return np.exp([np.median(quarter, axis=-1) for quarter in np.array_split(logs, 4, axis=-1)])


def _settle(old: float, quarters: np.ndarray) -> float:
    lowest, highest = quarters.min(), quarters.max()
    if highest <= _WIDEST * lowest and (lowest > old * _MARGIN or highest < old / _MARGIN):
        return float(f"{np.median(quarters):.3g}")
    return old


def _slowness(old: tuple[float, ...], rates: np.ndarray) -> tuple[float, ...]:
    """A rank's figure changes only if no fixed part that fits would explain its times otherwise."""
    # What slows all ranks in a step cancels.
    quarters = _quarters((rates - rates.mean(axis=2, keepdims=True)).swapaxes(1, 2))
    # Of two ranks, the quicker is the typical one.
    quarters /= np.quantile(quarters, 0.5, axis=2, keepdims=True, method="lower")
    before, found = np.array(old or [1.0] * rates.shape[2]), np.median(quarters[:, 0], axis=0).round(2)
    lowest, highest = quarters.min(axis=(0, 1)), quarters.max(axis=(0, 1))
    found[(lowest <= _RANK_MARGIN) & (highest >= 1 / _RANK_MARGIN)] = 1
    new = np.where((lowest > before * _RANK_MARGIN) | (highest < before / _RANK_MARGIN), found, before)
    # A rank whose figure was close to 1 must be able to get back there too.
    new[np.abs(np.log(quarters)).max(axis=(0, 1)) < np.log(_RANK_MARGIN) / 2] = 1
    return tuple(new.tolist()) if (new != 1).any() else ()


# Ranks that differ in speed, and the routes that each should then take.


# A rank that is slower than this is planned for as if it were not. It should be replaced.
_SLOWEST = 3


def rank_shares(ranks: int, slowness: Sequence[float] = ()) -> np.ndarray:
    """Return each rank's routes over the mean, if all are to finish together. float32 [ranks].

    slowness: each one's time for a route over a typical rank's, or none if all are alike.
    """
    speeds = 1 / np.clip(slowness if len(slowness) else np.ones(ranks), 1 / _SLOWEST, _SLOWEST)
    return (speeds / speeds.mean()).astype(np.float32)
