"""See that a replica, a prefetch slot and a moved expert compute what their homes do, in one layer of each kind."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.runtime_context import get_parallel

from sglang_ep.balancing.rank import Rank
from sglang_ep.balancing.rows import LogicalIds, PlacedSlots, RowIds
from sglang_ep.config import LaunchError
from sglang_ep.layers.moe.expert_tensors import expert_tensors, possible_expert_tensors
from sglang_ep.runtime.startup.common import checksums, fail, fill_slots, from_all_ranks, move, neighbours_experts
from sglang_ep.runtime.startup.probe import Probe, served_phases

# Of an output's norm. Quantised activations round by the batch that they are in. A wrong expert is off by 1.4.
_ROUNDING, _QUANTISED_ROUNDING = 0.02, 0.15


def check_results(model: torch.nn.Module, layers: dict[int, FusedMoE], rank: Rank) -> None:
    kinds = dict[object, FusedMoE]()
    for _, layer in sorted(layers.items()):
        shapes = [(name, tensor.dtype, tensor.shape) for name, tensor in expert_tensors(layer).items()]
        kinds.setdefault((type(layer.quant_method), *shapes), layer)
    for layer in kinds.values():
        block = next(module for module in model.modules() if layer in module.children())
        for prefill in served_phases():
            probe = Probe(block, layer, rank.rows, rank.experts.device, prefill)
            try:
                _LayerCheck(rank, layer, probe).run()
            except LaunchError:
                raise
            except Exception as error:
                fail(layer, f"it could not be run ({type(error).__name__}: {error})", probe.mode)


@dataclass
class _LayerCheck:
    rank: Rank
    layer: FusedMoE
    compute: Probe

    def run(self) -> None:
        rank, rows, index = self.rank, self.rank.rows, self.layer.layer_id
        placement = rank.holdings.placements[index]
        experts, first = np.unique(placement, return_index=True)
        self._homes = rows.of_slots(PlacedSlots(first))
        self._at_home = self.compute(LogicalIds(experts), self._homes)
        self._require_numbers(placement)
        # Taken before any move, since a faulty one would not bring the homes back.
        self._before = [self._checksums(row) for row in range(rows.placed)]
        replicas = np.setdiff1d(np.arange(len(placement)), first)
        self._require("in a replica", placement[replicas], rows.of_slots(PlacedSlots(replicas)))
        if rows.prefetch:
            fill_slots(rank, index, wanted := neighbours_experts(rank, index))
            slots = np.arange(rows.total).reshape(rows.ranks, -1)[:, rows.placed :]
            self._require("in a prefetch slot", wanted.ravel(), RowIds(slots.ravel()))
        if rank.controller.eplb:
            # Every expert goes to another rank and another row, and back.
            moved = np.roll(placement, rows.placed + 1)
            everywhere = rows.of_slots(PlacedSlots(np.arange(len(moved))))
            move(rank, index, placement, moved)
            self._require("after a trial move", moved, everywhere)
            move(rank, index, moved, placement)
            self._require("after a trial move was undone", placement, everywhere)

    def _require_numbers(self, placement: np.ndarray) -> None:
        """A NaN spoils every token that passes its row, even with no weight, so the results cannot say where it is."""
        if all(from_all_ranks(bool(self._at_home.isfinite().all()))):
            return
        own, placed = get_parallel().moe_ep_rank, self.rank.rows.placed
        spoilt = [
            f"expert {placement[own * placed + row]}, in row {row} of rank {own}, has a NaN or an infinity in {name}"
            for name, tensor in expert_tensors(self.layer).items()
            for row in range(placed * tensor.is_floating_point())
            if not tensor[row].float().isfinite().all()
        ]
        found = (cause for some in from_all_ranks(spoilt[:1]) for cause in some)
        fail(self.layer, next(found, "a result is a NaN or an infinity, though no weight is"), self.compute.mode)

    def _require(self, where: str, experts: np.ndarray, rows: RowIds) -> None:
        """Stop the launch unless these rows compute what their experts' homes do."""
        if not len(rows):
            return
        expected, tensors = self._at_home[experts], expert_tensors(self.layer).values()
        distances = (self.compute(LogicalIds(experts), rows) - expected).norm(dim=1)
        errors = (distances / expected.norm(dim=1).clamp(min=1e-30)).nan_to_num(torch.inf, torch.inf)
        dist.all_reduce(errors, dist.ReduceOp.MAX, group=get_parallel().tp_group.cpu_group)
        worst, largest = int(errors.argmax()), max(tensors, key=lambda tensor: tensor.nbytes)
        quantised = largest.element_size() == 1 or not largest.is_floating_point()
        if errors[worst] <= (_QUANTISED_ROUNDING if quantised else _ROUNDING):
            return

        width, own = self.rank.rows.width, get_parallel().moe_ep_rank
        (rank, row), (home, home_row) = divmod(int(rows[worst]), width), divmod(int(self._homes[experts[worst]]), width)
        both = self._checksums(row) if own == rank else set(), self._before[home_row] if own == home else set()
        there, at_home = (set().union(*side) for side in zip(*from_all_ranks(both), strict=True))
        cause = "Every tensor is the same in both rows, so the dispatcher or the runner has used a wrong row"
        if differing := sorted({name for name, _ in there ^ at_home}):
            cause = f"These tensors differ between the two rows: {', '.join(differing)}"
        off = f"expert {experts[worst]} is off by {errors[worst]:.0%} from its home"
        fail(self.layer, f"{where}, in row {row} of rank {rank}, {off}. {cause}", self.compute.mode)

    def _checksums(self, row: int) -> set[tuple[str, int]]:
        return set(checksums(possible_expert_tensors(self.layer), row).items())
