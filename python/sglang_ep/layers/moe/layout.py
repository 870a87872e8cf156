"""Where a running server's experts are, read from SGLang's placement and from our config."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from sglang.srt.eplb.expert_location import ExpertLocationMetadata, get_global_expert_location_metadata
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.hash_topk import HashTopK
from sglang.srt.layers.moe.topk import TopK
from sglang.srt.runtime_context import get_parallel, get_server_args

from sglang_ep.balancing.holdings import LogicalIds, Rows
from sglang_ep.config import EpConfig, LaunchError
from sglang_ep.distributed.transport import HostTransport, Transport
from sglang_ep.host import needs_cpu_platform
from sglang_ep.planning.cost.model_shape import MODELS, ModelShape

# SGLang sets this on a parameter that has an entry for every rank's experts.
_FOR_ALL_RANKS = "_sglang_require_global_experts"


def live_placements() -> np.ndarray:
    """Return the expert in each slot under SGLang's present placement, [layers, slots]."""
    return get_global_expert_location_metadata().physical_to_logical_map_cpu.numpy().astype(np.int64)


def placed_rows(metadata: ExpertLocationMetadata) -> Rows:
    """Return the rows of a layer that EPLB places, which is any MoE layer but a draft model's."""
    return Rows(metadata.ep_size, metadata.num_local_physical_experts, EpConfig.of(get_server_args()).prefetch_slots)


def follow_slots(metadata: ExpertLocationMetadata, prefetched: LogicalIds) -> None:
    """Have weight updates load the prefetch slots' experts too.

    prefetched: [layers, ranks, B], which its owner keeps up to date.
    """
    metadata.prefetched_experts = prefetched


def experts_at_load(metadata: ExpertLocationMetadata, layer: int) -> LogicalIds:
    """Return the expert that a checkpoint loads into each row of a placed layer, [ranks, rows]."""
    prefetched = getattr(metadata, "prefetched_experts", None)
    placement = metadata.physical_to_logical_map_cpu.numpy()[layer]
    return placed_rows(metadata).at_load(placement, None if prefetched is None else prefetched[layer])


def loaded_experts(layer: FusedMoE) -> LogicalIds:
    """Return the expert that a checkpoint now loads into each row of any MoE layer, [ranks, rows]."""
    metadata = get_global_expert_location_metadata() if layer.uses_expert_location else None
    if metadata is None:
        return LogicalIds(np.arange(layer.num_global_routed_experts).reshape(layer.moe_ep_size, -1))
    return experts_at_load(metadata, layer.layer_id)


def placed_layers(model: torch.nn.Module, rows: Rows) -> dict[int, FusedMoE]:
    """Return the MoE layers that EPLB places, by layer id. Raises for a model that cannot be balanced."""
    found = [module for module in model.modules() if isinstance(module, FusedMoE) and module.uses_expert_location]
    layers, name = {layer.layer_id: layer for layer in found}, type(model).__name__
    if len(layers) != len(found) or (not layers and get_parallel().pp_size == 1):
        raise LaunchError(f"sglang-ep cannot balance {name}: it needs one of SGLang's `FusedMoE` in each MoE layer")
    if any(layer.num_global_routed_experts != rows.total for layer in found):
        raise LaunchError(f"sglang-ep cannot balance {name}: its MoE layers ignore --ep-num-redundant-experts")
    routers = (module for module in model.modules() if isinstance(module, TopK | HashTopK))
    if layers.keys() - {router.layer_id for router in routers}:
        raise LaunchError(f"sglang-ep cannot balance {name}: it needs one of SGLang's `TopK` in each MoE layer")
    return layers


def token_transport() -> Transport:
    """Return the transport of our dispatcher's tokens. All layers share it, and all ranks must first ask at once."""
    return _token_transport(get_parallel().moe_ep_group.device_group)


@functools.cache
def _token_transport(group: dist.ProcessGroup) -> Transport:
    if not needs_cpu_platform() or get_parallel().nnodes > get_parallel().pp_size:
        return Transport(group)
    seconds = get_server_args().dist_timeout
    return HostTransport(group, timedelta(seconds=seconds) if seconds else None)


def expert_tensors(layer: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Each tensor that has a row for each local expert, once, by name and in the same order on every rank.

    Parameters are not enough: runners also keep transformed weights and scales as attributes, some in tuples.
    """
    named = {**vars(layer), **dict(layer.named_buffers(recurse=False)), **dict(layer.named_parameters(recurse=False))}
    found: dict[tuple[int, int], tuple[str, torch.Tensor]] = {}
    for name, tensor in (pair for key in sorted(named) for pair in _tensors_in(key, named[key])):
        per_expert = tensor.shape[:1] == (layer.num_local_experts,) and not getattr(tensor, _FOR_ALL_RANKS, False)
        # With a stride of 0, all experts share one value.
        if per_expert and tensor.numel() and tensor.stride(0):
            found.setdefault((tensor.data_ptr(), tensor.nbytes), (name, tensor.detach()))
    return dict(found.values())


def shape_of(layer: Any) -> ModelShape:
    """Return what the costs depend on, from a layer as it has been loaded. The other fields are left as V3's."""
    hidden, width = layer.hidden_size, layer.intermediate_size_per_partition
    a_weight = sum(tensor[0].nbytes for tensor in expert_tensors(layer).values()) / (3 * hidden * width)
    precision = "fp4" if a_weight < 0.9 else "fp8" if a_weight < 1.5 else "16-bit"
    top_k = layer.top_k - layer.num_fused_shared_experts
    return replace(MODELS["v3"], top_k=top_k, hidden=hidden, width=width, precision=precision)


def _tensors_in(name: str, value: object) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from _tensors_in(f"{name}[{index}]", item)
