"""What a trial has found so far."""

import math
from collections import defaultdict
from typing import Any

from sglang_ep.balancing.timing.step_times import StepTimes, parts_of
from sglang_ep.balancing.trial.estimate import Estimate, Step
from sglang_ep.balancing.windows import PHASES
from sglang_ep.config import BASELINE, ON

# It is sure after so many pairs, once the interval reaches no further than 1%, or than a fifth of the difference.
# Stopping as soon as an interval left out 1 would find gains that are not there.
_SURE_PAIRS, _PRECISION, _OF_DIFFERENCE = 6, 0.01, 0.2
# A phase that takes less of the time than this is not waited for.
_NEGLIGIBLE = 0.05


class TrialResults:
    """figures: in JSON's types. They are replaced whole after each pair of blocks, so any thread may read them."""

    def __init__(self, number: int) -> None:
        self._estimates = {phase: Estimate() for phase in PHASES}
        self._timed: dict[tuple[str, str], list[tuple[float, ...]]] = defaultdict(list)
        self._history: dict[str, list[list[float]]] = defaultdict(list)
        self._number, self._pairs = number, 0
        self._update()

    def add(self, phase: str, step: Step) -> None:
        self._estimates[phase].add(step)

    def add_parts(self, side: str, step: StepTimes) -> None:
        self._timed[step.phase, side].append(step.parts)

    def end_pair(self) -> None:
        for estimate in self._estimates.values():
            estimate.end_pair()
        self._pairs += 1
        self._update()

    def _update(self) -> None:
        by_phase = {phase: estimate.result() for phase, estimate in self._estimates.items()}
        for phase, found in by_phase.items():
            if found["speed_up"]:
                self._history[phase].append([self._pairs, found["speed_up"], found["low"], found["high"]])
            found["history"] = list(self._history[phase])
            found["time"] = {side: parts_of(self._timed[phase, side]) for side in (BASELINE, ON)}
        seconds = sum(found["seconds"] for found in by_phase.values())
        main = [found for found in by_phase.values() if found["seconds"] > _NEGLIGIBLE * seconds]
        sure = bool(main) and all(map(_is_sure, main))
        self.figures: dict[str, Any] = {"number": self._number, "pairs": self._pairs, "sure": sure, **by_phase}


def _is_sure(found: dict[str, Any]) -> bool:
    if found["pairs"] < _SURE_PAIRS or not found["speed_up"]:
        return False
    reach = math.log(found["high"] / found["speed_up"])
    return reach <= max(_PRECISION, _OF_DIFFERENCE * abs(math.log(found["speed_up"])))
