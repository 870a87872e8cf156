"""What the parts of the start-up check share: trial copies and moves, checksums, and how a failure is worded."""

import zlib
from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from sglang.srt.layers.moe import get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.runtime_context import get_parallel

from sglang_ep.balancing.eplb.migration import Migration
from sglang_ep.balancing.rank import Rank
from sglang_ep.balancing.rows import LogicalIds
from sglang_ep.config import LaunchError

_WORDS_A_LINE = 1024


def fail(layer: FusedMoE, cause: str, mode: str = "") -> NoReturn:
    """mode: DeepEP's, if it matters."""
    raise LaunchError(
        f"sglang-ep's start-up check failed in layer {layer.layer_id}, with the all-to-all backend "
        f"{get_moe_a2a_backend().value}{mode and f' in {mode} mode'}, the runner {get_moe_runner_backend().value} and "
        f"{type(layer.quant_method).__name__}: {cause}. To serve without this check, give --ep-skip-startup-check"
    )


def from_all_ranks(own: Any) -> list[Any]:
    group = get_parallel().tp_group.cpu_group
    gathered: list[Any] = [None] * group.size()
    dist.all_gather_object(gathered, own, group)
    return gathered


def checksums(tensors: Iterable[tuple[str, torch.Tensor]], row: int) -> dict[str, int]:
    """Sum up one row of each tensor on its device. Sums both ways show any one change, and nearly any exchange."""
    found = {}
    for name, tensor in tensors:
        raw = tensor[row].detach().reshape(-1).contiguous()
        raw = (raw if raw.numel() > 1 else raw.clone(memory_format=torch.contiguous_format)).view(torch.uint8)
        if len(raw) % (4 * _WORDS_A_LINE) or raw.storage_offset() % 4:
            raw = torch.nn.functional.pad(raw, (0, 4 * _WORDS_A_LINE - len(raw) % (4 * _WORDS_A_LINE)))
        words = raw.view(torch.int32).view(-1, _WORDS_A_LINE)
        sums = torch.cat([words.sum(dim=dim, dtype=torch.int32) for dim in (0, 1)])
        found[name] = zlib.crc32(sums.cpu().numpy().data)
    return found


def neighbours_experts(rank: Rank, layer: int) -> LogicalIds:
    """Choose an expert for each prefetch slot, from the rank before. Returns [ranks, B]."""
    rows, placement = rank.rows, rank.holdings.placements[layer]
    by_reach = placement.reshape(-1, rank.deployment.node_size if rank.copier else rows.ranks, rows.placed)
    return LogicalIds(np.roll(by_reach, 1, axis=1).reshape(rows.ranks, -1)[:, np.arange(rows.prefetch) % rows.placed])


def fill_slots(rank: Rank, layer: int, wanted: LogicalIds) -> None:
    """Copy in the way that the server will."""
    if rank.copier:
        rank.copier.start(layer, wanted)
        rank.copier.join(layer)
    else:
        rank.fill_slots({layer: rank.holdings.copies_for(layer, wanted)})


def move(rank: Rank, layer: int, old: np.ndarray, new: np.ndarray) -> None:
    """Move the weights alone, from one placement to another, each [slots]."""
    deployment = rank.deployment
    budget = deployment.config.eplb_max_moves_per_step
    migration = Migration(old[None], new[None], deployment.ranks, deployment.node_size, budget)
    while not migration.done:
        rank.stage({layer: migration.advance()[0][0]})
    with rank.writing_homes():
        rank.mover.commit(layer)
