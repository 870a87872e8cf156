"""Before a server serves, prove that a replica, a prefetch slot and a moved expert compute what their homes do."""

import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.runtime_context import get_parallel

from sglang_ep.balancing.eplb.migration import Migration
from sglang_ep.balancing.rank import Rank
from sglang_ep.balancing.rows import LogicalIds, PlacedSlots, RowIds
from sglang_ep.config import LaunchError
from sglang_ep.layers.moe.expert_tensors import expert_tensors, possible_expert_tensors
from sglang_ep.runtime.probe import Probe, served_phases

SKIP_HINT = "To serve without this check, give --ep-skip-startup-check"
# Of an output's norm. Quantised activations round by the batch that they are in. A wrong expert is off by 1.4.
_ROUNDING, _QUANTISED_ROUNDING = 0.02, 0.15


@torch.no_grad()
def check_layers(model: torch.nn.Module, layers: dict[int, FusedMoE], rank: Rank) -> float:
    """Check the first layer of each kind, in each phase that the server has. Returns the seconds that it took."""
    started, kinds = time.perf_counter(), dict[object, FusedMoE]()
    for _, layer in sorted(layers.items()):
        shapes = [(name, tensor.dtype, tensor.shape) for name, tensor in expert_tensors(layer).items()]
        kinds.setdefault((type(layer.quant_method), *shapes), layer)
    for layer in kinds.values():
        block = next(module for module in model.modules() if layer in module.children())
        for prefill in served_phases():
            probe = Probe(block, layer, rank.rows, rank.experts.device, prefill)
            try:
                LayerCheck(rank, layer.layer_id, probe, partial(possible_expert_tensors, layer)).run()
            except LaunchError:
                raise
            except Exception as error:
                raise LaunchError(
                    f"sglang-ep's start-up check could not run layer {layer.layer_id}, with {probe.backend} "
                    f"({type(error).__name__}: {error}). {SKIP_HINT}"
                ) from error
    return time.perf_counter() - started


@dataclass
class LayerCheck:
    """Checks one layer. Every rank runs one, and all stop alike. It changes neither the placement nor any count.

    candidates: gives every tensor that may belong to the experts, by name.
    """

    rank: Rank
    layer: int
    compute: Probe
    candidates: Callable[[], Iterator[tuple[str, torch.Tensor]]]

    def run(self) -> None:
        self.rows, self.placement = self.rank.rows, self.rank.holdings.placements[self.layer]
        self.group = get_parallel().tp_group.cpu_group
        experts, first = np.unique(self.placement, return_index=True)
        self._homes = self.rows.of_slots(PlacedSlots(first))
        self._at_home = self.compute(LogicalIds(experts), self._homes)
        replicas = np.setdiff1d(np.arange(len(self.placement)), first)
        self._require("in a replica", self.placement[replicas], self.rows.of_slots(PlacedSlots(replicas)))
        if self.rows.prefetch:
            self._try_slots()
        if self.rank.controller.eplb:
            self._try_move()

    def _try_slots(self) -> None:
        """Fill each rank's slots from the rank before it, in the way that the server will."""
        rows, rank, layer = self.rows, self.rank, self.layer
        by_reach = self.placement.reshape(-1, rank.deployment.node_size if rank.copier else rows.ranks, rows.placed)
        neighbours = np.roll(by_reach, 1, axis=1).reshape(rows.ranks, -1)
        wanted = LogicalIds(neighbours[:, np.arange(rows.prefetch) % rows.placed])
        if rank.copier:
            rank.copier.start(layer, wanted)
            rank.copier.join(layer)
        else:
            rank.fill_slots({layer: rank.holdings.copies_for(layer, wanted)})
        slots = np.arange(rows.total).reshape(rows.ranks, -1)[:, rows.placed :]
        self._require("in a prefetch slot", wanted.ravel(), RowIds(slots.ravel()))

    def _try_move(self) -> None:
        """Move every expert to another rank and another row, and back."""
        moved = np.roll(self.placement, self.rows.placed + 1)
        everywhere = self.rows.of_slots(PlacedSlots(np.arange(len(moved))))
        self._move(self.placement, moved)
        self._require("after a trial move", moved, everywhere, go_home=lambda: self._move(moved, self.placement))
        self._move(moved, self.placement)
        self._require("after a trial move was undone", self.placement, everywhere)

    def _move(self, old: np.ndarray, new: np.ndarray) -> None:
        rank, deployment = self.rank, self.rank.deployment
        budget = deployment.config.eplb_max_moves_per_step
        migration = Migration(old[None], new[None], deployment.ranks, deployment.node_size, budget)
        while not migration.done:
            rank.stage({self.layer: migration.advance()[0][0]})
        with rank.writing_homes():
            rank.mover.commit(self.layer)

    def _require(
        self, where: str, experts: np.ndarray, rows: RowIds, go_home: Callable[[], None] = lambda: None
    ) -> None:
        """Stop the launch unless these rows compute what their experts' homes do. go_home: moves those back."""
        if not len(rows):
            return
        expected, tensors = self._at_home[experts], self.rank.experts.tensors_of(self.layer)
        distances = (self.compute(LogicalIds(experts), rows) - expected).norm(dim=1)
        errors = (distances / expected.norm(dim=1).clamp(min=1e-30)).nan_to_num(torch.inf, torch.inf)
        dist.all_reduce(errors, dist.ReduceOp.MAX, group=self.group)
        worst, largest = int(errors.argmax()), max(tensors, key=lambda tensor: tensor.nbytes)
        quantised = largest.element_size() == 1 or not largest.is_floating_point()
        if errors[worst] <= (_QUANTISED_ROUNDING if quantised else _ROUNDING):
            return

        there = self._digests(rows[worst])
        go_home()
        differing = sorted({name for name, _ in there ^ self._digests(self._homes[experts[worst]])})
        cause = (
            f"These tensors differ between the two rows: {', '.join(differing)}"
            if differing
            else "Every tensor is the same in both rows, so the dispatcher or the runner has used a wrong row"
        )
        rank, row = divmod(int(rows[worst]), self.rows.width)
        raise LaunchError(
            f"sglang-ep's start-up check failed in layer {self.layer}, with {self.compute.backend}: {where}, in row "
            f"{row} of rank {rank}, expert {experts[worst]} is off by {errors[worst]:.0%} from its home. {cause}. "
            f"{SKIP_HINT}"
        )

    def _digests(self, row: int) -> set[tuple[str, int]]:
        """List each tensor's name with the checksum of its part in that row, from the ranks that have it."""
        rank, row = divmod(int(row), self.rows.width)
        here = rank == get_parallel().moe_ep_rank
        own = [(name, _checksum(tensor[row])) for name, tensor in self.candidates()] if here else []
        gathered: list[list[tuple[str, int]]] = [[]] * self.group.size()
        dist.all_gather_object(gathered, own, self.group)
        return {pair for pairs in gathered for pair in pairs}


def _checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(
        tensor.detach().reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8).cpu().numpy().data
    )
