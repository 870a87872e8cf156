"""One rank's balancing on its device: the parts that the controller drives, built once and with no SGLang."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from sglang_ep.balancing.audit import Audit, Audited
from sglang_ep.balancing.balancer import Balancer, PlainDispatch, StepCounts
from sglang_ep.balancing.collectives import GlooMessages, HostCollectives, NewGroup
from sglang_ep.balancing.controller import Controller
from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.eplb.migration import staging_rows
from sglang_ep.balancing.holdings import Holdings, Rows, slot_use_of
from sglang_ep.balancing.interfaces import PlanBaseline, Sample, Transfers
from sglang_ep.balancing.meter import BalanceMeter
from sglang_ep.balancing.moonep.exact import ExactSlots
from sglang_ep.balancing.moonep.peer_slots import PagedWeights, PeerCopier, PeerWeights, SharedSlots
from sglang_ep.balancing.observer import Observer
from sglang_ep.balancing.sender import TensorsOf, WeightSender
from sglang_ep.balancing.timers import RankTimes, StepTimer
from sglang_ep.balancing.windows import COSTS, PREFILL, SGLANGS
from sglang_ep.config import ON
from sglang_ep.distributed.pages import pages_for
from sglang_ep.distributed.transport import Transport
from sglang_ep.kernels.balance import Source
from sglang_ep.kernels.choice import clock_for
from sglang_ep.planning.cost.crossings import NO_LINKS
from sglang_ep.planning.cost.measured import Measured
from sglang_ep.planning.cost.model import Costs
from sglang_ep.planning.dispatch.joint_choice import crossing_price


class RankExperts(NamedTuple):
    """A rank's part of a model's experts.

    placements: [layers, slots] at the start. layers: those whose tensors this rank has, in order.
    switched: is told of a layer's new placement, [slots], once its experts are there.
    top_k: of the tokens to sample, or 0 for none. timed: the layers that call the timer, or None for no timer.
    audited: None for no audit.
    """

    placements: np.ndarray
    layers: Sequence[int]
    tensors_of: TensorsOf
    device: torch.device
    switched: Callable[[int, np.ndarray], None] = lambda *_: None
    top_k: int = 0
    timed: Sequence[int] | None = None
    audited: Audited | None = None


class Rank:
    """The controller's `Device` on a server. Every rank builds one at the same time, and makes the same calls.

    A part is None if the launch does not use it. serving: False within `before_serving`.
    """

    def __init__(
        self,
        deployment: Deployment,
        experts: RankExperts,
        transport: Transport,
        new_group: NewGroup,
        observer: Observer,
        *,
        same_tokens: bool = False,
        static: bool = True,
        plan_baseline: PlanBaseline | None = None,
    ) -> None:
        """Build the parts, and enter the launch's mode.

        transport: of the expert-parallel ranks. same_tokens: every rank routes every token.
        static: the baseline's dispatch is that, and otherwise `dynamic`. plan_baseline: under `incremental`.
        """
        config, (placements, layers, tensors_of, device, _, top_k, timed, audited) = deployment.config, experts
        self.deployment, self.observer, self.experts, self._transport = deployment, observer, experts, transport
        self.rows = rows = Rows(deployment.ranks, placements.shape[1] // deployment.ranks, config.prefetch_slots)
        self.serving = True

        self.balancer: Balancer | None = None
        if config.plan.balanced:
            own, crossing = -1 if same_tokens else transport.rank, crossing_price(deployment.costs.crossing)
            source = Source(own, deployment.node_size, crossing=crossing, shared=deployment.shared)
            # `exact` sends the routes elsewhere after the kernels have counted their crossings.
            links = NO_LINKS if config.plans_batches else deployment.links
            static_rank = transport.rank if static else None
            self.balancer = Balancer(
                placements, rows, source, static_rank, device, slot_use_of(config), top_k=top_k, links=links
            )
        self.holdings = holdings = self.balancer or Holdings.of(placements, rows, deployment.node_size)

        self.collectives = HostCollectives(new_group("counts"), device, observer.late)
        self._crosses = bool(self.balancer and links.unit)
        self._baseline: PlainDispatch | None = None
        if plan_baseline:
            self._baseline = PlainDispatch(placements, rows.ranks, deployment.nodes, transport.rank, static, device)
            self.baseline_changed(placements)
        self.times: RankTimes | None = None
        if timed is not None and (stamp := clock_for(device)):
            steps = StepTimer(deployment, (len(placements), timed), transport.rank, stamp, self.collectives, device)
            self.times = RankTimes(steps, stamp, self.collectives, device, observer.times)
            observer.times.fitted(Measured(), rows.ranks)
        others = [job for job, wanted in ((SGLANGS, plan_baseline), (COSTS, self.times)) if wanted]
        self.ranks = GlooMessages(new_group, deployment.jobs(holdings.has_replicas) + others)

        staged = staging_rows(rows.placed, config.eplb_max_moves_per_step) * config.plan.incremental
        self.sender = WeightSender(transport, tensors_of, rows.placed, staged)
        if config.sends_experts:
            self.sender.reserve(layers)
            observer.takes("transport", transport.warm_up(device))

        self.peers: PeerWeights | None = None
        self.copier: PeerCopier | None = None
        self._shared_slots: SharedSlots | None = None
        if config.reads_peers:
            paged = PagedWeights(pages_for(device), rows, layers, config.shares_slots)
            self.peers = PeerWeights(paged, layers, tensors_of, self.ranks.group, deployment.node_size)
            self.peers.connect(device)
            # NCCL allocates for its first reduction too, and so does that before the KV cache is sized.
            transport.fence(device)
            self.copier = PeerCopier(holdings, transport.rank, tensors_of, self.peers.addresses, paged.pages, device)
            if layers and not config.plans_batches:
                self._shared_slots = SharedSlots(holdings, self.copier, layers)
        self._report_memory()

        self.audit: Audit | None = None
        if audited:
            parts = audited, holdings, layers, transport.rank, device, self.collectives
            self.audit = Audit(*parts, shared=deployment.shared, slots_in_step=config.reads_peers)
        self._start_controller(plan_baseline)

    def _start_controller(self, plan_baseline: PlanBaseline | None = None) -> None:
        """Build the parts that remember earlier steps, and enter the launch's mode."""
        deployment, holdings, observer = self.deployment, self.holdings, self.observer
        self._meter = BalanceMeter(
            *((len(holdings.held), holdings.experts), self.rows, self.experts.device, self.collectives, observer),
            home=self._transport.rank if deployment.shared else None,
            crosses=self._crosses,
        )
        self.exact: ExactSlots | None = None
        if self.balancer and deployment.config.plans_batches:
            self.exact = ExactSlots(deployment, self.balancer, self.copier, self._transport)
        self._counts: StepCounts | None = None
        self.controller = Controller(deployment, holdings, self, self.ranks, observer, plan_baseline, self.times)
        self.controller.start()

    @contextmanager
    def before_serving(self) -> Iterator[None]:
        """Give the block's steps a controller and an observer of their own, so that the server learns nothing of them.

        That controller starts as `on`, plans no placement, and copies an expert wherever that evens out a batch.
        The block must leave the experts where it found them.
        """
        serving, deployment, holdings = dict(vars(self)), self.deployment, self.holdings
        self.observer, self.times, self.serving = Observer(), None, False
        config, costs = replace(deployment.config, ep_mode=ON), deployment.costs._replace(copy=0)
        still = replace(deployment, interval=2**62, follows_traffic=False, local_control=False)
        self.deployment = replace(still, config=config, costs=costs)
        self._start_controller()
        try:
            yield
        finally:
            self.controller.empty_slots()
            vars(self).update(serving)
            holdings.place(np.arange(len(holdings.held)), holdings.placements.copy())
            holdings.pause(self.controller.serving != ON)
            if self.balancer:
                self.balancer.clear_counts()
                self.balancer.clear_sample()

    # The step, as the server runs it.

    def before_step(self, phase: str, tokens: int = 0, share: float = 0) -> None:
        """Begin a step. tokens: those that this rank will route. share: their part of all ranks', if it is known."""
        controller = self.controller
        controller.before_step(phase)
        if self.audit:
            self.audit.before_step(phase)
        if self.times:
            stage = controller.trial.stage if controller.trial else None
            self.times.before_step(phase, controller.serving, stage, tokens)
        self._counts = None
        if self.balancer:
            self.balancer.before_step(tokens, share)
        if self._shared_slots and self.controller.fills_shared_slots:
            self._shared_slots.begin()

    def balances_batch(self, batch_has_prefill: bool) -> bool:
        """Whether a router's batch is balanced for its own routes. Outside a step, the batch's kind decides."""
        phase = self.controller.phase
        return (phase == PREFILL if phase else batch_has_prefill) and not self.exact

    def before_dispatch(self, layer: int) -> None:
        if self._shared_slots and self.controller.fills_shared_slots:
            self._shared_slots.before_dispatch(layer)

    def redirect(self, layer: int, rows: torch.Tensor) -> torch.Tensor:
        """Have `exact` plan a batch. Call it only if the controller `plans_batch`."""
        assert self.exact
        assert self.controller.phase
        planned = self.exact.redirect(layer, rows, self.deployment.read_cost(self.controller.phase))
        if self.audit and self.balancer and self.audit.samples(layer):
            self.audit.check_routes(layer, self.balancer.experts_of(layer, rows), planned, held=self.exact.held(layer))
        return planned

    def after_dispatch(self, layer: int) -> None:
        filled = self.exact.after_dispatch(layer) if self.exact else self.controller.fills_shared_slots
        if self.copier:
            self.copier.join(layer)
        if self.audit and filled:
            self.audit.slots_filled(layer, anew=self.deployment.config.shares_slots)

    def step_counts(self) -> StepCounts | None:
        """Return the counts of the step that has just run: the balancer's, or else those given to `recorded`."""
        if self._counts is None and self.balancer:
            self._counts = self.balancer.step_counts()
        return self._counts

    def recorded(self, counts: StepCounts) -> None:
        self._counts = counts

    def after_step(self) -> None:
        if self.copier:
            self.copier.join_all()
        if self._shared_slots and self.controller.fills_shared_slots:
            self.observer.prefetched(self._shared_slots.copies)
        if self.exact:
            self.exact.report(self.observer)
        self.controller.after_step(counted=self.step_counts() is not None)
        if self.times:
            self.times.after_step(self._counts)
        if self.audit:
            self.audit.after_step(self.observer, self.controller.steps)

    def weights_changed(self) -> None:
        """Get ready for an update, which may replace any tensor and outdates every copy of an expert."""
        self.controller.weights_changed()
        if self.times and self.times.trial:
            self.times.trial.idle()
        if self.audit:
            self.audit.weights_changed()
        if self.peers:
            self.peers.disconnect()

    @contextmanager
    def writing_homes(self) -> Iterator[None]:
        """Keep the peers from reading this rank's experts while the block queues writes to them."""
        if self.times and self.times.trial:
            self.times.trial.leave_out()
        if self.copier:
            self.copier.join_all()
            self._transport.fence(self.experts.device)
        yield
        if self.copier:
            self._transport.fence(self.experts.device)

    # What the controller calls.

    def count(self, phase: str) -> None:
        assert self._counts
        baseline = None
        if self.controller.serving == ON:
            baseline = self._baseline.routes(self._counts.by_expert) if self._baseline else self._counts.routed
        self._meter.add(self._counts, baseline, phase)

    def close_window(self, phase: str) -> Future[np.ndarray]:
        return self._meter.close(phase)

    def take_sample(self, restart: bool) -> Sample:
        assert self.balancer
        if restart:
            self.balancer.sampling.restart()
        return self.collectives.deal(self.balancer.sample)

    def fill_slots(self, copies: Transfers) -> None:
        self.sender.fill_slots(copies)

    def stage(self, moves: Transfers) -> None:
        with self.times.steps.moving(moves) if self.times else nullcontext():
            self.sender.stage(moves)

    def switch(self, layers: np.ndarray, placements: np.ndarray) -> None:
        with self.writing_homes():
            for layer, placement in zip(layers.tolist(), placements, strict=True):
                self.sender.commit(layer)
                self.experts.switched(layer, placement)

    def discard_staged(self) -> None:
        self.sender.discard_staged()

    def mode_changed(self, mode: str) -> None:
        # After the sums under way, which belong to the mode before.
        self.collectives.afterwards(partial(self.observer.mode_changed, mode))
        if self.times:
            self.times.steps.restart()

    def baseline_changed(self, placements: np.ndarray) -> None:
        assert self._baseline
        self._baseline.place(np.arange(len(placements)), placements)
        if self.balancer:
            self.balancer.compare_with(self._baseline)

    def costs_changed(self, costs: Costs) -> None:
        self.deployment = self.controller.deployment
        if self.balancer:
            self.balancer.set_costs(costs)

    def weights_updated(self) -> None:
        if self.exact:
            self.exact.empty_slots()
        if self.peers:
            self.peers.connect(self.experts.device)
        if self.deployment.config.sends_experts:
            self.sender.reserve(self.experts.layers)
        if self.audit:
            self.audit.weights_loaded()
        self._report_memory()

    def _report_memory(self) -> None:
        experts, config = self.experts, self.deployment.config
        row = sum(tensor[0].nbytes for layer in experts.layers for tensor in experts.tensors_of(layer))
        self.observer.expert_bytes = row // max(len(experts.layers), 1)
        if config.prefetch_slots:
            self.observer.takes(
                "slots", config.prefetch_slots * row - (self.peers.paged.saved_bytes if self.peers else 0)
            )
        if config.plan.incremental:
            self.observer.takes("staging", self.sender.nbytes)
