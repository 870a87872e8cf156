"""How a rank talks to its device and to the other ranks' hosts. No call waits for either."""

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from sglang_ep.balancing import jobs
from sglang_ep.balancing.interfaces import Share
from sglang_ep.balancing.jobs import Result

logger = logging.getLogger(__name__)

# Makes a gloo group of all the ranks, for the purpose that it is given. Every rank calls it in the same order.
NewGroup = Callable[[str], dist.ProcessGroup]

_CATCH_UP_SECONDS = 0.1


class HostCollectives:
    """Brings device tensors to the host and sums them over the ranks, on a thread. All ranks make the same calls."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device, late: jobs.Late = lambda *_: None) -> None:
        """Start the thread. group: nothing else may use it, since its collectives come from that thread."""
        module = torch.get_device_module(device)
        # By default, a thread that waits for a CUDA event spins.
        self._new_event = partial(module.Event, blocking=True) if device.type == "cuda" else module.Event
        self._group, self._thread = group, ThreadPoolExecutor(1, "ep-counts", module.set_device, (device,))
        self.ranks, self.is_first = group.size(), group.rank() == 0
        self._last: tuple[torch.Event, Future[Any]] | None = None
        # When each sum that is under way was asked for.
        self._late, self._asked_at, self._warned_at = late, deque[float](), 0.0

    def submit(self, tensors: Sequence[torch.Tensor], then: Callable[..., Result]) -> Future[Result]:
        """Sum the tensors, which may be overwritten at once. then: is called on the thread, with the sums as arrays."""
        shapes = [tensor.shape for tensor in tensors]

        def add_up(joined: torch.Tensor) -> Result:
            dist.all_reduce(joined, group=self._group)
            parts = joined.split_with_sizes([shape.numel() for shape in shapes])
            return then(*(part.view(shape).numpy() for part, shape in zip(parts, shapes, strict=True)))

        return self._on_host(torch.cat([tensor.flatten() for tensor in tensors]), add_up)

    def gather(self, tensor: torch.Tensor, then: Callable[..., object]) -> None:
        """Bring every rank's tensor to the first, and there call `then` with an array [ranks, ...]."""

        def collect(own: torch.Tensor) -> None:
            every = own.new_empty((self._group.size() if self._group.rank() == 0 else 0, *own.shape))
            dist.gather(own, list(every) or None, group=self._group, group_dst=0)
            if len(every):
                then(every.numpy())

        self._on_host(tensor.clone(), collect)

    def all_gather(self, tensor: torch.Tensor, then: Callable[[np.ndarray], Result]) -> Future[Result]:
        """Bring every rank's tensor to all, and there call `then` with an array [ranks, n]. tensor: [n]."""

        def collect(own: torch.Tensor) -> Result:
            every = own.new_empty((self.ranks, len(own)))
            dist.all_gather(list(every), own, group=self._group)
            return then(every.numpy())

        return self._on_host(tensor, collect)

    def fetch(self, tensor: torch.Tensor) -> Callable[[], np.ndarray | None]:
        """Start bringing a tensor to this rank's host alone. Returns a function that gives it, or None until then."""
        on_host, copied = tensor.to("cpu", non_blocking=True), self._new_event()
        copied.record()
        return lambda: on_host.numpy() if copied.query() else None

    def deal(self, tensor: torch.Tensor) -> Future[dict[int, np.ndarray]]:
        """Bring the n-th of R ranks every R-th entry from n of all ranks' tensors, each joined along its rows.

        tensor: [entries, rows, columns].
        """
        ranks, rank = self._group.size(), self._group.rank()

        def exchange(own: torch.Tensor) -> dict[int, np.ndarray]:
            parts = [own[first::ranks] for first in range(ranks)]
            arrived = own.new_empty((ranks, *parts[rank].shape))
            # As bytes, since gloo has no 16-bit integers.
            sent, into = (each.flatten().view(torch.uint8) for each in (torch.cat(parts), arrived))
            sizes = [part.numel() * own.itemsize for part in parts]
            dist.all_to_all_single(into, sent, [sizes[rank]] * ranks, sizes, group=self._group)
            return dict(zip(range(rank, len(own), ranks), arrived.transpose(0, 1).flatten(1, 2).numpy(), strict=True))

        return self._on_host(tensor.clone(), exchange)

    def afterwards(self, function: Callable[[], Result]) -> Future[Result]:
        """Call a function on the thread, once the sums under way are done."""
        return self._thread.submit(function)

    def catch_up(self) -> None:
        """Wait a moment for the sums under way, unless the device is still working on their steps."""
        if self._last and self._last[0].query():
            wait([self._last[1]], _CATCH_UP_SECONDS)

    def _on_host(self, tensor: torch.Tensor, collective: Callable[[torch.Tensor], Result]) -> Future[Result]:
        self._asked_at.append(now := time.monotonic())
        # A collective cannot be tried again by one rank alone, so this only tells of it.
        if now - max(self._asked_at[0], self._warned_at) > jobs.DEADLINE_SECONDS:
            self._late("counts", jobs.DEADLINE_SECONDS)
            self._warned_at = now
        on_host, copied = tensor.to("cpu", non_blocking=True), self._new_event()
        copied.record()

        def run() -> Result:
            try:
                copied.synchronize()
                return collective(on_host)
            except Exception:
                logger.exception("The ranks' expert counts could not be summed")
                raise
            finally:
                self._asked_at.popleft()

        self._last = copied, self._thread.submit(run)
        return self._last[1]


def post_vote(group: dist.ProcessGroup, values: Sequence[int]) -> Callable[[], Sequence[int]]:
    """Do what `Messages.vote` does, over a gloo group."""
    votes = torch.tensor(values, dtype=torch.int64, device="cpu")
    voting = dist.all_reduce(votes, dist.ReduceOp.MAX, group=group, async_op=True)

    def read() -> list[int]:
        voting.wait()
        return votes.tolist()

    return read


class GlooMessages:
    """The controller's `Messages` on a server. Each kind of plan has a thread and a group, so that none delays another.

    group: for the serving thread's own collectives.
    """

    def __init__(self, new_group: NewGroup, kinds: Sequence[str]) -> None:
        self.group = new_group("votes")
        self._groups = {kind: new_group(kind) for kind in kinds}
        self._threads = {kind: ThreadPoolExecutor(1, f"ep-exchange-{kind}") for kind in kinds}
        self._missed = dict.fromkeys(kinds, 0)

    def vote(self, values: Sequence[int]) -> Callable[[], Sequence[int]]:
        return post_vote(self.group, values)

    def plan(self, job: str, shares: Sequence[Callable[[], Share]]) -> Future[list[Share]]:
        return self._threads[job].submit(self._plan_and_exchange, job, shares)

    def _plan_and_exchange(self, job: str, shares: Sequence[Callable[[], Share]]) -> list[Share]:
        group = self._groups[job]
        own = self._plan(job, shares[group.rank()]) if group.rank() < len(shares) else None
        every: list[Any] = [None] * group.size()
        dist.all_gather_object(every, own, group)
        return every[: len(shares)]

    def _plan(self, job: str, share: Callable[[], Share]) -> Share:
        """Run a share on yet another thread, so that this one joins the exchange even if the planner never returns."""
        running = jobs.Job(job, share, self._missed[job])
        if not wait([running.future], running.seconds).done:
            self._missed[job] += 1
            return Share((), running.seconds, f"the planner did not finish in {running.seconds:g} s", overdue=True)
        self._missed[job] = 0
        if error := running.future.exception():
            logger.error("A planner failed", exc_info=error)
            return Share((), 0.0, f"the planner failed ({error})")
        return running.future.result()


# Write to tables on the device, between two steps and without waiting.


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Upload without waiting. That takes pinned memory: any other copy would wait for the step that is running."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def write_layers(target: torch.Tensor, layers: np.ndarray, values: np.ndarray) -> None:
    target.index_copy_(0, to_device(layers, target.device), to_device(values, target.device).to(target.dtype))
