"""How a layer's rows are numbered, and the host's record of the expert in each and of those that routes may go to."""

import enum
from dataclasses import dataclass
from typing import NewType

import numpy as np

from sglang_ep.balancing.windows import power_of_two
from sglang_ep.config import EpConfig
from sglang_ep.planning.dispatch.replica_table import TURNS
from sglang_ep.planning.transfers import copy_sources

# The split keeps a block of replicated experts by ranks in one program's registers, each side a power of two.
_LARGEST_SPLIT = 128 * 128

# The experts of the checkpoint, [0, E); -1 where a prefetch slot is empty.
LogicalIds = NewType("LogicalIds", np.ndarray)
# EPLB's slots, [0, P), rank by rank. SGLang calls them physical experts.
PlacedSlots = NewType("PlacedSlots", np.ndarray)
# Where a route is computed: rank * width + row. With no prefetch slots, a placed slot's number is its row's.
RowIds = NewType("RowIds", np.ndarray)


@dataclass(frozen=True)
class Rows:
    """The number of a layer's rows.

    Each rank has `placed` rows, which EPLB fills, and then `prefetch` rows, which MoonEP fills.

    To SGLang all of them are ordinary experts. A fused shared expert's row follows, and SGLang numbers that itself.
    """

    ranks: int
    placed: int
    prefetch: int = 0

    @property
    def width(self) -> int:
        return self.placed + self.prefetch

    @property
    def total(self) -> int:
        return self.ranks * self.width

    def of_slots(self, slots: PlacedSlots) -> RowIds:
        return RowIds(slots + slots // self.placed * self.prefetch)

    def at_load(self, placement: np.ndarray, prefetched: LogicalIds | None = None) -> LogicalIds:
        """Say which expert a checkpoint fills each row with.

        placement: [P]; prefetched: [ranks, B]. Returns [ranks, width] the expert that is loaded into each row.

        An empty prefetch row gets its rank's first, since quantisation methods take maxima over all rows.
        """
        placed = placement.reshape(self.ranks, self.placed)
        slots = placed[:, :1].repeat(self.prefetch, axis=1)
        return LogicalIds(
            np.hstack((placed, slots if prefetched is None else np.where(prefetched < 0, slots, prefetched)))
        )


class SlotUse(enum.Enum):
    """Which of the balancer's kernels send routes to prefetch slots."""

    NEITHER = enum.auto()
    SPLIT = enum.auto()
    BOTH = enum.auto()


def slot_use_of(config: EpConfig) -> SlotUse:
    if not config.prefetch_slots or config.plans_batches:
        return SlotUse.NEITHER
    return SlotUse.SPLIT if config.shares_slots else SlotUse.BOTH


class Holdings:
    """The record for all of a model's layers. It is the same on every rank, and only the controller changes it.

    It is the one owner of the placement: SGLang's maps are written from it, and SGLang's own EPLB reports its moves.
    Under `--moonep-plan exact`, each batch's plan also sets the prefetch slots.

    placements: [layers, slots]. held: [layers, ranks, width] the expert in each row.
    turns: [layers, experts, turns] decode's table. replicated: the most experts that several ranks can hold.
    paused: routes go where plain dispatch would send them.
    """

    def __init__(self, placements: np.ndarray, rows: Rows, node_size: int, slot_use: SlotUse = SlotUse.NEITHER) -> None:
        """Start with every row empty, until `place` is called. node_size: the ranks in each node."""
        self.node_size = node_size
        (layers, slots), self.experts = placements.shape, int(placements.max()) + 1
        self.rows, self.placements, self.slot_use, self.paused = rows, placements.astype(np.int64), slot_use, False
        self.held = LogicalIds(np.full((layers, rows.ranks, rows.width), -1))
        self.turns = np.zeros((layers, self.experts, TURNS), np.int16)
        self.replicated = min((slots if slot_use is SlotUse.NEITHER else rows.total) - self.experts, self.experts)
        self.can_split = 0 < power_of_two(self.replicated) * power_of_two(rows.ranks) <= _LARGEST_SPLIT

    @staticmethod
    def of(placements: np.ndarray, rows: Rows, node_size: int, slot_use: SlotUse = SlotUse.NEITHER) -> "Holdings":
        """Make holdings that have this placement, and no tables on a device."""
        holdings = Holdings(placements, rows, node_size, slot_use)
        holdings.place(np.arange(len(placements)), placements)
        return holdings

    def place(self, layers: np.ndarray, placements: np.ndarray) -> None:
        """These layers' experts have moved. Until its table is planned again, an expert's replicas take turns."""
        self.placements[layers] = placements
        self.held[layers, :, : self.rows.placed] = placements.reshape(len(layers), self.rows.ranks, -1)
        self._mend_turns(layers, keep=False)

    def set_prefetched(self, layers: np.ndarray, prefetched: LogicalIds) -> None:
        """Record what some layers' prefetch slots hold.

        prefetched: [layers, ranks, B] what the slots hold, or -1 where no route may go.
        """
        self.held[layers, :, self.rows.placed :] = prefetched
        if self.slot_use is SlotUse.BOTH:
            # If prefill uses the table too, a new slot cannot wait for decode's next plan.
            self._mend_turns(layers, keep=self.can_split)

    def set_turns(self, layers: np.ndarray, turns: RowIds) -> None:
        """Replace some layers' part of decode's table. turns: [layers, experts, turns], from `plan_table`."""
        self.turns[layers] = turns

    def pause(self, paused: bool) -> None:
        self.paused = paused

    @property
    def has_replicas(self) -> bool:
        return bool(self.placements.shape[1] > self.experts)

    @property
    def prefetched(self) -> LogicalIds:
        """The expert in each prefetch slot, as a view, [layers, ranks, B]."""
        return LogicalIds(self.held[..., self.rows.placed :])

    def resident(self, layer: int) -> LogicalIds:
        """The expert in each of a layer's placed slots, [ranks, placed]."""
        return LogicalIds(self.placements[layer].reshape(self.rows.ranks, -1))

    def copies_for(self, layer: int, wanted: LogicalIds) -> np.ndarray:
        """List the copies that fill prefetch slots. wanted: [ranks, B] each one's expert, or -1 to leave it."""
        return copy_sources(self.resident(layer), np.array(wanted, np.int64, order="C"), self.node_size)

    def decode_rows(self) -> LogicalIds:
        """List the expert in each row that the table may use, and -1 in the others, [layers, rows]."""
        return LogicalIds(self._usable(np.arange(len(self.held)), SlotUse.BOTH).reshape(len(self.held), -1))

    def split_rows(self, layers: np.ndarray) -> LogicalIds:
        """List likewise those that the local split may use, [layers, ranks, width]."""
        return self._usable(layers, SlotUse.SPLIT, SlotUse.BOTH)

    def _usable(self, layers: np.ndarray, *uses: SlotUse) -> LogicalIds:
        """A copy of their part of `held`, with the prefetch slots only under one of these uses."""
        held = self.held[layers]
        if self.slot_use not in uses:
            held[..., self.rows.placed :] = -1
        return LogicalIds(held)

    def _mend_turns(self, layers: np.ndarray, keep: bool) -> None:
        """Have replicas take turns, where the table no longer fits the rows.

        keep: an expert's turns stay as they are, if all their rows still hold it.
        """
        turns, experts = self.turns[layers], np.arange(self.experts)[:, None]
        for own, held in zip(turns, self._usable(layers, SlotUse.BOTH).reshape(len(layers), -1), strict=True):
            wrong = (held[own] != experts).any(axis=1)[:, None]
            np.copyto(own, rows_in_turn(held), casting="unsafe", where=wrong | (not keep))
        self.set_turns(layers, RowIds(turns))


def rows_in_turn(held: np.ndarray) -> RowIds:
    """Make a table in which replicas take turns.

    held: [rows], -1 for none. Returns [experts, turns], in which each expert's rows follow one another.
    """
    # Rows that hold nothing sort first.
    by_expert, copies = np.argsort(held, kind="stable"), np.bincount(held + 1)
    return RowIds(by_expert[copies.cumsum()[:-1, None] + np.arange(TURNS) % copies[1:, None]])
