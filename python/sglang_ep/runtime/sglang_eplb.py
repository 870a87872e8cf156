"""SGLang's own EPLB, as we use it: its algorithm and dispatch for the baseline, and its placement maps."""

import numpy as np
import torch
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.eplb import eplb_algorithms
from sglang.srt.eplb.expert_location import (
    ExpertLocationMetadata,
    ModelConfigForExpertLocation,
    get_global_expert_location_metadata,
)
from sglang.srt.layers.moe import get_moe_a2a_backend
from sglang.srt.runtime_context import get_exec, get_parallel, get_server_args

from sglang_ep import compat
from sglang_ep.balancing.collectives import to_device
from sglang_ep.config import EpConfig
from sglang_ep.planning.dispatch.plain import slots_of_experts, static_targets

# What plain SGLang would run in place of this launch's balancing.


def baseline_dispatch(config: EpConfig) -> str:
    if not config.plan.balanced:
        return "static" if get_exec().moe.ep_dispatch_algorithm == "static" else "dynamic"
    if config.ep_baseline_dispatch != "auto":
        return config.ep_baseline_dispatch
    asked = get_server_args().ep_dispatch_algorithm
    return "dynamic" if asked == "dynamic" or get_moe_a2a_backend().is_none() else "static"


class SglangsPlanner:
    """A `PlanBaseline` that calls SGLang's own algorithm, on the host."""

    def __init__(self, config: EpConfig, model_config: ModelConfig) -> None:
        metadata, nodes = get_global_expert_location_metadata(), get_parallel().nnodes
        groups = ModelConfigForExpertLocation.from_model_config(model_config).num_groups
        self.algorithm = eplb_algorithms.compute_algorithm(
            raw_algorithm=config.ep_baseline_algorithm, num_groups=groups, num_nodes=nodes
        )
        self._layout = {
            "num_physical_experts": metadata.num_physical_experts,
            "num_local_physical_experts": metadata.num_local_physical_experts,
            "num_groups": groups,
            "num_nodes": nodes,
        }

    def __call__(self, load: np.ndarray) -> np.ndarray:
        counts = torch.from_numpy(load)
        placement, *_ = eplb_algorithms.rebalance_experts(
            tokens_per_expert=counts, algorithm=self.algorithm, **self._layout
        )
        return placement.numpy().astype(np.int64)


# Read SGLang's placement maps, and switch one layer in them: in place, as captured graphs need.
#
# SGLang's own builder is a Python loop over every layer, expert and rank, and would stall serving from any thread.


def logical_counts(physical: torch.Tensor, placement: torch.Tensor, columns: int) -> torch.Tensor:
    """Add up counts by logical expert. physical, placement: [layers, slots], of one step. Returns [layers, columns]."""
    return physical.new_zeros((len(physical), columns)).scatter_add_(1, placement.long(), physical)


def switch_layer(metadata: ExpertLocationMetadata, layer: int, placement: np.ndarray, *, rank: int, nodes: int) -> None:
    table = slots_of_experts(placement, metadata.num_logical_experts)
    rows = {
        "physical_to_logical_map": placement,
        "physical_to_logical_map_cpu": placement,
        "logical_to_all_physical_map": table,
        "logical_to_all_physical_map_cpu": table,
        "logical_to_all_physical_map_num_valid": np.bincount(placement),
    }
    if metadata.logical_to_rank_dispatch_physical_map is not None:
        rows["logical_to_rank_dispatch_physical_map"] = static_targets(placement, metadata.ep_size, nodes)[rank]
    for name, row in rows.items():
        target = getattr(metadata, name)
        target[layer].copy_(to_device(row, target.device))
    compat.maps_changed(metadata)
