"""The balancer: it rewrites the router's expert ids into physical rows, from small tables on the device.

Every choice among an expert's replicas gives the right result, so the ranks exchange nothing to make one.
"""

import enum
import itertools
from typing import NamedTuple

import numpy as np
import torch

from sglang_ep.kernels.balance import LayerTables, Source, Tokens, kernels_for
from sglang_ep.layers.moe.rows import LogicalIds, RowIds, Rows
from sglang_ep.planning.local_split import first_rows
from sglang_ep.planning.plain_dispatch import replica_numbers, slots_of_experts, static_targets
from sglang_ep.planning.replica_table import TURNS

# The split keeps a block of replicated experts by ranks in one program's registers, each side a power of two.
_LARGEST_SPLIT = 128 * 128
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


class SlotUse(enum.Enum):
    """Which of the balancer's kernels send routes to prefetch slots."""

    NEITHER = enum.auto()
    SPLIT = enum.auto()
    BOTH = enum.auto()


class Balancer:
    """One for all of a model's layers.

    placements: [layers, slots] those that the tables are for. held: [layers, ranks, width] the expert in each row.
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
        """static_rank: this rank, if plain dispatch would be SGLang's `static`; None if it would be `dynamic`."""
        (layers, slots), experts = placements.shape, int(placements.max()) + 1
        self.rows, self.source, self.experts, self._static_rank = rows, source, experts, static_rank
        self.placements, self.slot_use = placements.copy(), slot_use
        self.held = LogicalIds(np.full((layers, rows.ranks, rows.width), -1))
        self._kernels = kernels_for(device)
        # The most experts that several ranks can hold.
        self._shared = min((slots if slot_use is SlotUse.NEITHER else rows.total) - experts, experts)
        self.can_split = 0 < _padded(self._shared) * _padded(rows.ranks) <= _LARGEST_SPLIT

        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
            return torch.zeros((layers, *shape), dtype=dtype, device=device)

        self._tables = LayerTables(
            zeros(experts, TURNS), zeros(experts), zeros(self._shared, rows.ranks), zeros(rows.total)
        )
        self._layers = [LayerTables(*views) for views in zip(*self._tables, strict=True)]
        self._turns = np.zeros((layers, experts, TURNS), np.int32)
        self._expert_of_row = zeros(rows.total, dtype=torch.int64)
        self._expert_of_slot = zeros(slots, dtype=torch.int64)
        # Plain dispatch gives a slot (its expert's routes + offset) // divisor.
        self._offsets, self._divisors = zeros(slots), zeros(slots)
        self._plain_slot = zeros(experts)
        self.place(np.arange(layers), placements)

    def rewrite(self, layer: int, ids: torch.Tensor, tokens: Tokens, *, split: bool) -> torch.Tensor:
        """ids: [tokens, top_k] logical experts. Returns their rows, by the local split or else by the table."""
        kernel = self._kernels.split if split and self.can_split else self._kernels.look_up
        return kernel(ids, self._layers[layer], tokens, self.source)

    def place(self, layers: np.ndarray, placements: np.ndarray) -> None:
        """These layers' experts have moved. Until its table is planned again, an expert's replicas take turns.

        Like every write here, it goes on the serving stream, and so falls between two steps.
        """
        self.placements[layers] = placements
        self.held[layers, :, : self.rows.placed] = placements.reshape(len(layers), self.rows.ranks, -1)
        plain = zip(*map(self._plain_dispatch, placements), strict=True)
        for target, values in zip((self._offsets, self._divisors, self._plain_slot), plain, strict=True):
            _write(target, layers, np.stack(values))
        _write(self._expert_of_slot, layers, placements)
        self._write_held(layers)
        self._write_replicas(layers)
        self._write_turns(layers, keep=False)

    def set_prefetched(self, layers: np.ndarray, prefetched: LogicalIds) -> None:
        """prefetched: [layers, ranks, B] what the slots hold, or -1 where no route may go."""
        self.held[layers, :, self.rows.placed :] = prefetched
        self._write_held(layers)
        if self.slot_use is not SlotUse.NEITHER:
            self._write_replicas(layers)
        if self.slot_use is SlotUse.BOTH:
            # If prefill uses the table too, a new slot cannot wait for decode's next plan.
            self._write_turns(layers, keep=self.can_split)

    def set_turns(self, layers: np.ndarray, turns: RowIds) -> None:
        """turns: [layers, experts, turns], from `plan_table`."""
        self._turns[layers] = turns
        _write(self._tables.turns, layers, turns)

    def resident(self, layer: int) -> LogicalIds:
        """[ranks, placed]"""
        return LogicalIds(self.placements[layer].reshape(self.rows.ranks, -1))

    def decode_rows(self) -> LogicalIds:
        """[layers, rows] the expert in each row that the table may use, and -1 in the others."""
        return LogicalIds(self._usable(np.arange(len(self.held)), SlotUse.BOTH).reshape(len(self.held), -1))

    def experts_of(self, layer: int, rows: torch.Tensor) -> torch.Tensor:
        """rows: of any shape. Returns their logical experts, and -1 for padding."""
        return torch.where(rows < 0, -1, self._expert_of_row[layer][rows])

    def as_routed(self, layer: int, rows: torch.Tensor) -> torch.Tensor:
        """rows: of any shape. Returns a placed slot for each one's expert, and -1 for padding."""
        return torch.where(rows < 0, -1, self._plain_slot[layer][self._expert_of_row[layer][rows]])

    def recount(self, layer: int, counts: torch.Tensor) -> None:
        """counts: [rows]. MoonEP has sent this step's routes elsewhere."""
        self._layers[layer].counts.copy_(counts)

    def clear_counts(self) -> None:
        self._tables.counts.zero_()

    def step_counts(self) -> StepCounts:
        """Those since `clear_counts`."""
        computed = self._tables.counts
        by_expert = computed.new_zeros((len(computed), self.experts)).scatter_add_(1, self._expert_of_row, computed)
        routed = (by_expert.gather(1, self._expert_of_slot) + self._offsets) // self._divisors
        return StepCounts(by_expert, routed, computed)

    def warm_up(self, top_k: int, tokens: Tokens) -> None:
        """Compile the kernels before a request or a graph's capture needs them."""
        ids = self._plain_slot.new_zeros((1, top_k))
        for live, split in itertools.product((None, ids.new_ones(())), (False, True)):
            self.rewrite(0, ids, tokens._replace(live=live), split=split)

    def _usable(self, layers: np.ndarray, *uses: SlotUse) -> LogicalIds:
        """A copy of their part of `held`, with the prefetch slots only under one of these uses."""
        held = self.held[layers]
        if self.slot_use not in uses:
            held[..., self.rows.placed :] = -1
        return LogicalIds(held)

    def _write_replicas(self, layers: np.ndarray) -> None:
        bins = np.empty((len(layers), self.experts), np.int32)
        replicas = np.full((len(layers), self._shared, self.rows.ranks), -1, np.int32)
        for index, held in enumerate(self._usable(layers, SlotUse.SPLIT, SlotUse.BOTH)):
            holders = first_rows(held, self.experts)
            shared = np.flatnonzero((holders >= 0).sum(axis=1) > 1)
            bins[index] = self._shared + holders.argmax(axis=1)
            bins[index, shared], replicas[index, : len(shared)] = np.arange(len(shared)), holders[shared]
        _write(self._tables.bins, layers, bins)
        _write(self._tables.replicas, layers, replicas)

    def _write_turns(self, layers: np.ndarray, keep: bool) -> None:
        """keep: an expert's turns stay as they are, if all their rows still hold it."""
        turns, experts = self._turns[layers], np.arange(self.experts)[:, None]
        for own, held in zip(turns, self._usable(layers, SlotUse.BOTH).reshape(len(layers), -1), strict=True):
            # Rows that hold nothing sort first.
            by_expert, copies = np.argsort(held, kind="stable"), np.bincount(held + 1)
            in_turn = by_expert[copies.cumsum()[:-1, None] + np.arange(TURNS) % copies[1:, None]]
            np.copyto(own, in_turn, casting="unsafe", where=(held[own] != experts).any(axis=1)[:, None] | (not keep))
        self.set_turns(layers, RowIds(turns))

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
    """From pinned memory: any other large copy would wait for the step that is running."""
    tensor = torch.from_numpy(array)
    return tensor.to(device) if device.type != "cuda" else tensor.pin_memory().to(device, non_blocking=True)


def _write(target: torch.Tensor, layers: np.ndarray, values: np.ndarray) -> None:
    target.index_copy_(0, to_device(layers, target.device), to_device(values, target.device).to(target.dtype))


def _padded(size: int) -> int:
    return size and 1 << (size - 1).bit_length()
