"""Makes SGLang's MoE layer load an expert into every row that the placement gives it, and find a fused shared
expert's row behind any redundant ones.

Why: it loads only the nearest, and so leaves a second slot on the same rank uninitialised. For scales that are kept
for all ranks' experts, it takes the placement to be the trivial one. And it knows nothing of prefetch slots. A draft's
loader, and the routers with no all-to-all, number the shared expert straight after the checkpoint's routed ones.

Drop when: SGLang's loader reads `physical_to_logical_map`, and both number the shared expert from the layer's rows.
"""

from collections.abc import Callable

import numpy as np
import torch
from sglang.srt.eplb.expert_location import ExpertLocationMetadata, get_global_expert_location_metadata
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatcher
from sglang.srt.layers.moe.topk import TopKOutput, TopKOutputChecker
from sglang.srt.layers.moe.utils import get_num_fused_shared_experts, uses_per_rank_fused_shared_slots

from sglang_ep.layers.moe.layout import experts_at_load, placed_rows
from sglang_ep.patches import hooks


def apply() -> None:
    hooks.around("sglang.srt.eplb.expert_location.ExpertLocationMetadata.logical_to_all_physical", _every_row)
    hooks.around("sglang.srt.layers.moe.fused_moe_triton.layer.FusedMoE.weight_loader", _load_drafts_shared)
    hooks.before("sglang.srt.layers.moe.token_dispatcher.standard.StandardDispatcher.dispatch", _route_to_shared)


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
