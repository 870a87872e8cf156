"""The first placement, and SGLang's own EPLB.

Has each rank read `--init-expert-location` with the reader that the launcher checked it with. If that is the file of
`--eplb-save-placement`, has all ranks take the first one's, fit it to their number of slots, and start in order if it
has none yet.

Why: SGLang's reader fails on a byte-order mark, UTF-16 or an upper-case extension, and trusts what it reads. Each node
saves a file of its own, and ranks that began from different placements would send tokens to the wrong experts.

Drop when: SGLang checks the file, reads it however it was saved, and on one rank.

Makes `plan_placement` the planner of `--eplb-algorithm incremental` when `--init-expert-location` gives a load.

Why: SGLang's algorithms are a fixed list.

Drop when: SGLang lets a plugin register an EPLB algorithm.

Under `incremental`, leaves SGLang's EPLB manager out. Otherwise tells the runtime of that manager's rebalances.

Why: it plans on the serving thread from no knowledge of where experts are, and moves a layer whole, through memory
that it allocates then.

Drop when: SGLang lets a plugin supply the EPLB manager.

Has experts travel on one process group. Where we send any, SGLang's EPLB uses our group too, and its own is not
warmed up. Where only SGLang sends them, measures its buffers for `sglang-ep status`.

Why: NCCL keeps point-to-point buffers for each group. SGLang allocates the default group's under `--enable-eplb`, even
if its EPLB does not run, and we send on the expert-parallel group, whose buffers our dispatcher uses too.

Drop when: SGLang's EPLB sends on the expert-parallel group.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from sglang.srt.eplb.expert_location import (
    ExpertLocationMetadata,
    ModelConfigForExpertLocation,
)
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import get_exec, get_parallel, get_server_args

from sglang_ep.config import HIERARCHICAL, INCREMENTAL_ALGORITHMS, TRIVIAL_LOCATION, EpConfig
from sglang_ep.distributed.transport import memory_taken_by
from sglang_ep.formats.placement import SGLANG_KEY
from sglang_ep.launch.initial_location import read_initial_location
from sglang_ep.patches import hooks
from sglang_ep.planning.dispatch.plain import slots_of_experts
from sglang_ep.planning.placement.plan import plan_placement
from sglang_ep.planning.placement.simple import resized
from sglang_ep.runtime import EpRuntime

logger = logging.getLogger(__name__)
_ALGORITHMS = "sglang.srt.eplb.eplb_algorithms"
_RUNNER = "sglang.srt.model_executor.model_runner.ModelRunner"
# What SGLang's warm-up took, if it ran.
_sglangs_bytes: int | None = None


def apply() -> None:
    hooks.around("sglang.srt.eplb.expert_location.compute_initial_expert_location_metadata", _initial_location)

    hooks.around(f"{_ALGORITHMS}.compute_algorithm", _algorithm_of)
    hooks.around(f"{_ALGORITHMS}.rebalance_experts", _plan_first_placement)

    hooks.around(f"{_RUNNER}.maybe_init_eplb_manager", _sglangs_manager)
    hooks.around("sglang.srt.eplb.expert_location_updater.ExpertLocationUpdater.update", _rebalance)

    hooks.around("sglang.srt.distributed.bootstrap._prewarm_eplb_p2p", _warm_up_default_group)
    hooks.assign("sglang.srt.eplb.expert_location_updater.P2POp", _transfer)
    hooks.after("sglang.srt.managers.scheduler.Scheduler.init_model_worker", _report_buffers)


def _initial_location(read_sglangs: Callable[..., Any], model_config: Any, moe_ep_rank: int) -> Any:
    moe, model = get_exec().moe, ModelConfigForExpertLocation.from_model_config(model_config)
    if moe.init_expert_location == TRIVIAL_LOCATION or model is None:
        return read_sglangs(model_config, moe_ep_rank)
    experts = model.num_logical_experts
    given, config = moe.init_expert_location, EpConfig.of(get_server_args())
    slots = experts + moe.ep_num_redundant_experts
    found = read_initial_location(given, config, layers=model.num_layers, experts=experts, slots=slots)
    if config.resumes(given):
        found = get_parallel().tp_group.broadcast_object(found)
    if found is None:
        logger.warning("%s does not exist yet, so this first boot starts with the experts in order", given)
        return ExpertLocationMetadata.init_trivial(model_config, moe_ep_rank)
    key, array = found
    if key == SGLANG_KEY and array.shape[1] != slots:
        logger.warning(
            "%s has %d slots a layer, and this launch %d. It starts from that placement, with replicas %s",
            *(given, array.shape[1], slots, "added" if slots > array.shape[1] else "dropped"),
        )
        array = resized(array, slots)
    if key == SGLANG_KEY:
        return ExpertLocationMetadata.init_by_mapping(model_config, torch.from_numpy(array), moe_ep_rank=moe_ep_rank)
    # torch can sum no unsigned type but the narrowest.
    return ExpertLocationMetadata.init_by_eplb(
        model_config, torch.from_numpy(array.astype(np.int64) if array.dtype.kind == "u" else array)
    )


def _algorithm_of(compute: Callable[..., Any], raw_algorithm: str, **options: Any) -> Any:
    return raw_algorithm if raw_algorithm in INCREMENTAL_ALGORITHMS else compute(raw_algorithm, **options)


def _plan_first_placement(plan: Callable[..., Any], **options: Any) -> Any:
    if options["algorithm"] not in INCREMENTAL_ALGORITHMS:
        return plan(**options)
    load, slots = options["tokens_per_expert"].cpu().numpy(), options["num_physical_experts"]
    experts, ranks = load.shape[-1], slots // options["num_local_physical_experts"]
    placement = plan_placement(
        load,
        ranks=ranks,
        redundant=slots - experts,
        nodes=min(options["num_nodes"], ranks),
        groups=options["num_groups"] if options["algorithm"] == HIERARCHICAL else None,
    )
    table = torch.from_numpy(np.stack([slots_of_experts(row, experts) for row in placement]))
    return torch.from_numpy(placement), table, (table >= 0).sum(dim=-1)


def _sglangs_manager(build: Callable[[ModelRunner], None], runner: ModelRunner) -> None:
    runner.eplb_manager = None
    if not EpConfig.of(get_server_args()).plan.incremental:
        build(runner)


def _rebalance(
    update: Callable[..., object],
    updater: object,
    weights: Mapping[int, Sequence[torch.Tensor]],
    new: object,
    *,
    update_layer_ids: list[int],
    **options: object,
) -> object:
    runtime = EpRuntime.current
    assert runtime
    if runtime.layers:
        weights = runtime.placed_tensors()
    with runtime.sglang_moves_experts():
        result = update(updater, weights, new, update_layer_ids=update_layer_ids, **options)
    if max(weights.keys()) in update_layer_ids:
        runtime.observer.rebalanced()
    return result


def _our_group() -> dist.ProcessGroup | None:
    """The group that our runtime warms up, if it has every rank that SGLang's EPLB may name."""
    group = get_parallel().moe_ep_group.device_group
    return group if EpConfig.of(get_server_args()).sends_experts and group.size() == dist.get_world_size() else None


def _warm_up_default_group(warm_up: Callable[[], None]) -> None:
    global _sglangs_bytes
    if _our_group() is None:
        _sglangs_bytes = memory_taken_by(warm_up, torch.device("cuda"))


def _transfer(*, group: dist.ProcessGroup | None = None, **options: Any) -> dist.P2POp:
    return dist.P2POp(group=group or _our_group(), **options)


def _report_buffers(*_: object) -> None:
    if EpRuntime.current and _sglangs_bytes is not None:
        EpRuntime.current.observer.takes("transport", _sglangs_bytes)
