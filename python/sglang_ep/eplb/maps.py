"""Switch one layer in SGLang's placement maps, in place, as captured graphs need.

SGLang's own builder is a Python loop over every layer, expert and rank, and would stall serving from any thread.
"""

from typing import Any

import numpy as np
import torch


def slots_of_experts(placement: np.ndarray, experts: int) -> np.ndarray:
    """placement: [slots]. Returns [experts, slots] each one's slots, rising, then -1."""
    by_expert = np.argsort(placement, kind="stable")
    replicas = np.bincount(placement, minlength=experts)
    table = np.full((experts, len(placement)), -1)
    table[placement[by_expert], np.arange(len(placement)) - np.repeat(replicas.cumsum() - replicas, replicas)] = (
        by_expert
    )
    return table


def static_targets(table: np.ndarray, rank: int, ranks: int, nodes: int) -> np.ndarray:
    """[experts] the slot that this rank sends each expert's routes to. table: from `slots_of_experts`.

    A holder keeps its own. The other ranks take turns over their node's replicas, or over all if it has none.
    """
    width, node_size = table.shape[1] // ranks, ranks // nodes
    targets = table[:, 0].copy()
    for expert in np.flatnonzero((table[:, 1:2] >= 0).any(axis=1)).tolist():
        slots = table[expert][table[expert] >= 0].tolist()
        own = [slot for slot in slots if slot // width == rank]
        near = own or [slot for slot in slots if slot // width // node_size == rank // node_size] or slots
        turn = rank - len({slot // width for slot in slots if slot // width < rank})
        targets[expert] = near[(turn + expert) % len(near)]
    return targets


def switch_layer(metadata: Any, layer: int, placement: np.ndarray, *, rank: int, nodes: int) -> None:
    table = slots_of_experts(placement, metadata.num_logical_experts)
    rows = {
        "physical_to_logical_map": placement,
        "physical_to_logical_map_cpu": placement,
        "logical_to_all_physical_map": table,
        "logical_to_all_physical_map_cpu": table,
        "logical_to_all_physical_map_num_valid": np.bincount(placement),
    }
    if metadata.logical_to_rank_dispatch_physical_map is not None:
        rows["logical_to_rank_dispatch_physical_map"] = static_targets(table, rank, metadata.ep_size, nodes)
    for name, row in rows.items():
        getattr(metadata, name)[layer].copy_(torch.from_numpy(row))
