"""Build a rank's balancing from the launch's arguments, and join it to SGLang's MoE layers."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from statistics import mode
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.eplb.expert_location import ModelConfigForExpertLocation, get_global_expert_location_metadata
from sglang.srt.layers.moe import get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.runtime_context import get_exec, get_parallel, get_server_args

from sglang_ep.balancing.audit import Audited
from sglang_ep.balancing.deployment import Arguments, Deployment
from sglang_ep.balancing.holdings import SlotUse
from sglang_ep.balancing.interfaces import PlanBaseline
from sglang_ep.balancing.observer import Observer, PlacementFile
from sglang_ep.balancing.rank import Rank, RankExperts
from sglang_ep.balancing.sender import TensorsOf
from sglang_ep.balancing.telemetry import COMBINE, DISPATCH, EXPERTS, NO_METRICS, Metrics
from sglang_ep.balancing.timers import StepTimer
from sglang_ep.config import TRIVIAL_LOCATION, EpConfig, LaunchError
from sglang_ep.distributed.transport import Transport
from sglang_ep.formats.containers import read_content
from sglang_ep.formats.faults import FileError, naming
from sglang_ep.formats.placement import SGLANG_KEY
from sglang_ep.layers.moe.layout import expert_tensors, follow_slots, live_placements, shape_of
from sglang_ep.planning.cost.model_shape import MODELS, ModelShape
from sglang_ep.runtime.sglang_eplb import baseline_dispatch, switch_layer

logger = logging.getLogger(__name__)

_MOVE_TIMEOUT_SECONDS = 120


def log_once(message: str, *args: object) -> None:
    logger.log(logging.INFO if get_parallel().tp_rank == 0 else logging.DEBUG, message, *args)


def build_rank(
    model: torch.nn.Module,
    model_config: ModelConfig,
    layers: dict[int, FusedMoE],
    tensors_of: TensorsOf,
    same_tokens: bool,
    plan_baseline: PlanBaseline | None,
) -> Rank:
    """Build it, join it to SGLang's layers and maps, and log what it takes. Every rank calls this at the same time."""
    parallel, metadata = get_parallel(), get_global_expert_location_metadata()
    config, device = EpConfig.of(get_server_args()), metadata.physical_to_logical_map.device
    # The most common top-k is sampled, if the layers differ. Every rank has the same shared experts.
    top_k = mode([layer.top_k - layer.num_fused_shared_experts for layer in layers.values()] or [0])
    # These are found in any model file, whether or not we could move their experts.
    timed = {
        each.layer_id: each for each in model.modules() if isinstance(each, FusedMoE) and each.uses_expert_location
    }
    fused = max((layer.num_fused_shared_experts for layer in timed.values()), default=0)
    shape = shape_of(timed[max(timed)]) if timed else MODELS["v3"]
    shape = replace(shape, moe_layers=len(timed), experts=metadata.num_logical_experts)
    deployment = _describe_deployment(config, model_config, shape, metadata.ep_size, device, fused)
    switch = partial(switch_layer, metadata, rank=parallel.moe_ep_rank, nodes=deployment.nodes)
    timeout = timedelta(seconds=get_server_args().dist_timeout or _MOVE_TIMEOUT_SECONDS)

    def new_group(_: str) -> dist.ProcessGroup:
        # With nothing to measure, no other thread has collectives, and SGLang's own group will do.
        return (
            dist.new_subgroups(parallel.tp_size, backend="gloo")[0]
            if config.times_steps
            else parallel.tp_group.cpu_group
        )

    audits = _audits(config, deployment.ranks)
    rank = Rank(
        deployment,
        RankExperts(
            live_placements(),
            sorted(layers),
            tensors_of,
            device,
            switch,
            top_k,
            sorted(timed) * config.measures if config.times_steps else None,
            Audited(partial(_audited_tensors, layers, config), fused, parallel.moe_tp_rank) if audits else None,
        ),
        Transport(parallel.moe_ep_group.device_group, timeout),
        new_group,
        _make_observer(config),
        same_tokens=same_tokens,
        static=baseline_dispatch(config) == "static",
        plan_baseline=plan_baseline,
    )
    if config.plan.moonep:
        follow_slots(metadata, rank.holdings.prefetched)
    if config.plans_batches or config.shares_slots:
        for layer in layers.values():
            _hook_dispatcher(layer, rank)
    if rank.times and config.measures:
        for layer in timed.values():
            time_layer(layer, rank.times.steps)
    if config.plan.incremental:
        # SGLang's first maps choose among replicas in another way than the one that the rebalancer judges by.
        for index, placement in enumerate(rank.holdings.placements):
            switch(index, placement)
    _check_split(rank)
    _log_memory(rank, list(timed.values()))
    return rank


def _audits(config: EpConfig, ranks: int) -> bool:
    if config.ep_skip_startup_check or not config.plan.experts or ranks == 1:
        return False
    if dummy := get_server_args().load_format == "dummy":
        log_once("The start-up check and the audit are off, since with dummy weights an expert's replicas differ")
    return not dummy


def _audited_tensors(layers: dict[int, FusedMoE], config: EpConfig, layer: int) -> dict[str, torch.Tensor]:
    """Some of FlashInfer's runners derive an expert's scalars from all of its rank's. We move no expert under those."""
    by_rank = get_moe_runner_backend().value.startswith("flashinfer")
    by_rank &= not (config.plan.incremental or config.prefetch_slots)
    tensors = expert_tensors(layers[layer]).items()
    return {name: tensor for name, tensor in tensors if not by_rank or tensor[0].numel() > 2}


def _describe_deployment(
    config: EpConfig, model_config: ModelConfig, shape: ModelShape, ranks: int, device: torch.device, fused: int
) -> Deployment:
    sources = get_exec().moe, get_exec().overlap, get_parallel(), get_server_args()
    args = Arguments.read(*sources, ep_size=ranks, moe_a2a_backend=get_moe_a2a_backend().value)
    shape = replace(shape, groups=ModelConfigForExpertLocation.from_model_config(model_config).num_groups or 1)
    return Deployment.of(args, config, shape, on_cpu=device.type == "cpu", fused=fused)


def _make_observer(config: EpConfig) -> Observer:
    parallel, initial = get_parallel(), get_exec().moe.init_expert_location
    first = parallel.tp_rank == 0
    metrics = Metrics() if get_server_args().enable_metrics and first else NO_METRICS
    observer = Observer(metrics, logs=first, slots_last=config.slots_serve_decode)
    # On every node, so that each finds the file when it restarts.
    if (path := config.eplb_save_placement) and parallel.tp_rank % max(parallel.tp_size // parallel.nnodes, 1) == 0:
        observer.file = PlacementFile(Path(path), config.resumes(initial) and _has_our_slots(path), observer.late)
        if observer.file.from_earlier_launch and initial == TRIVIAL_LOCATION:
            logger.warning("%s has a placement already. To start from it, give it to --init-expert-location too", path)
        else:
            observer.file.save(live_placements())
    return observer


def _has_our_slots(path: str) -> bool:
    """Say whether the saved placement was taken as it is. One that had to be resized must not be lost."""
    with suppress(FileError), naming(path):
        return np.shape(read_content(Path(path))[SGLANG_KEY]) == live_placements().shape
    return False


def _check_split(rank: Rank) -> None:
    balancer = rank.balancer
    if not balancer or balancer.can_split or balancer.chooses_jointly:
        return
    if balancer.slot_use is SlotUse.SPLIT:
        raise LaunchError("There are too many ranks and replicas for the local split, which shared slots need")
    if balancer.replicated and not rank.exact:
        log_once("There are too many ranks and replicas for the local split, so they take turns in prefill too")


def _log_memory(rank: Rank, layers: list[FusedMoE]) -> None:
    deployment, observer, rows = rank.deployment, rank.observer, rank.rows
    row = sum(tensor[0].nbytes for layer in layers for tensor in expert_tensors(layer).values())
    observer.takes("replicas", row * get_exec().moe.ep_num_redundant_experts // rows.ranks)
    mib = {use: nbytes / 2**20 for use, nbytes in observer.memory.items()}
    if rows.prefetch:
        log_once(
            "MoonEP: %d prefetch slots in each of %d layers take %.1f MiB on each rank",
            *(rows.prefetch, len(layers), mib["slots"]),
        )
    if deployment.config.plan.incremental:
        log_once(
            "Incremental EPLB over %d ranks on %d node(s): every %d steps, at most %d moves to and from a rank in a "
            "step, through %.1f MiB reserved on each rank",
            *(rows.ranks, deployment.nodes, deployment.interval, deployment.config.eplb_max_moves_per_step),
            mib["staging"],
        )
    if mib.get("transport"):
        log_once("NCCL's buffers for sending experts take %.1f MiB on each rank", mib["transport"])


def _hook_dispatcher(layer: FusedMoE, rank: Rank) -> None:
    """Call MoonEP round a layer's dispatcher, for the slots that are filled within a step.

    The router would not do: a rank with no tokens skips it, and a prefill graph captures it.
    """
    index, shared, width = layer.layer_id, layer.num_fused_shared_experts, rank.rows.width

    def before(_: object, hidden: torch.Tensor, routes: StandardTopKOutput) -> tuple[torch.Tensor, object]:
        rank.before_dispatch(index)
        if not rank.controller.plans_batch:
            return hidden, routes
        ids = routes.topk_ids
        if not shared:
            return hidden, routes._replace(topk_ids=rank.redirect(index, ids))
        # SGLang has added the shared expert's column, and its row after each rank's others.
        routed = ids[:, :-shared]
        routed = rank.redirect(index, routed - routed.clamp(0) // (width + shared) * shared)
        routed += routed.clamp(0) // width * shared
        return hidden, routes._replace(topk_ids=torch.cat((routed, ids[:, -shared:]), dim=1))

    layer.dispatcher.register_pre_dispatch_hook(before)
    layer.dispatcher.register_post_dispatch_hook(lambda *_: rank.after_dispatch(index))


def time_layer(layer: FusedMoE, timer: StepTimer) -> None:
    """Time a layer's dispatch, experts and combine, whichever dispatcher and runner it has.

    SGLang's dispatcher hooks would not do: two-batch overlap calls each operation's two halves, and passes them by.
    """
    layer.run_moe_core = _timed(layer.run_moe_core, timer, layer.layer_id, EXPERTS)
    for operation, span in (("dispatch", DISPATCH), ("combine", COMBINE)):
        for name in (operation, f"{operation}_a", f"{operation}_b"):
            if method := getattr(layer.dispatcher, name, None):
                setattr(layer.dispatcher, name, _timed(method, timer, layer.layer_id, span))


def _timed(method: Callable[..., Any], timer: StepTimer, layer: int, span: int) -> Callable[..., Any]:
    def timed(*args: object, **options: object) -> Any:
        if torch.compiler.is_compiling() or not timer.start(layer, span):
            return method(*args, **options)
        try:
            return method(*args, **options)
        finally:
            timer.stop(layer, span)

    return timed
