"""The mode that a rank has been asked for, and the step from which all ranks run it."""

import torch
import torch.distributed as dist

from sglang_ep.config import MODES


class ModeSwitch:
    """asked: the last that this rank has heard of. since: the first step of `mode`, counted from 0."""

    def __init__(self, mode: str, group: dist.ProcessGroup | None = None) -> None:
        """group: all the ranks, on the host, if a request may reach them at different steps. They then vote."""
        self.mode = self.asked = mode
        self.steps = self.since = 0
        self._group, self._requests = group, 0
        self._vote: tuple[dist.Work, torch.Tensor] | None = None

    def ask(self, mode: str) -> None:
        self.asked, self._requests = mode, self._requests + 1

    def before_step(self) -> bool:
        """Returns whether the mode has changed."""
        agreed = self._agree(self._group) if self._group else self.asked
        if changed := agreed != self.mode:
            self.mode, self.since = agreed, self.steps
        self.steps += 1
        return changed

    def _agree(self, group: dist.ProcessGroup) -> str:
        # Requests arrive in order, so the lowest vote is for the last one that every rank has had.
        own = torch.tensor(self._requests * len(MODES) + MODES.index(self.asked), device="cpu")
        last, self._vote = self._vote, (dist.all_reduce(own, dist.ReduceOp.MIN, group, async_op=True), own)
        if not last:
            return self.mode
        # The votes are read a step later, so that no rank waits for them.
        voting, lowest = last
        voting.wait()
        return MODES[int(lowest) % len(MODES)]
