"""Play all the ranks' parts of planning and voting in one process."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sglang_ep.balancing.interfaces import Share

# Says during how many steps a plan is made, 1 or more. It is given the job, and the slowest share's seconds here.
PlanSteps = Callable[[str, float], int]


class LocalRanks:
    """The controller's `Ranks` in a replay. A plan is made at once, and held back for as long as a server would take.

    steps: those that have run, which the replay keeps up to date.
    """

    def __init__(self, plan_steps: PlanSteps) -> None:
        self._plan_steps, self.steps = plan_steps, 0

    def vote(self, values: Sequence[int]) -> Callable[[], Sequence[int]]:
        return lambda: values

    def plan(self, job: str, shares: Sequence[Callable[[], Share]]) -> "_HeldBack":
        planned = [share() for share in shares]
        return _HeldBack(self, self.steps + self._plan_steps(job, max(share.seconds for share in planned)), planned)


@dataclass
class _HeldBack:
    ranks: LocalRanks
    until: int
    shares: list[Share]

    def done(self) -> bool:
        return self.ranks.steps >= self.until

    def result(self) -> list[Share]:
        return self.shares
