"""The controller with no device, for `sglang-ep simulate`."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sglang_ep.balancing.controller import Controller
from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.holdings import Holdings, LogicalIds, PlacedSlots, Rows, slot_use_of
from sglang_ep.balancing.interfaces import PlanBaseline, Sample, Share, Times, Transfers
from sglang_ep.balancing.observer import Observer
from sglang_ep.balancing.windows import PHASES, PREFILL, SampleSchedule, Window, summed
from sglang_ep.config import ON
from sglang_ep.planning.cost.measured import rank_shares
from sglang_ep.planning.cost.model import Costs
from sglang_ep.planning.dispatch.expected_routes import by_local_split, by_turns
from sglang_ep.planning.dispatch.joint_choice import ChoiceSetting, choose_rows, crossing_price, offer_rows, state_of
from sglang_ep.planning.dispatch.plain import slots_of_experts, static_targets
from sglang_ep.planning.dispatch.replica_table import TURNS
from sglang_ep.planning.transfers import TARGET, link_time

# Play all the ranks' parts of planning and voting in one process.


# Says during how many steps a plan is made, 1 or more. It is given the job, and the slowest share's seconds here.
PlanSteps = Callable[[str, float], int]


class LocalMessages:
    """The controller's `Messages` in a replay. A plan is made at once, and held back as long as a server would take.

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
    ranks: LocalMessages
    until: int
    shares: list[Share]

    def done(self) -> bool:
        return self.ranks.steps >= self.until

    def result(self) -> list[Share]:
        return self.shares


# Drive a controller with steps' counts or tokens, on the host: what each rank would compute, and what is copied.


# As the kernels have them, which need torch. A test holds the two samples equal.
_SAMPLE_STRIDE, _LAYER_OFFSET = 0x1E3779B1, 0x05EBCA6B


class StepWork(NamedTuple):
    """What one step has the ranks do.

    routes, active, copies: [layers, ranks] the routes, the experts that have any, and the copies into prefetch slots.
    within: [layers] how long the copies within each layer take. after: how long those after the step do, moves too.
    The unit of time is one copy within a node.
    chosen: [layers, ranks, tokens, routes] each route's rank, if the step had tokens and each one's replicas were
    chosen together. Under Waterfill the last route is the shared expert's, and `routes` has its uneven part.
    """

    routes: np.ndarray
    active: np.ndarray
    copies: np.ndarray
    within: np.ndarray
    after: np.ndarray
    chosen: np.ndarray | None = None


class Replay:
    """A server with no device and no weights, which starts in `on`. It is its controller's `Device`.

    tokens: by layer, a sample to plan from in place of the steps' own. With neither, it plans from the counts alone.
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
        self._ranks, self.observer = LocalMessages(plan_steps), Observer()
        self.controller = Controller(deployment, self.holdings, self, self._ranks, self.observer, plan_baseline, times)
        self.controller.start()
        self._batches = [deployment.batch_planner() for _ in range(layers * config.plans_batches)]
        self._windows = {phase: np.zeros((layers, self.holdings.experts), np.int64) for phase in PHASES}
        self.tokens: dict[int, np.ndarray] = {}
        # [layers, ranks, rows, top_k] the tokens that a server's ranks would keep, once a step has had any.
        self._sample: np.ndarray | None = None
        self._sampling = SampleSchedule(deployment.ranks)
        self._plain_for: np.ndarray = np.empty(0)

    def step(self, counts: np.ndarray, phase: str, scored: bool = True, tokens: np.ndarray | None = None) -> StepWork:
        """Run a step. counts: [sources, layers, experts] each rank's routes, or one source that has them all.

        scored: False saves the time of dispatching the routes, and leaves them out of the result.
        tokens: [layers, ranks, tokens, top_k] each rank's batch, or an even part of it, with -1 for no route.
        """
        controller, (layers, ranks, _) = self.controller, self.holdings.held.shape
        self._ranks.steps += 1
        self._routes = counts.sum(axis=0, dtype=np.int64)
        self._copies, self._within, self._after = np.zeros((layers, ranks), np.int64), np.zeros(layers), 0.0
        controller.before_step(phase)
        if tokens is not None and not self.tokens:
            self._add_to_sample(tokens)
        for layer in range(layers * controller.fills_shared_slots):
            self._copy_within(layer, self.holdings.prefetched[layer])
        chosen, uneven = None, np.zeros((layers, ranks), np.int64)
        if controller.plans_batch:
            by_rank = np.stack([self._plan_batch(layer, counts[:, layer], phase) for layer in range(layers)])
        elif scored and tokens is not None and phase == PREFILL and self._chooses_jointly:
            by_rank, uneven, chosen = map(np.stack, zip(*map(self._choose, range(layers), tokens), strict=True))
        else:
            by_rank = self._dispatch(counts, phase) if scored else np.zeros((layers, ranks, 1), np.int64)
        controller.after_step()
        active = np.count_nonzero(by_rank, axis=2)
        return StepWork(by_rank.sum(axis=2) + uneven, active, self._copies, self._within, np.array(self._after), chosen)

    def pass_over(self, routes: np.ndarray, steps: int, phase: str) -> None:
        """Leave out so many steps, and give the controller only their sum. routes: [layers, experts]."""
        self._ranks.steps += steps
        self.controller.pass_over(Window(phase, steps, summed(routes)))

    def _add_to_sample(self, tokens: np.ndarray) -> None:
        (layers, ranks, count, top_k), rows = tokens.shape, self._sampling.rows
        if self._sample is None:
            self._sample = np.full((layers, ranks, rows, top_k), -1, np.int16)
        position, period = self._sampling.advance(count)
        for layer, (kept, own) in enumerate(zip(self._sample, tokens, strict=True)):
            places = ((np.arange(count) + position % 2**24) * _SAMPLE_STRIDE + layer * _LAYER_OFFSET) % period
            kept[:, places[places < rows]] = own[:, places < rows]

    @property
    def _chooses_jointly(self) -> bool:
        deployment, holdings = self.controller.deployment, self.holdings
        balances = deployment.config.plan.balanced and not deployment.config.plans_batches and not holdings.paused
        has_choices = deployment.shared or (deployment.crossings_count and holdings.replicated)
        return bool(balances and has_choices and deployment.links.unit)

    def _choose(self, layer: int, batches: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Run the joint choice on each rank's batch, and scale its counts to the whole step's.

        Returns the routes, [ranks, width]; the shared expert's less their mean, [ranks]; and `StepWork.chosen`.
        """
        deployment, (held,) = self.controller.deployment, self.holdings.split_rows(np.array([layer]))
        (ranks, width), costs, rows = held.shape, deployment.costs, []
        layout = ranks, width, deployment.links.unit, crossing_price(costs.crossing), deployment.shared
        for source, ids in enumerate(batches):
            offers = offer_rows(held, self.holdings.experts, source, deployment.node_size)
            setting = ChoiceSetting(source, *layout, state_of(offers))
            rows.append(
                choose_rows(np.array(ids, np.int32, order="C"), offers, rank_shares(ranks, costs.slowness), setting)
            )
        routed, shared = np.split(np.stack(rows), [-1], axis=2)
        by_row = np.bincount(routed[routed >= 0], minlength=held.size).reshape(held.shape)
        filling = np.bincount(shared[shared >= 0], minlength=ranks) * deployment.shared
        scale = self._routes[layer].sum() / max(by_row.sum(), 1)
        chosen = np.dstack((routed // width, shared)) if deployment.shared else routed // width
        return by_row * scale, (filling - filling.mean()) * scale, chosen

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
        if restart:
            self._sampling.restart()
        sample: Sample = Future()
        sample.set_result(self.tokens if self._sample is None else dict(enumerate(map(np.concatenate, self._sample))))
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
