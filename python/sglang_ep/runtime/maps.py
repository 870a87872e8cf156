"""Read SGLang's placement maps, and switch one layer in them: in place, as captured graphs need.

SGLang's own builder is a Python loop over every layer, expert and rank, and would stall serving from any thread.
"""

import numpy as np
import torch
from sglang.srt.eplb.expert_location import ExpertLocationMetadata

from sglang_ep import compat
from sglang_ep.balancing.tables import to_device
from sglang_ep.planning.dispatch.plain import slots_of_experts, static_targets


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
