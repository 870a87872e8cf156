"""Build a runtime's parts from the launch's arguments."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.eplb.expert_location import ModelConfigForExpertLocation, get_global_expert_location_metadata
from sglang.srt.layers.moe import get_moe_a2a_backend
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.runtime_context import get_exec, get_parallel, get_server_args

from sglang_ep.config import HIERARCHICAL, EpConfig, LaunchError
from sglang_ep.eplb.background import PlannerThread, RankSum
from sglang_ep.eplb.decode_tables import DecodeTables
from sglang_ep.eplb.initial_location import TRIVIAL
from sglang_ep.eplb.maps import switch_layer
from sglang_ep.eplb.meter import BalanceMeter
from sglang_ep.eplb.metrics import Metrics
from sglang_ep.eplb.migration import Weights
from sglang_ep.eplb.observer import Observer
from sglang_ep.eplb.placement_file import PlacementFile
from sglang_ep.eplb.rebalancer import Rebalancer
from sglang_ep.eplb.replay import Deployment, Replay
from sglang_ep.eplb.shadow import Shadow
from sglang_ep.eplb.slots_ahead import LastingSlots, SharedSlots
from sglang_ep.eplb.staging import Staging
from sglang_ep.eplb.window import LoadWindow
from sglang_ep.kernels.balance import Source, Tokens
from sglang_ep.layers.moe.balancer import Balancer
from sglang_ep.layers.moe.holdings import SlotUse, slot_use_of
from sglang_ep.layers.moe.layout import expert_transport, follow_slots, live_placements
from sglang_ep.layers.moe.moonep.base import MoonEP
from sglang_ep.layers.moe.moonep.copies import SlotCopier
from sglang_ep.layers.moe.moonep.exact import ExactSlots
from sglang_ep.layers.moe.moonep.hooks import call_round_dispatch, plan_before_dispatch
from sglang_ep.layers.moe.moonep.pages import pages_for
from sglang_ep.layers.moe.moonep.shared_memory import share_slots
from sglang_ep.layers.moe.rows import LogicalIds, Rows
from sglang_ep.layers.moe.transport import Transport
from sglang_ep.planning.batch_planner import warm_up_batches
from sglang_ep.planning.copy_sources import warm_up_sources
from sglang_ep.planning.cost_model import CPU_COSTS, gpu_costs
from sglang_ep.planning.expected_routes import warm_up_expected_routes
from sglang_ep.planning.placement.plan import warm_up_placement
from sglang_ep.planning.rebalance import RebalancePolicy
from sglang_ep.planning.replica_table import warm_up_table
from sglang_ep.planning.slot_planner import warm_up_slots

logger = logging.getLogger(__name__)

_MOVE_TIMEOUT_SECONDS = 120
# DeepEP's low-latency kernels start only once they have most of a GPU's SMs, so a copy behind them may take few.
_SMS_FOR_COPIES = 4


def log_once(message: str, *args: object) -> None:
    logger.log(logging.INFO if get_parallel().tp_rank == 0 else logging.DEBUG, message, *args)


def make_observer(config: EpConfig) -> Observer:
    parallel, initial = get_parallel(), get_exec().moe.init_expert_location
    observer = Observer(Metrics() if get_server_args().enable_metrics and parallel.tp_rank == 0 else None)
    # On every node, so that each finds the file when it restarts.
    if (path := config.eplb_save_placement) and parallel.tp_rank % max(parallel.tp_size // parallel.nnodes, 1) == 0:
        observer.file = PlacementFile(Path(path), config.resumes(initial), observer.late)
        if observer.file.has_anothers and initial == TRIVIAL:
            logger.warning("%s has a placement already. To start from it, give it to --init-expert-location too", path)
        else:
            observer.file.save(live_placements())
    return observer


def describe_deployment(config: EpConfig, rows: Rows, device: torch.device) -> Deployment:
    parallel, moe, on_cpu = get_parallel(), get_exec().moe, device.type == "cpu"
    nodes = min(max(parallel.nnodes // parallel.pp_size, 1), rows.ranks)
    given = {"copy": config.moonep_copy_cost, "move": config.eplb_move_cost}
    costs = (CPU_COSTS if on_cpu else gpu_costs(nodes))._replace(
        **{key: cost for key, cost in given.items() if cost is not None}
    )
    return Deployment(
        config,
        rows.ranks,
        nodes,
        costs,
        # In a GPU's prefill the reads hide behind the arithmetic, and the plan without them is exact and quicker.
        prefill_read=costs.read if on_cpu else 0,
        static=not config.plan.balanced and moe.ep_dispatch_algorithm == "static",
        hierarchical=moe.eplb_algorithm.endswith("hierarchical"),
        plans_decode=bool(config.plans_batches and moe.deepep_mode == "normal"),
        interval=moe.eplb_rebalance_num_iterations,
    )


@dataclass
class Builder:
    """Every rank makes the same calls. It has what the parts share: the threads, and the meter that feeds them all."""

    deployment: Deployment
    model_config: ModelConfig
    rows: Rows
    layers: dict[int, FusedMoE]
    tensors_of: Callable[[int], list[torch.Tensor]]
    observer: Observer
    device: torch.device

    def __post_init__(self) -> None:
        parallel, self._metadata = get_parallel(), get_global_expert_location_metadata()
        self.config, self._costs, self._nodes = self.deployment.config, self.deployment.costs, self.deployment.nodes
        self.rank_sum = RankSum(
            dist.new_subgroups(parallel.tp_size, backend="gloo")[0], self.device, self.observer.late
        )
        self._planner = partial(PlannerThread, parallel.tp_group.cpu_group, late=self.observer.late)
        self._shape = self._metadata.num_layers, self._metadata.num_logical_experts
        self.meter = BalanceMeter(self._shape, self.rows, self.device, self.rank_sum, self.observer.measured)

    def balancer(self, same_tokens: bool) -> Balancer:
        """same_tokens: every rank routes every token."""
        config, rank = self.config, get_parallel().moe_ep_rank
        source = Source(-1 if same_tokens else rank, self.rows.ranks // self._nodes)
        static_rank = None if get_moe_a2a_backend().is_none() else rank
        slot_use = slot_use_of(config)
        balancer = Balancer(live_placements(), self.rows, source, static_rank, self.device, slot_use)
        if slot_use is SlotUse.SPLIT and not balancer.can_split:
            raise LaunchError("There are too many ranks and replicas for the local split, which shared slots need")
        if self._has_choices and not balancer.can_split and not config.plans_batches:
            log_once("There are too many ranks and replicas for the local split, so they take turns in prefill too")
        return balancer

    def tables(self, balancer: Balancer) -> DecodeTables | None:
        if not self._has_choices:
            return None
        planned = partial(self.observer.planned, "table")
        tables = DecodeTables(balancer, self._planner("table"), self._costs.read, planned, balancer.source.rank < 0)
        self.meter.listeners.append(tables.observe)
        return tables

    def copier(self, balancer: Balancer) -> SlotCopier:
        return SlotCopier(balancer, self._copy_transport(), self.tensors_of, self.device)

    def moonep(self, balancer: Balancer, copier: SlotCopier, slots_changed: Callable[[], None]) -> MoonEP:
        config, layers = self.config, sorted(self.layers)
        tolerance, shared, copy_cost = config.moonep_tolerance, config.shares_slots, self._costs.copy
        moonep: MoonEP
        if config.plans_batches:
            moonep = ExactSlots(
                balancer, copier, expert_transport(), tolerance=tolerance, copy_cost=copy_cost, shared=shared
            )
            for layer in self.layers.values():
                plan_before_dispatch(layer, moonep, self.deployment.prefill_read, self._costs.read)
        elif config.prefetch_slots and layers:
            policy = self.deployment.slot_planner()
            planned, kind = partial(self.observer.planned, "slots"), SharedSlots if shared else LastingSlots
            moonep = kind(balancer, copier, layers, policy, self._planner("slots"), planned, slots_changed)
            self.meter.listeners.append(moonep.observe)
            self.meter.slots_used = moonep.slots_used
        else:
            moonep = MoonEP(balancer, copier)
        for layer in self.layers.values():
            call_round_dispatch(layer, moonep)
        follow_slots(self._metadata, LogicalIds(balancer.held[..., self.rows.placed :]))
        if slots := self.rows.prefetch:
            nbytes = slots * sum(tensor[0].nbytes for layer in layers for tensor in self.tensors_of(layer))
            nbytes -= share_slots(map(self.tensors_of, layers), self.rows, pages_for(self.device)) if shared else 0
            self.observer.takes("slots", nbytes)
            log_once(
                "MoonEP: %d prefetch slots in each of %d layers take %.1f MiB on each rank",
                *(slots, len(layers), nbytes / 2**20),
            )
        return moonep

    def rebalancer(self, weights: Callable[[], Weights]) -> Rebalancer:
        parallel, moe, config, interval = get_parallel(), get_exec().moe, self.config, self.deployment.interval
        transport = Transport(parallel.moe_ep_group.device_group)
        transport.warm_up(self.device)
        rebalancer = Rebalancer(
            policy=self._rebalance_policy(),
            window=LoadWindow(*self._shape, interval, self.meter, self.rank_sum),
            staging=Staging(transport, timedelta(seconds=get_server_args().dist_timeout or _MOVE_TIMEOUT_SECONDS)),
            planner=self._planner("placement"),
            group=parallel.tp_group.cpu_group,
            placement=live_placements,
            weights=weights,
            switch=partial(switch_layer, self._metadata, rank=parallel.moe_ep_rank, nodes=self._nodes),
            observer=self.observer,
            interval=interval,
            max_moves_per_step=config.eplb_max_moves_per_step,
            max_layers_per_step=moe.eplb_rebalance_layers_per_chunk,
        )
        rebalancer.staging.reserve(weights().values())
        self.observer.takes("staging", rebalancer.staging.nbytes)
        log_once(
            "Incremental EPLB over %d ranks on %d node(s): every %d steps, at most %d moves a step, "
            "through %.1f MiB reserved on each rank",
            *(self.rows.ranks, self._nodes, interval, config.eplb_max_moves_per_step),
            rebalancer.staging.nbytes / 2**20,
        )
        # SGLang's first maps choose among replicas in another way than the one that the rebalancer judges by.
        for layer, placement in enumerate(live_placements()):
            rebalancer.switch(layer, placement)
        return rebalancer

    def shadow(self, balancer: Balancer | None) -> Shadow:
        """From the live placement."""
        placement, source = live_placements(), balancer.source.rank if balancer else -1

        def build() -> Replay:
            rebalance = self._rebalance_policy().next_placement if self.config.plan.incremental else None
            return Replay(self.deployment, placement, rebalance)

        replays = get_parallel().tp_rank == 0
        return Shadow(
            self.rank_sum, self.observer, source if source >= 0 else None, self.rows.ranks, build if replays else None
        )

    def compile(self, balancer: Balancer | None, tokens: Tokens) -> None:
        """All that a step or the planner thread would otherwise wait for. It has no collective."""
        config = self.config
        for top_k in {layer.top_k - layer.num_fused_shared_experts for layer in self.layers.values()}:
            if balancer:
                balancer.warm_up(top_k, tokens)
        for wanted, warm_up in (
            (balancer and self._has_choices, warm_up_table),
            (config.plans_batches, warm_up_batches),
            (config.prefetch_slots or config.plan.incremental, warm_up_sources),
            (config.prefetch_slots and not config.plans_batches, warm_up_slots),
            (config.plan.incremental, warm_up_placement),
            (True, warm_up_expected_routes),
        ):
            if wanted:
                warm_up()

    @property
    def _has_choices(self) -> bool:
        """Whether decode's table can have more than one row for an expert."""
        return bool(self._metadata.num_physical_experts > self._shape[1] or self.config.slots_serve_decode)

    def _rebalance_policy(self) -> RebalancePolicy:
        moe, groups = get_exec().moe, None
        if moe.eplb_algorithm == HIERARCHICAL:
            groups = ModelConfigForExpertLocation.from_model_config(self.model_config).num_groups
        threshold = moe.eplb_min_rebalancing_utilization_threshold
        return RebalancePolicy(
            self.rows.ranks,
            self._costs.move,
            self._nodes,
            groups,
            threshold,
            self.deployment.static,
            self.config.plan.balanced,
        )

    def _copy_transport(self) -> Transport:
        """On a group of its own, since the model's collectives would queue behind a copy."""
        if not self.rows.prefetch:
            return expert_transport()
        backend, options = dist.get_backend(get_parallel().moe_ep_group.device_group), None
        if self.device.type == "cuda":
            options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
            if not self.config.plans_batches:
                options.config.max_ctas = _SMS_FOR_COPIES
        seconds = get_server_args().dist_timeout
        timeout = timedelta(seconds=seconds) if seconds else None
        group, _ = dist.new_subgroups(self.rows.ranks, timeout=timeout, backend=backend, pg_options=options)
        transport = Transport(group)
        transport.warm_up(self.device)
        return transport
