"""What the outside sees of the time: where it goes, the measured costs, and the last trial."""

import json
import math
from collections import deque
from collections.abc import Callable
from itertools import product
from typing import Any

from sglang_ep.balancing.telemetry.metrics import TRIAL_FIGURES, Metrics
from sglang_ep.balancing.timing.step_times import PARTS, StepTimes, parts_of
from sglang_ep.balancing.windows import PHASES
from sglang_ep.planning.cost.measured import Measured

# The shares are those of so many timed steps.
_RECENT = 16


class TimeFigures:
    """parts: by phase, from `parts_of`. trial: the last one's figures, on the first rank."""

    def __init__(self, metrics: Metrics | None, log: Callable[..., None]) -> None:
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
        if self._metrics:
            for rank, own in enumerate(measured.slowness or [1] * ranks):
                self._metrics.slowness.labels(rank).set(own)
            for name, routes in (("route", 1), ("crossing", measured.crossing), ("move", measured.move)):
                self._metrics.costs.labels(name).set(routes * measured.route_us / 1e6 or math.nan)

    def tried(self, figures: dict[str, Any]) -> None:
        self.trial = figures
        if self._metrics:
            for phase, figure in product(PHASES, TRIAL_FIGURES):
                self._metrics.trial.labels(phase, figure).set(figures[phase][figure] or math.nan)

    def log_trial(self) -> None:
        if self.trial:
            found = {name: self.trial.get(name) for name in ("pairs", "sure", "faster", "overall", "clients", "cost")}
            self._log("sglang-ep's trial found %s", json.dumps(found))

    def _update(self, phase: str) -> None:
        self.parts[phase] = shares = parts_of(self._recent[phase])
        if self._metrics:
            for part in PARTS:
                self._metrics.step_share.labels(phase, part).set(shares[part] if shares else math.nan)
