"""The balancer: it rewrites the router's expert ids into physical rows, from small tables on the device.

Every choice among an expert's replicas gives the right result, so the ranks exchange nothing to make one.
"""

import itertools
from typing import NamedTuple

import numpy as np
import torch

from sglang_ep.balancing.holdings import Holdings, SlotUse, rows_in_turn
from sglang_ep.balancing.rows import LogicalIds, PlacedSlots, RowIds, Rows
from sglang_ep.kernels.balance import LayerTables, Source, Tokens
from sglang_ep.kernels.choice import kernels_for
from sglang_ep.planning.dispatch.local_split import first_rows
from sglang_ep.planning.dispatch.plain import replica_numbers, slots_of_experts, static_targets
from sglang_ep.planning.dispatch.replica_table import TURNS

# Dividing a count by this gives 0.
_NO_SHARE = 2**30


class StepCounts(NamedTuple):
    """This rank's routes in one step, int32, on the device.

    by_expert: [layers, experts]. routed: [layers, slots] where plain dispatch would have sent them.
    computed: [layers, rows] where they went.
    """

    by_expert: torch.Tensor
    routed: torch.Tensor
    computed: torch.Tensor


class Balancer(Holdings):
    """Holdings that also keep the device's tables up to date, and run the kernels that read them.

    Every write goes on the serving stream, and so falls between two steps.
    """

    def __init__(
        self,
        placements: np.ndarray,
        rows: Rows,
        source: Source,
        static_rank: int | None,
        device: torch.device,
        slot_use: SlotUse = SlotUse.NEITHER,
    ) -> None:
        """Allocate the tables, and fill them for this placement.

        static_rank: this rank, if plain dispatch would be SGLang's `static`; None if it would be `dynamic`.
        """
        super().__init__(placements, rows, source.node_size, slot_use)
        (layers, slots), experts = placements.shape, self.experts
        self.source, self._static_rank, self._kernels = source, static_rank, kernels_for(device)

        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
            return torch.zeros((layers, *shape), dtype=dtype, device=device)

        self._tables = LayerTables(
            zeros(experts, TURNS), zeros(experts), zeros(self.shared, rows.ranks), zeros(rows.total)
        )
        self._layers = [LayerTables(*views) for views in zip(*self._tables, strict=True)]
        self._expert_of_row = zeros(rows.total, dtype=torch.int64)
        self._expert_of_slot = zeros(slots, dtype=torch.int64)
        # Plain dispatch gives a slot (its expert's routes + offset) // divisor.
        self._offsets, self._divisors = zeros(slots), zeros(slots)
        self._plain_slot = zeros(experts)
        self.place(np.arange(layers), placements)

    def rewrite(self, layer: int, ids: torch.Tensor, tokens: Tokens, *, split: bool) -> torch.Tensor:
        """Turn a router's experts into rows, and count them.

        ids: [tokens, top_k] logical experts. Returns their rows, by the local split or else by the table.
        """
        # A graph keeps the kernel that it is captured with, and must have the split once the pause has ended.
        plain = self.paused and not (ids.is_cuda and torch.cuda.is_current_stream_capturing())
        kernel = self._kernels.split if split and self.can_split and not plain else self._kernels.look_up
        return kernel(ids, self._layers[layer], tokens, self.source)

    def place(self, layers: np.ndarray, placements: np.ndarray) -> None:
        super().place(layers, placements)
        plain = zip(*map(self._plain_dispatch, placements), strict=True)
        for target, values in zip((self._offsets, self._divisors, self._plain_slot), plain, strict=True):
            _write(target, layers, np.stack(values))
        _write(self._expert_of_slot, layers, placements)
        self._write_held(layers)
        self._write_replicas(layers)

    def set_prefetched(self, layers: np.ndarray, prefetched: LogicalIds) -> None:
        super().set_prefetched(layers, prefetched)
        self._write_held(layers)
        if self.slot_use is not SlotUse.NEITHER:
            self._write_replicas(layers)

    def set_turns(self, layers: np.ndarray, turns: RowIds) -> None:
        super().set_turns(layers, turns)
        if self.paused and len(layers):
            turns = self.rows.of_slots(PlacedSlots(np.stack(list(map(self._plain_turns, self.placements[layers])))))
        _write(self._tables.turns, layers, turns)

    def pause(self, paused: bool) -> None:
        """Rewrite only the tables, so that a captured graph follows, whichever kernel it has."""
        super().pause(paused)
        layers = np.arange(len(self.held))
        self._write_replicas(layers)
        self.set_turns(layers, RowIds(self.turns[layers]))

    def experts_of(self, layer: int, rows: torch.Tensor) -> torch.Tensor:
        """Look up the experts that some rows hold.

        rows: of any shape. Returns their logical experts, and -1 for padding.
        """
        return torch.where(rows < 0, -1, self._expert_of_row[layer][rows])

    def as_routed(self, layer: int, rows: torch.Tensor) -> torch.Tensor:
        """Look up where plain dispatch would have sent some routes.

        rows: of any shape. Returns a placed slot for each one's expert, and -1 for padding.
        """
        return torch.where(rows < 0, -1, self._plain_slot[layer][self._expert_of_row[layer][rows]])

    def recount(self, layer: int, counts: torch.Tensor) -> None:
        """Replace a layer's counts. counts: [rows]. MoonEP has sent this step's routes elsewhere."""
        self._layers[layer].counts.copy_(counts)

    def clear_counts(self) -> None:
        self._tables.counts.zero_()

    def step_counts(self) -> StepCounts:
        """Add up the routes since `clear_counts`."""
        computed = self._tables.counts
        by_expert = computed.new_zeros((len(computed), self.experts)).scatter_add_(1, self._expert_of_row, computed)
        routed = (by_expert.gather(1, self._expert_of_slot) + self._offsets) // self._divisors
        return StepCounts(by_expert, routed, computed)

    def warm_up(self, top_k: int, tokens: Tokens) -> None:
        """Compile the kernels before a request or a graph's capture needs them."""
        ids = self._plain_slot.new_zeros((1, top_k))
        for live, split in itertools.product((None, ids.new_ones(())), (False, True)):
            self.rewrite(0, ids, tokens._replace(live=live), split=split)

    def _write_replicas(self, layers: np.ndarray) -> None:
        bins = np.empty((len(layers), self.experts), np.int32)
        replicas = np.full((len(layers), self.shared, self.rows.ranks), -1, np.int32)
        for index, held in enumerate(self.split_rows(layers)):
            holders = first_rows(held, self.experts)
            # The split leaves any other expert to the table's first turn.
            shared = np.flatnonzero(((holders >= 0).sum(axis=1) > 1) & (not self.paused))
            bins[index] = self.shared + holders.argmax(axis=1)
            bins[index, shared], replicas[index, : len(shared)] = np.arange(len(shared)), holders[shared]
        _write(self._tables.bins, layers, bins)
        _write(self._tables.replicas, layers, replicas)

    def _plain_turns(self, placement: np.ndarray) -> np.ndarray:
        """Make plain dispatch's table of placed slots, [experts, turns]."""
        if self._static_rank is None:
            return rows_in_turn(placement)
        return self._plain_dispatch(placement)[2][:, None].repeat(TURNS, axis=1)

    def _plain_dispatch(self, placement: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """One layer's offsets, divisors and plain slots."""
        if self._static_rank is None:
            first = slots_of_experts(placement, self.experts)[:, 0]
            return replica_numbers(placement), np.bincount(placement)[placement], first
        ranks, divisors = self.rows.ranks, np.full_like(placement, _NO_SHARE)
        plain = static_targets(placement, ranks, ranks // self.source.node_size)[self._static_rank]
        divisors[plain] = 1
        return np.zeros_like(placement), divisors, plain

    def _write_held(self, layers: np.ndarray) -> None:
        # An empty row has no routes, so it may stand for any expert.
        _write(self._expert_of_row, layers, self.held[layers].reshape(len(layers), -1).clip(0))


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Upload without waiting. That takes pinned memory: any other copy would wait for the step that is running."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def _write(target: torch.Tensor, layers: np.ndarray, values: np.ndarray) -> None:
    target.index_copy_(0, to_device(layers, target.device), to_device(values, target.device).to(target.dtype))
