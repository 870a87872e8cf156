"""Builds SGLang's MoE layer with MoonEP's prefetch slots as further experts, and a draft's with as many as its
target's. Under `deepep`, gives the layer our dispatcher where SGLang's cannot run.

Why: with ordinary rows, SGLang's dispatchers, runners and quantisation methods need no change. DeepEP's low-latency
buffer is shared by the target and the draft, and is laid out for one number of experts. DeepEP needs a GPU, and SGLang
cannot join it to the `triton` runner.

Drop when: SGLang lets a plugin register a dispatcher, and add rows to a layer.
"""

from collections.abc import Callable

from sglang.srt.eplb.expert_location import get_global_expert_location_metadata
from sglang.srt.layers.moe import get_deepep_mode, get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.layers.moe.ep_moe.layer import DeepEPMoE
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner import MoeRunnerConfig
from sglang.srt.layers.moe.token_dispatcher.base import BaseDispatcher
from sglang.srt.layers.moe.utils import has_per_rank_fused_shared_slots
from sglang.srt.runtime_context import get_exec, get_server_args

from sglang_ep import compat
from sglang_ep.config import EpConfig, LaunchError, Plan
from sglang_ep.launch.gpu import STANDARD_INPUT_RUNNERS
from sglang_ep.layers.moe.dispatcher import DeepEPForTriton, TorchDispatcher
from sglang_ep.layers.moe.layout import placed_rows, token_transport
from sglang_ep.patches import hooks

_LAYER = "sglang.srt.layers.moe.fused_moe_triton.layer"


def apply() -> None:
    hooks.around(f"{_LAYER}.FusedMoE.__init__", _add_rows)
    hooks.around(f"{_LAYER}.create_moe_dispatcher", _create_dispatcher)
    hooks.around("sglang.srt.layers.moe.ep_moe.layer.get_moe_impl_class", _layer_class)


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
