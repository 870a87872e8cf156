"""`EpRuntime`: the one owner of a rank's balancing state. It is the same on a GPU and on the CPU."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.eplb.expert_location import ModelConfigForExpertLocation, get_global_expert_location_metadata
from sglang.srt.layers.moe import get_moe_a2a_backend
from sglang.srt.layers.moe.utils import is_moe_input_scattered_across_dp_ranks
from sglang.srt.runtime_context import get_exec, get_parallel, get_server_args

from sglang_ep.config import HIERARCHICAL, EpConfig
from sglang_ep.eplb.background import PlannerThread, RankSum
from sglang_ep.eplb.decode_tables import DecodeTables
from sglang_ep.eplb.maps import switch_layer
from sglang_ep.eplb.meter import DECODE, PREFILL, BalanceMeter
from sglang_ep.eplb.observer import Metrics, Observer
from sglang_ep.eplb.rebalancer import Rebalancer
from sglang_ep.eplb.staging import Staging
from sglang_ep.eplb.window import LoadWindow, logical_counts
from sglang_ep.kernels.balance import Source, Tokens
from sglang_ep.kernels.cpu.warm_up import one_compiler_at_a_time
from sglang_ep.layers.moe.balancer import Balancer, StepCounts
from sglang_ep.layers.moe.expert_tensors import expert_tensors
from sglang_ep.layers.moe.layout import expert_transport, live_placements, placed_layers, placed_rows
from sglang_ep.layers.moe.moonep.exact import ExactPlanner, PrefetchTotals
from sglang_ep.layers.moe.moonep.hooks import plan_before_dispatch
from sglang_ep.layers.moe.transport import Transport
from sglang_ep.planning.cost_model import CPU_COSTS, GPU_COSTS
from sglang_ep.planning.placement.plan import warm_up_placement
from sglang_ep.planning.rebalance import RebalancePolicy
from sglang_ep.planning.replica_table import warm_up_table
from sglang_ep.planning.step import plan_step

logger = logging.getLogger(__name__)

_MOVE_TIMEOUT_SECONDS = 120


class EpRuntime:
    """Every rank builds one after the weights load and before the KV cache is sized, and calls it round every step.

    Each part but the observer is None if the launch does not use it.
    """

    current: "EpRuntime | None" = None

    def __init__(self, model: torch.nn.Module, model_config: ModelConfig) -> None:
        parallel, self.config = get_parallel(), EpConfig.of(get_server_args())
        self._metadata, plan = get_global_expert_location_metadata(), self.config.plan
        self._device = self._metadata.physical_to_logical_map.device
        self._costs = CPU_COSTS if self._device.type == "cpu" else GPU_COSTS
        self._log = logger.info if parallel.tp_rank == 0 else logger.debug
        self.rows, self.observer = placed_rows(self._metadata), _observer(self.config)
        self.observer.save(live_placements())
        self.balancer: Balancer | None = None
        self.tables: DecodeTables | None = None
        self.moonep: ExactPlanner | None = None
        self.meter: BalanceMeter | None = None
        self.rebalancer: Rebalancer | None = None
        self._counts: StepCounts | None = None
        self._tensors: dict[int, list[torch.Tensor]] = {}
        self._prefetch_reported = PrefetchTotals()
        # With no all-to-all every rank routes every token. Each then counts only its own, which are this many.
        same_tokens = parallel.tp_size > 1 and not is_moe_input_scattered_across_dp_ranks()
        self._own_tokens = torch.zeros((), dtype=torch.int32, device=self._device) if same_tokens else None
        if not plan.balanced and not plan.incremental:
            return

        self._layers = placed_layers(model, self.rows)
        self._nodes = min(max(parallel.nnodes // parallel.pp_size, 1), self.rows.ranks)
        self._rank_sum = RankSum(dist.new_subgroups(parallel.tp_size, backend="gloo")[0], self._device)
        self._planner = PlannerThread(parallel.tp_group.cpu_group)
        shape = (self._metadata.num_layers, self._metadata.num_logical_experts, self.rows.ranks)
        self.meter = BalanceMeter(shape, self._device, self._rank_sum, self.observer.measured)
        if plan.balanced:
            self._start_balancer(same_tokens)
        if plan.incremental:
            self._start_rebalancer(model_config)

    @property
    def plans_decode(self) -> bool:
        """Whether MoonEP plans decode's batches too, so that no table serves them."""
        return bool(self.moonep and get_exec().moe.deepep_mode == "normal")

    def before_step(self, own_tokens: int) -> None:
        """own_tokens: the real tokens of this rank's DP replica."""
        self._counts = None
        if self._own_tokens is not None:
            self._own_tokens.fill_(own_tokens if get_parallel().attn_tp_rank == 0 else 0)
        if not self.balancer:
            return
        self.balancer.clear_counts()
        live = self._metadata.physical_to_logical_map_cpu.numpy()
        if len(moved := np.flatnonzero((live != self.balancer.placements).any(axis=1))):
            self.balancer.place(moved, live[moved].astype(np.int64))
        if self.tables:
            if len(moved):
                self.tables.experts_moved()
            self.tables.before_step()

    def tokens(self, live: torch.Tensor | None, total: int, by_replica: Sequence[int] | None) -> Tokens:
        """For a router's batch of `total` tokens. by_replica: each DP replica's part of them, None if all are equal."""
        if self._own_tokens is None:
            return Tokens(live)
        parallel = get_parallel()
        replica = parallel.attn_dp_rank
        first = sum(by_replica[:replica]) if by_replica else total * replica // parallel.attn_dp_size
        return Tokens(live, first, self._own_tokens)

    def step_counts(self) -> StepCounts | None:
        """Of the step that has just run: the balancer's, or else what the recorder has given to `recorded`."""
        if self._counts is None and self.balancer:
            self._counts = self.balancer.step_counts()
        return self._counts

    def recorded(self, by_slot: torch.Tensor) -> None:
        """by_slot: [layers, slots] where SGLang's own dispatch has sent this step's routes."""
        by_slot, metadata = by_slot.to(self._device, torch.int32), self._metadata
        by_expert = logical_counts(by_slot, metadata.physical_to_logical_map, metadata.num_logical_experts)
        self._counts = StepCounts(by_expert, by_slot, by_slot)

    def after_step(self, prefill: bool) -> None:
        """prefill: whether any rank had any."""
        if not self.meter or not (counts := self.step_counts()):
            return
        load = self.meter.add(counts, PREFILL if prefill else DECODE, alone=self.plans_decode)
        if self.tables and not prefill:
            self.tables.after_decode_step(load)
        if self.moonep and self.moonep.seconds:
            now, before = replace(self.moonep.totals), self._prefetch_reported
            self.observer.prefetched(now.copies - before.copies, now.slot_hits - before.slot_hits)
            self.observer.planned("step", self.moonep.seconds)
            self._prefetch_reported, self.moonep.seconds = now, 0.0
        if self.rebalancer:
            self.rebalancer.window.add(counts.by_expert)
            self.rebalancer.after_step()

    def weights_changed(self) -> None:
        """An update may replace any tensor, and leaves every copy of an expert out of date."""
        self._tensors = {}
        for part in (self.moonep, self.rebalancer):
            if part:
                part.weights_changed()

    def tensors_of(self, layer: int) -> list[torch.Tensor]:
        """A layer's per-expert tensors, each [rows, ...]."""
        if layer not in self._tensors:
            self._tensors[layer] = list(expert_tensors(self._layers[layer]).values())
        return self._tensors[layer]

    def placed_tensors(self) -> dict[int, list[torch.Tensor]]:
        return {layer: [tensor[: self.rows.placed] for tensor in self.tensors_of(layer)] for layer in self._layers}

    def _start_balancer(self, same_tokens: bool) -> None:
        rows, rank = self.rows, get_parallel().moe_ep_rank
        source = Source(-1 if same_tokens else rank, rows.ranks // self._nodes)
        static_rank = None if get_moe_a2a_backend().is_none() else rank
        has_replicas = self._metadata.num_physical_experts > self._metadata.num_logical_experts
        with one_compiler_at_a_time():
            self.balancer = Balancer(live_placements(), rows, source, static_rank, self._device)
            for top_k in {layer.top_k - layer.num_fused_shared_experts for layer in self._layers.values()}:
                self.balancer.warm_up(top_k, self.tokens(None, 1, None))
            if has_replicas:
                warm_up_table()
            if self.config.plan.moonep:
                plan_step([[1]], [[0]], [[-1]]).sent_by(0)
        if self.config.plan.moonep:
            self._start_moonep(self.balancer)
        elif has_replicas and not self.balancer.can_split:
            self._log("There are too many ranks and replicas for the local split, so they take turns in prefill too")
        if has_replicas and not self.plans_decode:
            planned = functools.partial(self.observer.planned, "table")
            self.tables = DecodeTables(self.balancer, self._planner, self._costs.read, planned)

    def _start_moonep(self, balancer: Balancer) -> None:
        config, rows = self.config, self.rows
        self.moonep = ExactPlanner(
            balancer,
            expert_transport(),
            self.tensors_of,
            self._device,
            tolerance=config.moonep_tolerance,
            copy_cost=self._costs.copy if config.moonep_copy_cost is None else config.moonep_copy_cost,
        )
        # In a GPU's prefill the reads hide behind the arithmetic, and the plan without them is exact and quicker.
        prefill_read = self._costs.read if self._device.type == "cpu" else 0
        for layer in self._layers.values():
            plan_before_dispatch(layer, self.moonep, rows, prefill_read, self._costs.read)
        if rows.prefetch:
            nbytes = sum(tensor[0].nbytes for layer in self._layers for tensor in self.tensors_of(layer))
            self._log(
                "MoonEP: %d prefetch slots in each of %d layers take %.1f MiB on each rank",
                *(rows.prefetch, len(self._layers), rows.prefetch * nbytes / 2**20),
            )

    def _start_rebalancer(self, model_config: ModelConfig) -> None:
        parallel, moe, metadata = get_parallel(), get_exec().moe, self._metadata
        interval, move_cost = moe.eplb_rebalance_num_iterations, self.config.eplb_move_cost
        groups = ModelConfigForExpertLocation.from_model_config(model_config).num_groups
        timeout = timedelta(seconds=get_server_args().dist_timeout or _MOVE_TIMEOUT_SECONDS)
        switch = functools.partial(switch_layer, metadata, rank=parallel.moe_ep_rank, nodes=self._nodes)
        self.rebalancer = Rebalancer(
            policy=RebalancePolicy(
                self.rows.ranks,
                self._costs.move if move_cost is None else move_cost,
                self._nodes,
                groups if moe.eplb_algorithm == HIERARCHICAL else None,
                moe.eplb_min_rebalancing_utilization_threshold,
                static=not self.balancer and moe.ep_dispatch_algorithm == "static",
            ),
            window=LoadWindow(
                metadata.num_layers, metadata.num_logical_experts, interval, self._device, self._rank_sum
            ),
            staging=Staging(Transport(parallel.moe_ep_group.device_group), timeout),
            planner=self._planner,
            group=parallel.tp_group.cpu_group,
            placement=live_placements,
            weights=self.placed_tensors,
            switch=switch,
            observer=self.observer,
            interval=interval,
            max_moves_per_step=self.config.eplb_max_moves_per_step,
            max_layers_per_step=moe.eplb_rebalance_layers_per_chunk,
        )
        self.rebalancer.staging.reserve(self.placed_tensors().values())
        self._log(
            "Incremental EPLB over %d ranks on %d node(s): every %d steps, at most %d moves a step, "
            "through %.1f MiB reserved on each rank",
            *(self.rows.ranks, self._nodes, interval, self.config.eplb_max_moves_per_step),
            self.rebalancer.staging.nbytes / 2**20,
        )
        with one_compiler_at_a_time():
            warm_up_placement()
            # SGLang's first maps choose among replicas in another way than the one that the rebalancer judges by.
            for layer, placement in enumerate(live_placements()):
                switch(layer, placement)


def _observer(config: EpConfig) -> Observer:
    parallel, path = get_parallel(), config.eplb_save_placement
    # On every node, so that each finds the file when it restarts.
    saves = parallel.tp_rank % max(parallel.tp_size // parallel.nnodes, 1) == 0
    keeps_metrics = get_server_args().enable_metrics and parallel.tp_rank == 0
    return Observer(Metrics() if keeps_metrics else None, Path(path) if path and saves else None)
