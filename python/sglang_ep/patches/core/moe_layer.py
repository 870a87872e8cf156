"""The MoE layer's rows, its dispatcher and its router.

Builds SGLang's MoE layer with MoonEP's prefetch slots as further experts, and a draft's with as many as its
target's. Under `deepep`, gives the layer our dispatcher where SGLang's cannot run.

Why: with ordinary rows, SGLang's dispatchers, runners and quantisation methods need no change. DeepEP's low-latency
buffer is shared by the target and the draft, and is laid out for one number of experts. DeepEP needs a GPU, and SGLang
cannot join it to the `triton` runner.

Drop when: SGLang lets a plugin register a dispatcher, and add rows to a layer.

Makes SGLang's MoE layer load an expert into every row that the placement gives it, and find a fused shared
expert's row behind any redundant ones.

Why: it loads only the nearest, and so leaves a second slot on the same rank uninitialised. For scales that are kept
for all ranks' experts, it takes the placement to be the trivial one. And it knows nothing of prefetch slots. A draft's
loader, and the routers with no all-to-all, number the shared expert straight after the checkpoint's routed ones.

Drop when: SGLang's loader reads `physical_to_logical_map`, and both number the shared expert from the layer's rows.

Has routers give their expert ids to the FlashInfer runners, wherever those ids have to be mapped.

Why: those runners would route from the logits inside their kernels, and know nothing of replicas or of a placement.
For NVFP4, SGLang raises in the first step.

Drop when: SGLang chooses the standard format whenever it remaps.
"""

from collections.abc import Callable

import numpy as np
import torch
from sglang.srt.eplb.expert_location import ExpertLocationMetadata, get_global_expert_location_metadata
from sglang.srt.layers.moe import get_deepep_mode, get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.layers.moe.ep_moe.layer import DeepEPMoE
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner import MoeRunnerConfig
from sglang.srt.layers.moe.token_dispatcher.base import BaseDispatcher
from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatcher
from sglang.srt.layers.moe.topk import (
    TopK,
    TopKOutput,
    TopKOutputChecker,
    TopKOutputFormat,
    is_expert_remapping_enabled,
)
from sglang.srt.layers.moe.utils import (
    get_num_fused_shared_experts,
    has_per_rank_fused_shared_slots,
    uses_per_rank_fused_shared_slots,
)
from sglang.srt.runtime_context import get_exec, get_server_args

from sglang_ep import compat
from sglang_ep.config import EpConfig, LaunchError, Plan
from sglang_ep.launch.gpu import STANDARD_INPUT_RUNNERS
from sglang_ep.layers.moe.dispatcher import DeepEPForTriton, TorchDispatcher
from sglang_ep.layers.moe.layout import experts_at_load, placed_rows, token_transport
from sglang_ep.patches import hooks

_LAYER = "sglang.srt.layers.moe.fused_moe_triton.layer"


def apply() -> None:
    hooks.around(f"{_LAYER}.FusedMoE.__init__", _add_rows)
    hooks.around(f"{_LAYER}.create_moe_dispatcher", _create_dispatcher)
    hooks.around("sglang.srt.layers.moe.ep_moe.layer.get_moe_impl_class", _layer_class)

    hooks.around("sglang.srt.eplb.expert_location.ExpertLocationMetadata.logical_to_all_physical", _every_row)
    hooks.around("sglang.srt.layers.moe.fused_moe_triton.layer.FusedMoE.weight_loader", _load_drafts_shared)
    hooks.before("sglang.srt.layers.moe.token_dispatcher.standard.StandardDispatcher.dispatch", _route_to_shared)

    hooks.after("sglang.srt.layers.moe.topk.TopK.bind_runner_backend", _give_ids)


def _draft_rows() -> int | None:
    """While a draft is built: the rows, over all ranks, that its layers must have. None if any will do."""
    metadata = get_global_expert_location_metadata()
    both_use_deepep = get_exec().moe.moe_a2a_backend == "deepep" and get_moe_a2a_backend().is_deepep()
    if metadata and both_use_deepep and not _plan().torch_dispatcher and get_deepep_mode().enable_low_latency():
        return placed_rows(metadata).total
    return None


def _plan() -> Plan:
    return EpConfig.of(get_server_args()).plan


def _add_rows(build: Callable[..., None], layer: FusedMoE, num_experts: int, *args: object, **options: int) -> None:
    if metadata := get_global_expert_location_metadata():
        rows, shared = placed_rows(metadata), options.get("num_fused_shared_experts", 0)
        if shared > 1 and has_per_rank_fused_shared_slots(shared):
            # SGLang's DeepSeek file leaves room for only one on each rank.
            missing = metadata.num_physical_experts + rows.ranks * shared - num_experts
            num_experts, options["top_k"] = num_experts + missing, options["top_k"] + missing // rows.ranks
        if options.get("uses_expert_location", True) and not compat.building_draft():
            # Some model files, such as GLM-4's, leave the redundant experts out.
            if num_experts == metadata.num_logical_experts + shared:
                num_experts = metadata.num_physical_experts + shared
            num_experts += rows.ranks * rows.prefetch
        # With a fused shared expert, the draft's router has to know of the spare rows, and only ours does.
        elif (wanted := _draft_rows()) and (_plan().balanced or not shared):
            num_experts = max(num_experts, wanted + rows.ranks * shared)
    build(layer, num_experts, *args, **options)


def _takes_our_dispatcher() -> bool:
    # A draft may have another backend than its target.
    if not get_moe_a2a_backend().is_deepep():
        return False
    return _plan().torch_dispatcher or get_moe_runner_backend().is_triton()


def _layer_class(sglangs: Callable[..., type], *args: object, **options: object) -> type:
    chosen = sglangs(*args, **options)
    # That subclass expects DeepEP's formats.
    return FusedMoE if chosen is DeepEPMoE and _takes_our_dispatcher() else chosen


def _create_dispatcher(
    sglangs: Callable[..., BaseDispatcher], config: MoeRunnerConfig, **options: object
) -> BaseDispatcher:
    if not _takes_our_dispatcher():
        return sglangs(config, **options)
    # With no runner, a quantisation method takes the standard input itself.
    if config.runner_backend and config.runner_backend.value not in STANDARD_INPUT_RUNNERS:
        raise LaunchError(f"The {config.runner_backend.value} runner needs DeepEP, and cannot use --ep-transport torch")
    # Runners scale a standard input's result. Under all-to-all, so does the model file.
    config.routed_scaling_factor = None
    if not _plan().torch_dispatcher:
        return DeepEPForTriton(sglangs(config, **options))
    return TorchDispatcher(token_transport(), config.num_local_experts)


def _every_row(
    nearest: Callable[..., list[int]],
    metadata: ExpertLocationMetadata,
    layer: int,
    expert: int,
    require_global_experts: bool = False,
) -> list[int]:
    if layer >= metadata.num_layers:
        return nearest(metadata, layer, expert, require_global_experts)
    rows = placed_rows(metadata)
    found = np.flatnonzero(experts_at_load(metadata, layer) == expert)
    if require_global_experts and uses_per_rank_fused_shared_slots():
        found += found // rows.width * get_num_fused_shared_experts()
    return found.tolist()


def _load_drafts_shared(
    load: Callable[..., None],
    layer: FusedMoE,
    param: torch.nn.Parameter,
    loaded_weight: torch.Tensor,
    weight_name: str,
    shard_id: str,
    expert_id: int | None,
) -> None:
    metadata = None if layer.uses_expert_location else get_global_expert_location_metadata()
    if metadata and expert_id is not None:
        shared = expert_id - metadata.num_logical_experts
        if 0 <= shared < layer.num_fused_shared_experts:
            expert_id = max(expert_id, layer.num_global_routed_experts + shared)
    load(layer, param, loaded_weight, weight_name, shard_id, expert_id)


def _route_to_shared(dispatcher: StandardDispatcher, hidden_states: torch.Tensor, topk_output: TopKOutput) -> None:
    shared, metadata = dispatcher.num_local_shared_experts, get_global_expert_location_metadata()
    if not shared or not metadata or dispatcher.num_experts - shared == metadata.num_logical_experts:
        return
    if TopKOutputChecker.format_is_standard(topk_output) and not uses_per_rank_fused_shared_slots():
        for back in range(1, shared + 1):
            column = topk_output.topk_ids[:, -back]
            column.masked_fill_(column >= 0, dispatcher.num_experts - back)


def _give_ids(_: None, router: TopK, *__: object, **___: object) -> None:
    mapped = not router.is_draft and (is_expert_remapping_enabled() or EpConfig.of(get_server_args()).plan.balanced)
    if mapped and router.topk_config.output_format == TopKOutputFormat.BYPASSED:
        router.topk_config.output_format = TopKOutputFormat.STANDARD
