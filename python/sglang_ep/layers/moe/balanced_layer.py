"""What our two MoE layers, the CPU's and the GPU's, have in common: a placement, a planner and a decode table."""

from typing import Any

import numpy as np
import torch
from sglang.srt.eplb.expert_location import get_global_expert_location_metadata
from sglang.srt.layers.dp_attention import get_is_extend_in_batch
from sglang.srt.layers.moe import get_deepep_mode
from sglang.srt.runtime_context import get_parallel, get_server_args

from sglang_ep.layers.moe.costs import Costs
from sglang_ep.layers.moe.ids import LogicalIds
from sglang_ep.layers.moe.moonep.planner import BatchPlanner
from sglang_ep.layers.moe.table import LayerTable
from sglang_ep.settings import Settings, wants_moonep


class BalancedLayer:
    """A mixin for SGLang's `FusedMoE`.

    planner: none if no batch is planned. table: none in normal mode, and for a draft, whose experts have no replicas.
    """

    costs: Costs
    planner: BatchPlanner | None = None
    table: LayerTable | None = None

    @property
    def shared_slots(self) -> int:
        """The slots on each rank, after its placed ones, that routes to a fused shared expert are dispatched to."""
        return 0

    @property
    def placement(self: Any) -> LogicalIds:
        return LogicalIds(with_shared_slots(live_placement(self)[None], self.moe_ep_size, self.shared_slots)[0])

    def replicas_for(self, slots: torch.Tensor) -> torch.Tensor:
        return self.table.look_up(slots) if self.table else slots

    def weights_changed(self) -> None:
        if self.planner:
            self.planner.weights_changed()


def is_low_latency() -> bool:
    """Whether this step is one that a graph may capture. It is the same on every rank."""
    return bool(get_deepep_mode().resolve(get_is_extend_in_batch()).is_low_latency())


def live_placement(layer: Any) -> LogicalIds:
    """[P] the logical expert in each of a `FusedMoE`'s placed slots, as of now."""
    metadata = get_global_expert_location_metadata() if layer.uses_expert_location else None
    if metadata is None:
        return LogicalIds(np.arange(layer._num_global_routed))
    return LogicalIds(metadata.physical_to_logical_map_cpu.numpy()[layer.layer_id].astype(np.int64))


def with_shared_slots(placements: np.ndarray, ranks: int, shared: int) -> np.ndarray:
    """placements: [layers, P]. Each rank's shared slots follow its own, and hold experts that no other slot has."""
    if not shared:
        return placements
    extra = placements.max() + 1 + np.arange(ranks * shared).reshape(1, ranks, shared).repeat(len(placements), axis=0)
    return np.concatenate((placements.reshape(len(placements), ranks, -1), extra), axis=2).reshape(len(placements), -1)


def dispatch_nodes() -> int:
    parallel = get_parallel()
    return int(max(parallel.nnodes // parallel.pp_size, 1))


def planner_options(costs: Costs) -> dict[str, Any]:
    server_args = get_server_args()
    settings = Settings.of(server_args) if wants_moonep(server_args) else Settings()
    copy_cost = costs.copy if settings.moonep_copy_cost is None else settings.moonep_copy_cost
    return {"tolerance": settings.moonep_tolerance, "copy_cost": copy_cost}


def balanced_layers(model: torch.nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, BalancedLayer)]


def batch_planners(model: torch.nn.Module) -> list[BatchPlanner]:
    return [layer.planner for layer in balanced_layers(model) if layer.planner]
