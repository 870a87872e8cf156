"""Work that all ranks do alike, off the serving thread: summing counts, and planning."""

import logging
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from sglang_ep.eplb import jobs
from sglang_ep.eplb.steps import PlanRejectedError, Result

logger = logging.getLogger(__name__)

_CATCH_UP_SECONDS = 0.1


class RankSum:
    """Sums device tensors over the ranks, with no wait on the serving thread. All ranks make the same calls.

    group: all the ranks, on the host. Nothing else may use it, since its collectives come from another thread.
    """

    def __init__(self, group: dist.ProcessGroup, device: torch.device, late: jobs.Late = lambda *_: None) -> None:
        module = torch.get_device_module(device)
        # By default, a thread that waits for a CUDA event spins.
        self._new_event = partial(module.Event, blocking=True) if device.type == "cuda" else module.Event
        self._group, self._thread = group, ThreadPoolExecutor(1, "ep-counts", module.set_device, (device,))
        self._last: tuple[torch.Event, Future[Any]] | None = None
        # When each sum that is under way was asked for.
        self._late, self._asked_at, self._warned_at = late, deque[float](), 0.0

    def submit(self, tensors: Sequence[torch.Tensor], then: Callable[..., Result]) -> Future[Result]:
        """The tensors may be overwritten at once. then: is called on the other thread, with their sums as arrays."""
        self._asked_at.append(now := time.monotonic())
        # A collective cannot be tried again by one rank alone, so this only tells of it.
        if now - max(self._asked_at[0], self._warned_at) > jobs.DEADLINE_SECONDS:
            self._late("counts", jobs.DEADLINE_SECONDS)
            self._warned_at = now
        joined = torch.cat([tensor.flatten() for tensor in tensors])
        on_host, copied = joined.to("cpu", non_blocking=True), self._new_event()
        copied.record()
        summed = self._thread.submit(self._sum, on_host, copied, [tensor.shape for tensor in tensors], then)
        self._last = copied, summed
        return summed

    def afterwards(self, function: Callable[[], Result]) -> Future[Result]:
        """Call it on the other thread, once the sums under way are done."""
        return self._thread.submit(function)

    def catch_up(self) -> None:
        """Wait a moment for the sums under way, unless the device is still working on their steps."""
        if self._last and self._last[0].query():
            wait([self._last[1]], _CATCH_UP_SECONDS)

    def _sum(
        self, on_host: torch.Tensor, copied: torch.Event, shapes: list[torch.Size], then: Callable[..., Result]
    ) -> Result:
        try:
            copied.synchronize()
            dist.all_reduce(on_host, group=self._group)
            parts = on_host.split_with_sizes([shape.numel() for shape in shapes])
            return then(*(part.view(shape).numpy() for part, shape in zip(parts, shapes, strict=True)))
        except Exception:
            logger.exception("The ranks' expert counts could not be summed")
            raise
        finally:
            self._asked_at.popleft()


class PlannerThread:
    """A `Planner` for one kind of plan. group: all the ranks, on the host."""

    def __init__(self, group: dist.ProcessGroup, name: str = "planner", late: jobs.Late = lambda *_: None) -> None:
        self._group, self._name, self._late, self._missed = group, name, late, 0

    def run(
        self, plan: Callable[[], Result], digest: Callable[[Result], int] = lambda _: 0
    ) -> Generator[None, None, Result]:
        job = jobs.Job(self._name, plan, self._missed)
        planning, unfinished = job.future, True
        yield
        while unfinished:
            done = planning.done()
            error = planning.exception() if done else None
            own = digest(planning.result()) if done and not error else 0
            votes = torch.tensor([not done, error is not None, own, -own, job.overdue], dtype=torch.int64, device="cpu")
            # The votes are read a step later, so that no rank waits for them.
            voting = dist.all_reduce(votes, dist.ReduceOp.MAX, group=self._group, async_op=True)
            yield
            voting.wait()
            unfinished, failed, highest, minus_lowest, overdue = votes.tolist()
            if overdue:
                self._missed += 1
                self._late(self._name, job.seconds)
                raise PlanRejectedError(f"the planner did not finish in {job.seconds:g} s")
        self._missed = 0
        if error:
            logger.error("A planner failed", exc_info=error)
            raise PlanRejectedError(f"the planner failed ({error})")
        if failed:
            raise PlanRejectedError("the planner failed on another rank")
        if highest != -minus_lowest:
            raise PlanRejectedError("the ranks made different plans")
        return planning.result()
