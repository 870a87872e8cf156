"""Drive a controller with steps' counts, on the host: what each rank would compute, and what would be copied."""

from concurrent.futures import Future
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sglang_ep.balancing.controller import Controller
from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.holdings import Holdings, slot_use_of
from sglang_ep.balancing.interfaces import PlanBaseline, Sample, Times, Transfers
from sglang_ep.balancing.replay.local_ranks import LocalRanks, PlanSteps
from sglang_ep.balancing.rows import LogicalIds, PlacedSlots, Rows
from sglang_ep.balancing.telemetry.observer import Observer
from sglang_ep.balancing.windows import PHASES, PREFILL, Window, summed
from sglang_ep.config import ON
from sglang_ep.planning.cost.model import Costs
from sglang_ep.planning.dispatch.expected_routes import by_local_split, by_turns
from sglang_ep.planning.dispatch.plain import slots_of_experts, static_targets
from sglang_ep.planning.dispatch.replica_table import TURNS
from sglang_ep.planning.transfers import TARGET, link_time


class Work(NamedTuple):
    """What one step has the ranks do.

    routes, active, copies: [layers, ranks] the routes, the experts that have any, and the copies into prefetch slots.
    within: [layers] how long the copies within each layer take. after: how long those after the step do, moves too.
    The unit of time is one copy within a node.
    """

    routes: np.ndarray
    active: np.ndarray
    copies: np.ndarray
    within: np.ndarray
    after: np.ndarray


class Replay:
    """A server with no device and no weights, which starts in `on`. It is its controller's `Device`.

    tokens: by layer, what its sample would hold now. Without any, it plans from the counts alone.
    """

    def __init__(
        self,
        deployment: Deployment,
        placement: np.ndarray,
        plan_steps: PlanSteps,
        plan_baseline: PlanBaseline | None = None,
        times: Times | None = None,
    ) -> None:
        """Build the controller, which takes the last two. placement: [layers, slots] to start from."""
        config, layers = replace(deployment.config, ep_mode=ON), len(placement)
        self._deployment = deployment = replace(deployment, config=config, local_control=False)
        rows = Rows(deployment.ranks, placement.shape[1] // deployment.ranks, config.prefetch_slots)
        self.holdings = Holdings.of(placement, rows, deployment.node_size, slot_use_of(config))
        self._ranks, self.observer = LocalRanks(plan_steps), Observer()
        self.controller = Controller(deployment, self.holdings, self, self._ranks, self.observer, plan_baseline, times)
        self.controller.start()
        self._batches = [deployment.batch_planner() for _ in range(layers * config.plans_batches)]
        self._windows = {phase: np.zeros((layers, self.holdings.experts), np.int64) for phase in PHASES}
        self.tokens: dict[int, np.ndarray] = {}
        self._plain_for: np.ndarray = np.empty(0)

    def step(self, counts: np.ndarray, phase: str, scored: bool = True) -> Work:
        """Run a step. counts: [sources, layers, experts] each rank's routes, or one source that has them all.

        scored: False saves the time of dispatching the routes, and leaves them out of the result.
        """
        controller, (layers, ranks, _) = self.controller, self.holdings.held.shape
        self._ranks.steps += 1
        self._routes = counts.sum(axis=0, dtype=np.int64)
        self._copies, self._within, self._after = np.zeros((layers, ranks), np.int64), np.zeros(layers), 0.0
        controller.before_step(phase)
        for layer in range(layers * controller.fills_shared_slots):
            self._copy_within(layer, self.holdings.prefetched[layer])
        if controller.plans_batch:
            by_rank = np.stack([self._plan_batch(layer, counts[:, layer], phase) for layer in range(layers)])
        else:
            by_rank = self._dispatch(counts, phase) if scored else np.zeros((layers, ranks, 1), np.int64)
        controller.after_step()
        active = np.count_nonzero(by_rank, axis=2)
        return Work(by_rank.sum(axis=2), active, self._copies, self._within, np.array(self._after))

    def pass_over(self, routes: np.ndarray, steps: int, phase: str) -> None:
        """Leave out so many steps, and give the controller only their sum. routes: [layers, experts]."""
        self._ranks.steps += steps
        self.controller.pass_over(Window(phase, steps, summed(routes)))

    def _dispatch(self, counts: np.ndarray, phase: str) -> np.ndarray:
        """Send the routes where the kernels would. Returns [layers, ranks, width]."""
        deployment, holdings, seed = self.controller.deployment, self.holdings, self.controller.steps
        if not deployment.config.plan.balanced or holdings.paused:
            slots, turns = self._plain_dispatch()
            by_row = by_turns(
                self._routes, holdings.rows.of_slots(PlacedSlots(slots)), turns, holdings.rows.total, seed
            )
        elif phase == PREFILL and holdings.can_split:
            each = zip(counts.swapaxes(0, 1), holdings.split_rows(np.arange(len(holdings.held))), strict=True)
            by_row = np.stack([by_local_split(*own, deployment.node_size, deployment.costs.slowness) for own in each])
        else:
            by_row = by_turns(self._routes, holdings.turns, np.array(TURNS), holdings.rows.total, seed)
        return by_row.reshape(holdings.held.shape)

    def _plain_dispatch(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the slots that SGLang's own dispatch chooses among, as `by_turns` takes them."""
        deployment, placements = self._deployment, self.holdings.placements
        if np.array_equal(placements, self._plain_for):
            return self._plain
        if deployment.static:
            # Counts do not say who sent a route, so any rank may have.
            table = np.stack([static_targets(row, deployment.ranks, deployment.nodes).T for row in placements])
            turns = np.array(deployment.ranks)
        else:
            turns = np.stack([np.bincount(row) for row in placements])
            table = np.stack([slots_of_experts(row, self.holdings.experts, turns.max()) for row in placements])
        self._plain_for = placements.copy()
        self._plain: tuple[np.ndarray, np.ndarray] = table, turns
        return self._plain

    def _plan_batch(self, layer: int, counts: np.ndarray, phase: str) -> np.ndarray:
        """Plan a batch as `exact` does. Returns [ranks, experts]."""
        by_source = np.zeros((self._deployment.ranks, counts.shape[1]), np.int64)
        by_source[: len(counts)] = counts
        read = min(self._deployment.read_cost(phase), 2**31)
        routes, wanted = self._batches[layer].plan(by_source, self.holdings.resident(layer), read)
        self._copy_within(layer, wanted)
        return routes.T

    def _copy_within(self, layer: int, wanted: np.ndarray) -> None:
        if (wanted >= 0).any():
            self._copies[layer] += (wanted >= 0).sum(axis=1)
            self._within[layer] = self._link_time({layer: self.holdings.copies_for(layer, LogicalIds(wanted))})

    def _link_time(self, transfers: Transfers) -> float:
        copies = np.concatenate(list(transfers.values()))
        return link_time(copies, self._deployment.node_size, self._deployment.costs.far)

    # What the controller calls.

    def count(self, phase: str) -> None:
        self._windows[phase] += self._routes

    def close_window(self, phase: str) -> Future[np.ndarray]:
        routes, self._windows[phase] = self._windows[phase], np.zeros_like(self._routes)
        return summed(routes)

    def take_sample(self, restart: bool) -> Sample:
        sample: Sample = Future()
        sample.set_result(self.tokens)
        return sample

    def fill_slots(self, copies: Transfers) -> None:
        for layer, own in copies.items():
            np.add.at(self._copies[layer], own[:, TARGET], 1)
        self._after += self._link_time(copies)

    def stage(self, moves: Transfers) -> None:
        self._after += self._link_time(moves)

    def switch(self, layers: np.ndarray, placements: np.ndarray) -> None:
        """Do nothing, as the methods below do: a replay has no weights and no kernels."""

    def discard_staged(self) -> None: ...

    def mode_changed(self, mode: str) -> None: ...

    def baseline_changed(self, placements: np.ndarray) -> None: ...

    def costs_changed(self, costs: Costs) -> None: ...

    def weights_updated(self) -> None: ...
