"""Share the layers of a plan among the ranks, and agree on the step at which all of them have the whole of it."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from dataclasses import dataclass
from functools import partial

import numpy as np

from sglang_ep.balancing.interfaces import LaggedVote, Messages, Share, Shares
from sglang_ep.balancing.observer import Observer
from sglang_ep.balancing.windows import Window

# Is given some layers' numbers, and returns arrays that have a row for each.
PlanLayers = Callable[[np.ndarray], tuple[np.ndarray, ...]]


@dataclass
class PendingPlan:
    """A plan that has been asked for. It becomes `ready` on every rank at the same step.

    arrays: are there then, unless `fault` says why not. by_layer: each has a row for every layer.
    seconds: the slowest rank's planning time.
    """

    job: str
    shares: Shares
    by_layer: bool = True
    ready: bool = False
    arrays: tuple[np.ndarray, ...] = ()
    fault: str = ""
    seconds: float = 0.0


class Planner:
    """Runs every kind of plan, off the serving thread. The n-th of R ranks plans every R-th layer from n."""

    def __init__(self, ranks: Messages, observer: Observer, size: int, layers: int) -> None:
        """Deal out the layers. size: the number of ranks."""
        self._ranks, self._observer = ranks, observer
        self._layers = [np.arange(first, layers, size) for first in range(min(size, layers))]
        self._running: list[PendingPlan] = []
        # Whether any rank still lacks each of the first plans that are running.
        self._missing, self._voted_on = LaggedVote(ranks.vote), 0

    def start(self, job: str, plan: PlanLayers, windows: Sequence[Window]) -> PendingPlan:
        """Ask for a plan, which begins once the windows are summed. `plan` must not read state that changes."""
        shares = [partial(_plan_share, plan, layers, windows) for layers in self._layers]
        self._running.append(pending := PendingPlan(job, self._ranks.plan(job, shares)))
        return pending

    def start_whole(self, job: str, plan: Callable[[], tuple[np.ndarray, ...]]) -> PendingPlan:
        """Ask for a plan that the first rank makes alone."""
        share = partial(_plan_share, lambda _: plan(), self._layers[0], ())
        self._running.append(pending := PendingPlan(job, self._ranks.plan(job, [share]), by_layer=False))
        return pending

    def after_step(self) -> None:
        """Read the last step's vote on which plans have reached every rank, and post the next."""
        for pending, missing in zip(self._running[: self._voted_on], self._missing.result(), strict=False):
            if not missing:
                self._finish(pending)
        self._running = [pending for pending in self._running if not pending.ready]
        self._voted_on = len(self._running)
        if self._running:
            self._missing.post([not pending.shares.done() for pending in self._running])

    def _finish(self, pending: PendingPlan) -> None:
        shares, pending.ready = pending.shares.result(), True
        pending.seconds = max(share.seconds for share in shares)
        if any(share.overdue for share in shares):
            self._observer.late(pending.job, pending.seconds)
        if faults := [f"on rank {rank}, {share.fault}" for rank, share in enumerate(shares) if share.fault]:
            pending.fault = faults[0]
            return
        order = np.argsort(np.concatenate(self._layers)) if pending.by_layer else slice(None)
        pending.arrays = tuple(np.concatenate(parts)[order] for parts in zip(*(s.arrays for s in shares), strict=True))
        self._observer.planned(pending.job, pending.seconds)


def _plan_share(plan: PlanLayers, layers: np.ndarray, windows: Sequence[Window]) -> Share:
    wait([window.routes for window in windows])
    started = time.perf_counter()
    return Share(tuple(plan(layers)), time.perf_counter() - started)
