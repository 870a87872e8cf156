"""What the parts that plan between steps are given. It needs no torch, since a replay runs those parts too."""

from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

Result = TypeVar("Result")

PREFILL, DECODE = PHASES = ("prefill", "decode")
# Decode's windows double from this many steps, so that a new server soon has figures and a table.
FIRST_WINDOW = 4


class Window(NamedTuple):
    """Some steps of one phase. routes: [layers, experts] all ranks', once they have been summed."""

    phase: str
    steps: int
    routes: Future[np.ndarray]


class PlanRejectedError(Exception):
    """It is raised on every rank at the same step."""


class Planner(Protocol):
    def run(self, plan: Callable[[], Result], digest: Callable[[Result], int] = ...) -> Generator[None, None, Result]:
        """All ranks start this at the same step, and advance it once a step. It returns on all at the same step.

        digest: of what must be the same on every rank.
        """
