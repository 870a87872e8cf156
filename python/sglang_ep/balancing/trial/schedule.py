"""A trial's schedule. It goes by steps, so that every rank follows the same one."""

import itertools
import random
from collections.abc import Callable, Iterator

from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.eplb.schedule import EplbSchedule
from sglang_ep.balancing.interfaces import LaggedVote, Ranks, Times
from sglang_ep.balancing.requests import TrialRequest
from sglang_ep.balancing.windows import LENGTHS
from sglang_ep.config import BASELINE, ON

COUNTING, PLANNING, MOVING, SETTLING, MEASURING = "counting", "planning", "moving", "settling", "measuring"
# As `LENGTHS` counts steps: the load that a new server first gathers, a block, and the wait before one.
# Decode's table is planned within that wait. The slots need a whole block, but only once.
_LEAST_LOAD, _BLOCK, _SETTLING = 320, 64, 24
# Where the requests are balanced too, a prefill server's queues take this long to become a side's own.
_BLOCK_FOR_QUEUES, _SETTLING_FOR_QUEUES = 512, 192
# Blocks grow by their first length after so many pairs, so that a long trial moves fewer weights.
_PAIRS_A_LENGTH = 16


class Trial:
    """Runs pairs of blocks, one on each side, in random order.

    stage: what the step that is running is for. planned: both sides have a placement for the recent load.
    """

    def __init__(
        self,
        request: TrialRequest,
        seed: int,
        deployment: Deployment,
        eplb: EplbSchedule | None,
        serve: Callable[[str], None],
        times: Times,
        ranks: Ranks,
    ) -> None:
        """serve: changes sides."""
        self.request, self._random, self._interval, self._eplb = request, random.Random(seed), deployment.interval, eplb
        queues = deployment.config.plan.requests and deployment.prefills
        self._block, self._settling = (_BLOCK_FOR_QUEUES, _SETTLING_FOR_QUEUES) if queues else (_BLOCK, _SETTLING)
        self._serve, self._times, self._over = serve, times, LaggedVote(ranks.vote)
        self._stages, self.stage, self.planned = self._run(), COUNTING, False
        self._steps = self._length = 0
        times.begin_trial(request.number, queues)

    def before_step(self, phase: str) -> bool:
        """Returns False if the trial is over, which it is once any rank has said so."""
        if any(self._over.result()):
            return False
        self._over.post([not self.request.running or self._times.is_sure()])
        self.stage = next(self._stages)
        self._steps, self._length = self._steps + 1, self._length + LENGTHS[phase]
        return True

    def _run(self) -> Iterator[str]:
        """Yield each step's stage."""
        eplb, planned_at, last = self._eplb, -self._interval, ""
        while eplb and eplb.recent.steps < self._interval and eplb.recent.length < _LEAST_LOAD:
            yield COUNTING
        for pair in itertools.count():
            # Both are planned from the same load, and so grow stale alike.
            if eplb and self._steps - planned_at >= self._interval:
                eplb.refit_both()
                while eplb.planning:
                    yield PLANNING
                planned_at, last, self.planned = self._steps, "", True
            for side in self._random.sample((ON, BASELINE), 2):
                if side != last:
                    self._serve(last := side)
                    while eplb and not eplb.settled:
                        yield MOVING
                    yield from self._lasting(SETTLING, max(self._settling, _BLOCK * (not pair)))
                yield from self._lasting(MEASURING, self._block * (1 + pair // _PAIRS_A_LENGTH))
            self._times.end_pair()

    def _lasting(self, stage: str, length: int) -> Iterator[str]:
        end = self._length + length
        while self._length < end:
            yield stage
