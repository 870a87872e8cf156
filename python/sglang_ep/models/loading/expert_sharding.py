"""Which experts a rank keeps, by the live placement, and in which rows."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

from sglang_ep.layers.moe.cpu_method import runs_on_cpu
from sglang_ep.layers.moe.layout import loaded_experts
from sglang_ep.models.loading.handed_over import HandedOver, parameters_by_role
from sglang_ep.models.loading.shares import Piece, Sliced, WeightShare, part_of

# An expert's projections: SGLang's id for each, and the start of its parameters' names.
_PROJECTIONS = {"gate_proj": ("w1", "w13_"), "up_proj": ("w3", "w13_"), "down_proj": ("w2", "w2_")}


def expert_shares(layer: FusedMoE, path: str) -> Iterator[tuple[str, WeightShare]]:
    """Every expert is named, kept here or not, so that all ranks accept and refuse the same checkpoints."""
    own = loaded_experts(layer)[layer.moe_ep_rank].tolist()
    names = [f"{path}.{expert}" for expert in range(layer.checkpoint_experts)]
    # A draft's layer may have spare rows after its experts.
    own = [expert if expert < len(names) else -1 for expert in own]
    if fused := layer.num_fused_shared_experts:
        # A checkpoint has them as one MLP, of their widths together.
        own += [len(names)] * fused
        names.append(f"{path.rpartition('.')[0]}.shared_experts")
    rows_of = defaultdict(list)
    for row, expert in enumerate(own):
        rows_of[expert].append(row)

    width = layer.intermediate_size_per_partition
    # The layer's own width may be padded for its kernel, so the block that built it says what the checkpoint's is.
    hidden, whole_width = layer.hidden_size_unpadded, layer.checkpoint_width
    kept = part_of(whole_width, layer.moe_tp_rank, layer.moe_tp_size)
    for projection, (shard, prefix) in _PROJECTIONS.items():
        order = -1 if shard == "w2" else 1
        within = {"w1": slice(0, width), "w3": slice(width, None), "w2": slice(None)}[shard]
        by_role = parameters_by_role(layer, prefix)
        for expert, name in enumerate(names):
            rows, parts = rows_of[expert], fused if expert == layer.checkpoint_experts else 1
            shape = (whole_width * parts, hidden)[::order]
            if runs_on_cpu(layer):
                parameter = by_role["weight"][1]
                starts = (index % parts * whole_width for index in range(len(rows)))
                regions = ((slice(kept.start + at, kept.stop + at), slice(0, hidden))[::order] for at in starts)
                pieces = [Piece(parameter, (row, within), region) for row, region in zip(rows, regions, strict=True)]
                share: WeightShare = Sliced(shape, [parameter], pieces)
            else:
                share = HandedOver(shape, by_role, partial(_load, layer, shard, expert, parts) if rows else None)
            yield f"{name}.{projection}.weight", share


def _load(layer: FusedMoE, shard: str, first: int, parts: int, parameter: Any, name: str, tensor: torch.Tensor) -> None:
    for expert, part in enumerate(tensor.chunk(parts, int(shard == "w2")) if parts > 1 else [tensor], first):
        parameter.weight_loader(parameter, part, f"{layer.layer_name}.{name}", shard, expert)
