"""Compare the bytes of every replica, every prefetch slot and some moved experts with their homes', in each layer."""

from collections.abc import Iterator

import numpy as np
import torch
from sglang.srt.layers.moe import get_moe_runner_backend
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.runtime_context import get_parallel

from sglang_ep.balancing.rank import Rank
from sglang_ep.balancing.rows import PlacedSlots
from sglang_ep.layers.moe.expert_tensors import expert_tensors
from sglang_ep.runtime.startup.common import checksums, fail, fill_slots, from_all_ranks, move, neighbours_experts

_AT_HOME = "at home"
# The layer, the expert, where it is, its row over all ranks, and its tensors' checksums.
_Finding = tuple[int, int, str, int, dict[str, int]]


def check_copies(layers: dict[int, FusedMoE], rank: Rank) -> None:
    own = [found for _, layer in sorted(layers.items()) for found in _findings(layer, rank)]
    # Ranks that divide an expert between them hold different parts of it.
    every = [(part, *found) for part, some in from_all_ranks((get_parallel().moe_tp_rank, own)) for found in some]
    homes = {(part, index, expert): sums for part, index, expert, where, _, sums in every if where == _AT_HOME}
    for part, index, expert, where, row, sums in sorted(every, key=lambda found: (found[1], "undone" in found[3])):
        if differing := [name for name, value in sums.items() if value != homes[part, index, expert][name]]:
            holder, row = divmod(row, rank.rows.width)
            fail(
                layers[index],
                f"{where}, row {row} of rank {holder} is no copy of expert {expert}'s home. "
                f"These tensors differ between the two rows: {', '.join(differing)}",
            )


def _findings(layer: FusedMoE, rank: Rank) -> Iterator[_Finding]:
    index, rows, tensors = layer.layer_id, rank.rows, _compared(layer, rank)
    placement, all_rows = rank.holdings.placements[index], np.arange(rows.total).reshape(rows.ranks, -1)

    def read(where: str, experts: np.ndarray, at: np.ndarray) -> Iterator[_Finding]:
        for expert, row in zip(experts.ravel().tolist(), at.ravel().tolist(), strict=True):
            if row // rows.width == get_parallel().moe_ep_rank:
                yield index, expert, where, row, checksums(tensors, row % rows.width)

    # Each rank passes one expert to the next, from another row in each layer.
    slots, moved = np.arange(rows.ranks) * rows.placed + index % rows.placed, placement.copy()
    moved[slots] = np.roll(placement[slots], 1)
    homes, wanted = np.unique(placement, return_index=True)[1], neighbours_experts(rank, index)
    replicas = np.setdiff1d(np.arange(len(placement)), homes)
    copied = np.unique(np.concatenate((placement[replicas], placement[slots], wanted.ravel())))
    yield from read(_AT_HOME, copied, rows.of_slots(PlacedSlots(homes[copied])))
    yield from read("in a replica", placement[replicas], rows.of_slots(PlacedSlots(replicas)))
    if rows.prefetch:
        fill_slots(rank, index, wanted)
        yield from read("in a prefetch slot", wanted, all_rows[:, rows.placed :])
    if rank.controller.eplb:
        move(rank, index, placement, moved)
        yield from read("after a trial move", moved[slots], rows.of_slots(PlacedSlots(slots)))
        move(rank, index, moved, placement)
        yield from read("after a trial move was undone", placement[slots], rows.of_slots(PlacedSlots(slots)))


def _compared(layer: FusedMoE, rank: Rank) -> list[tuple[str, torch.Tensor]]:
    """Some of FlashInfer's runners derive an expert's scalars from all of its rank's. No expert moves under those."""
    stays = not (rank.controller.eplb or rank.rows.prefetch)
    by_rank = stays and get_moe_runner_backend().value.startswith("flashinfer")
    return [(name, tensor) for name, tensor in expert_tensors(layer).items() if not by_rank or tensor[0].numel() > 2]
