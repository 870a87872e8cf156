"""Under `moonep` and `balanced`, gives each MoE layer a table for low-latency steps, and keeps it up to date between
steps.

Why: those steps run in CUDA graphs, where nothing can be planned. SGLang has no hook before or after a step.

Drop when: SGLang's static dispatch map can split an expert, and a plugin can update it.
"""

import logging
from collections.abc import Callable
from typing import Any

from sglang.srt.eplb.expert_location import get_global_expert_location_metadata
from sglang.srt.layers.moe import get_deepep_mode
from sglang.srt.runtime_context import get_parallel, get_server_args

from sglang_ep.eplb.decode_tables import DecodeTables
from sglang_ep.kernels.cpu.warm_up import one_compiler_at_a_time
from sglang_ep.layers.moe.balanced_layer import balanced_layers, with_shared_slots
from sglang_ep.patches import hooks
from sglang_ep.planning.replica_table import warm_up_table
from sglang_ep.settings import plans_dispatch

logger = logging.getLogger(__name__)

_RUNNER = "sglang.srt.model_executor.model_runner.ModelRunner"


def apply() -> None:
    hooks.after(f"{_RUNNER}.load_model", _attach)
    hooks.around(f"{_RUNNER}.forward", _step)


def tables_of(runner: Any) -> DecodeTables | None:
    return getattr(runner, "sglang_ep_tables", None)


def _attach(_: None, runner: Any) -> None:
    if not plans_dispatch(get_server_args()) or not get_deepep_mode().enable_low_latency():
        return
    metadata = get_global_expert_location_metadata()
    layers = [layer for layer in balanced_layers(runner.model) if layer.uses_expert_location]
    if not layers or metadata is None:
        return
    if metadata.num_physical_experts == metadata.num_logical_experts:
        if get_parallel().tp_rank == 0:
            logger.warning("Decode has no replicas to balance: give --ep-num-redundant-experts or --deepep-mode normal")
        return
    first, ids = layers[0], [layer.layer_id for layer in layers]

    def placements() -> Any:
        placed = get_global_expert_location_metadata().physical_to_logical_map_cpu.numpy()[ids]
        return with_shared_slots(placed, first.moe_ep_size, first.shared_slots)

    tables = DecodeTables(get_parallel().tp_group.cpu_group, placements, first.costs.read, first.w13_weight.device)
    for index, layer in enumerate(layers):
        layer.table = tables.layer(index)
    runner.sglang_ep_tables = tables
    with one_compiler_at_a_time():
        warm_up_table()


def _step(forward: Callable[..., Any], runner: Any, forward_batch: Any, *args: Any, **kwargs: Any) -> Any:
    if (tables := tables_of(runner)) is None:
        return forward(runner, forward_batch, *args, **kwargs)
    tables.before_step()
    output = forward(runner, forward_batch, *args, **kwargs)
    # The batch's flag, which all ranks share: a graph's replay does not set the one that the layers read.
    if get_deepep_mode().resolve(forward_batch.is_extend_in_batch).is_low_latency():
        tables.after_decode_step()
    return output
