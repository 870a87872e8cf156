"""Build the observer and the rebalancer from SGLang's runtime."""

import functools
import logging
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
from sglang.srt.eplb.expert_distribution import get_global_expert_distribution_recorder
from sglang.srt.eplb.expert_location import ModelConfigForExpertLocation, get_global_expert_location_metadata
from sglang.srt.runtime_context import get_exec, get_parallel, get_server_args

from sglang_ep.eplb.maps import switch_layer
from sglang_ep.eplb.metrics import Metrics
from sglang_ep.eplb.observer import Observer
from sglang_ep.eplb.rebalancer import Rebalancer
from sglang_ep.eplb.staging import Staging
from sglang_ep.host import needs_portable_platform
from sglang_ep.kernels.cpu.warm_up import one_compiler_at_a_time
from sglang_ep.layers.moe.costs import CPU_COSTS, GPU_COSTS
from sglang_ep.planning.placement.plan import warm_up_placement
from sglang_ep.planning.rebalance import RebalancePolicy
from sglang_ep.settings import HIERARCHICAL, Settings

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 120


def live_placements() -> np.ndarray:
    """[layers, slots]"""
    return get_global_expert_location_metadata().physical_to_logical_map_cpu.numpy().astype(np.int64)


@functools.cache
def observer() -> Observer:
    parallel, server_args = get_parallel(), get_server_args()
    path = Settings.of(server_args).eplb_save_placement
    # On every node, so that each finds the file when it restarts.
    saves = path and parallel.tp_rank % max(parallel.tp_size // parallel.nnodes, 1) == 0
    keeps_metrics = server_args.enable_metrics and parallel.tp_rank == 0
    return Observer(Metrics() if keeps_metrics else None, Path(path) if path and saves else None)


def expert_nodes() -> int:
    """The nodes that the expert-parallel ranks span."""
    parallel = get_parallel()
    return int(min(parallel.nnodes, parallel.moe_ep_size))


def build_rebalancer(runner: Any) -> Rebalancer:
    """Before the model is loaded, and with an `AlwaysCountingRecorder` in place."""
    parallel, moe, settings = get_parallel(), get_exec().moe, Settings.of(get_server_args())
    metadata, rank = get_global_expert_location_metadata(), parallel.moe_ep_rank
    interval, nodes = moe.eplb_rebalance_num_iterations, expert_nodes()
    move_cost = settings.eplb_move_cost
    if move_cost is None:
        move_cost = (CPU_COSTS if needs_portable_platform() else GPU_COSTS).move
    groups = ModelConfigForExpertLocation.from_model_config(runner.model_config).num_groups
    return Rebalancer(
        policy=RebalancePolicy(
            metadata.ep_size,
            move_cost,
            nodes,
            groups if moe.eplb_algorithm == HIERARCHICAL else None,
            moe.eplb_min_rebalancing_utilization_threshold,
        ),
        window=get_global_expert_distribution_recorder().window,
        staging=Staging(
            parallel.moe_ep_group.device_group, timedelta(seconds=get_server_args().dist_timeout or _TIMEOUT_SECONDS)
        ),
        group=parallel.tp_group.cpu_group,
        placement=live_placements,
        weights=lambda: runner.model.routed_experts_weights_of_layer,
        switch=functools.partial(switch_layer, metadata, rank=rank, nodes=nodes),
        observer=observer(),
        interval=interval,
        max_moves_per_step=settings.eplb_max_moves_per_step,
        max_layers_per_step=moe.eplb_rebalance_layers_per_chunk,
    )


def prepare_rebalancer(rebalancer: Rebalancer) -> None:
    """After the model is loaded, and before the KV cache is sized."""
    rebalancer.staging.reserve(rebalancer.weights().values())
    if get_parallel().tp_rank == 0:
        logger.info(
            "Incremental EPLB over %d ranks on %d node(s): every %d steps, at most %d moves a step, "
            "through %.1f MiB reserved on each rank",
            *(rebalancer.staging.ranks, rebalancer.policy.nodes, rebalancer.interval, rebalancer.max_moves_per_step),
            rebalancer.staging.nbytes / 2**20,
        )
    with one_compiler_at_a_time():
        warm_up_placement()
