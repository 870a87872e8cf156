"""The balancer: it rewrites the router's expert ids into physical rows, from small tables on the device.

Every choice among an expert's replicas gives the right result, so the ranks exchange nothing to make one.
"""

import itertools
from typing import NamedTuple

import numpy as np
import torch

from sglang_ep.balancing.collectives import to_device, write_layers
from sglang_ep.balancing.holdings import Holdings, LogicalIds, PlacedSlots, RowIds, Rows, SlotUse, rows_in_turn
from sglang_ep.balancing.windows import SampleSchedule
from sglang_ep.kernels.balance import BY_RANK, LayerTables, Rewritten, Source, Tokens, step_word
from sglang_ep.kernels.choice import kernels_for
from sglang_ep.planning.cost.crossings import NO_LINKS, Links
from sglang_ep.planning.cost.measured import rank_shares
from sglang_ep.planning.cost.model import Costs
from sglang_ep.planning.dispatch import joint_choice
from sglang_ep.planning.dispatch.local_split import first_rows
from sglang_ep.planning.dispatch.plain import replica_numbers, slots_of_experts, static_targets
from sglang_ep.planning.dispatch.replica_table import TURNS, nearer_turns

# Dividing a count by this gives 0.
_NO_SHARE = 2**30


class PlainDispatch:
    """Says where SGLang's own dispatch would send this rank's routes. Its tables are empty until `place` is called.

    slots: [layers, experts] the one that each expert's routes go to. Under `dynamic` it stands for all its replicas.
    """

    def __init__(
        self, placements: np.ndarray, ranks: int, nodes: int, rank: int, static: bool, device: torch.device
    ) -> None:
        """placements: [layers, slots], for the sizes. static: the dispatch is that, and otherwise `dynamic`."""
        self._ranks, self._nodes, self._rank, self._static = ranks, nodes, rank, static
        self._experts = torch.zeros(placements.shape, dtype=torch.int64, device=device)
        # A slot gets (its expert's routes + offset) // divisor.
        self._offsets, self._divisors = torch.zeros((2, *placements.shape), dtype=torch.int32, device=device)
        self.slots = self._offsets.new_zeros((len(placements), placements.max() + 1))

    def place(self, layers: np.ndarray, placements: np.ndarray) -> None:
        each = [np.stack(values) for values in zip(*map(self._tables, placements), strict=True)]
        targets = self._experts, self._offsets, self._divisors, self.slots
        for target, values in zip(targets, (placements, *each), strict=True):
            write_layers(target, layers, values)

    def routes(self, by_expert: torch.Tensor) -> torch.Tensor:
        """by_expert: [layers, experts]. Returns [layers, slots]. Under `dynamic`, replicas get even shares."""
        return (by_expert.gather(1, self._experts) + self._offsets) // self._divisors

    def turns(self, placement: np.ndarray) -> np.ndarray:
        """Make one layer's table of placed slots, [experts, turns]."""
        return self._tables(placement)[2][:, None].repeat(TURNS, axis=1) if self._static else rows_in_turn(placement)

    def _tables(self, placement: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """One layer's offsets, divisors and slots."""
        if not self._static:
            replicas = np.bincount(placement)
            slots = slots_of_experts(placement, len(replicas))[np.arange(len(replicas)), self._rank % replicas]
            return replica_numbers(placement), replicas[placement], slots
        slots = static_targets(placement, self._ranks, self._nodes)[self._rank]
        divisors = np.full_like(placement, _NO_SHARE)
        divisors[slots] = 1
        return np.zeros_like(placement), divisors, slots


def without_order(tokens: np.ndarray) -> np.ndarray:
    """Sort each token's experts, and then each layer's tokens. tokens: [layers, rows, top_k].

    Routes can give away a prompt, above all where a layer routes by the token's id. So a token's row is not its place
    in the batch, each layer samples other tokens, and a sample is sorted before it leaves the server.
    """
    tokens = np.sort(tokens, axis=2)
    for layer in tokens:
        layer[:] = layer[np.lexsort(layer.T)]
    return tokens


class StepCounts(NamedTuple):
    """This rank's routes in one step, int32, on the device.

    by_expert: [layers, experts]. routed: [layers, slots] where plain dispatch would have sent them.
    computed: [layers, rows] where they went. traffic: [layers, 3 + ranks] as `LayerTables` has it, if it is known.
    """

    by_expert: torch.Tensor
    routed: torch.Tensor
    computed: torch.Tensor
    traffic: torch.Tensor | None = None


class Balancer(Holdings):
    """Holdings that also keep the device's tables up to date, and run the kernels that read them.

    Every write goes on the serving stream, and so falls between two steps.

    sample: int16 [layers, rows, top_k] some tokens' experts, -1 for none. The kernels write it, as `sampling` says.
    """

    def __init__(
        self,
        placements: np.ndarray,
        rows: Rows,
        source: Source,
        static_rank: int | None,
        device: torch.device,
        slot_use: SlotUse = SlotUse.NEITHER,
        *,
        top_k: int = 0,
        links: Links = NO_LINKS,
    ) -> None:
        """Allocate the tables, and fill them for this placement.

        static_rank: this rank, if plain dispatch would be SGLang's `static`; None if it would be `dynamic`.
        top_k: of the tokens to sample, or 0 for no sample. links: stands for the source's `unit` and `once`.
        """
        super().__init__(placements, rows, source.node_size, slot_use)
        layers, experts = len(placements), self.experts
        self.source, self._kernels = source, kernels_for(device)
        layout = rows.ranks, rows.ranks // source.node_size, max(source.rank, 0) if static_rank is None else static_rank
        self._plain = self._baseline = PlainDispatch(placements, *layout, static_rank is not None, device)
        self._links = links
        joint = bool(source.shared or (source.crossing and links.once_in_prefill and self.replicated))
        self.chooses_jointly = joint and links.unit > 0

        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
            return torch.zeros((layers, *shape), dtype=dtype, device=device)

        # One tensor, so that one launch clears it.
        self._tallies = zeros(rows.total + BY_RANK + rows.ranks)
        self.sampling, self._step = SampleSchedule(rows.ranks), torch.zeros(1, dtype=torch.int64, device=device)
        self.sample = zeros(self.sampling.rows * bool(top_k), top_k, dtype=torch.int16) - 1
        counts, traffic = self._tallies.tensor_split([rows.total], dim=1)
        self._tables = LayerTables(
            turns=zeros(experts, TURNS),
            bins=zeros(experts),
            replicas=zeros(self.replicated, rows.ranks),
            offers=zeros(experts, joint_choice.OFFERS, joint_choice.OFFERED, dtype=torch.int16),
            shares=zeros(rows.ranks, dtype=torch.float32) + 1,
            state=zeros(3),
            plain=zeros(experts),
            counts=counts,
            traffic=traffic,
            sample=self.sample,
            step=self._step.expand(layers, 1),
        )
        self._layers = [LayerTables(*views) for views in zip(*self._tables, strict=True)]
        self._expert_of_row = zeros(rows.total, dtype=torch.int64)
        self.place(np.arange(layers), placements)

    def before_step(self, own: int, share: float) -> None:
        """Clear the counts. own: the tokens that this rank will route. share: their part of all ranks'."""
        ranks = self.rows.ranks
        local_share = round(256 * min(max(share * ranks - 1, 0) / max(ranks - 1, 1), 1))
        self._step.fill_(step_word(*self.sampling.advance(own), local_share))
        self.clear_counts()

    def rewrite(self, layer: int, ids: torch.Tensor, tokens: Tokens, *, prefill: bool) -> Rewritten:
        """Turn a router's experts into rows, and count them.

        ids: [tokens, top_k] logical experts. prefill: it is a prefill batch, which is balanced for its own routes.
        Any other batch takes its rows from decode's table.
        """
        # A graph keeps the kernel that it is captured with, and must balance once the pause has ended.
        balances = prefill and not (self.paused and not (ids.is_cuda and torch.cuda.is_current_stream_capturing()))
        kernel, tables, links = self._kernels.look_up, self._layers[layer], self._links
        if balances and self.chooses_jointly:
            kernel = self._kernels.choose
        elif balances and self.can_split:
            kernel = self._kernels.split
        if len(tables.sample) and ids.shape[1] != tables.sample.shape[1]:
            tables = tables._replace(sample=tables.sample[:0])
        source = self.source._replace(unit=links.unit, once=links.once_in_prefill if prefill else links.once_in_decode)
        return kernel(ids, tables, tokens, source)

    def place(self, layers: np.ndarray, placements: np.ndarray) -> None:
        super().place(layers, placements)
        self._plain.place(layers, placements)
        self.compare_with(self._baseline)
        self._write_held(layers)
        self._write_replicas(layers)

    def compare_with(self, baseline: PlainDispatch) -> None:
        """Count its crossings beside our own. Call this again when it has another placement."""
        self._baseline = baseline
        torch.floor_divide(baseline.slots, self.rows.placed, out=self._tables.plain)

    def set_costs(self, costs: Costs) -> None:
        """They are in the tables, so that a captured graph follows."""
        self.source = self.source._replace(crossing=joint_choice.crossing_price(costs.crossing))
        self._tables.state[:, 2].fill_(self.source.crossing)
        self._tables.shares.copy_(to_device(rank_shares(self.rows.ranks, costs.slowness), self._tables.shares.device))

    def set_prefetched(self, layers: np.ndarray, prefetched: LogicalIds) -> None:
        super().set_prefetched(layers, prefetched)
        self._write_held(layers)
        if self.slot_use is not SlotUse.NEITHER:
            self._write_replicas(layers)

    def set_turns(self, layers: np.ndarray, turns: RowIds) -> None:
        super().set_turns(layers, turns)
        if self.paused and len(layers):
            turns = self.rows.of_slots(PlacedSlots(np.stack(list(map(self._plain.turns, self.placements[layers])))))
        elif self.source.crossing and self._links.unit and len(layers):
            turns = RowIds(nearer_turns(turns, self.rows.ranks, self.rows.width, *self.source[:2]))
        write_layers(self._tables.turns, layers, turns)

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
        return torch.where(rows < 0, -1, self._plain.slots[layer][self._expert_of_row[layer][rows]])

    def recount(self, layer: int, counts: torch.Tensor) -> None:
        """Replace a layer's counts. counts: [rows]. MoonEP has sent this step's routes elsewhere."""
        self._layers[layer].counts.copy_(counts)

    def clear_counts(self) -> None:
        self._tallies.zero_()

    def clear_sample(self) -> None:
        self.sampling = SampleSchedule(self.rows.ranks)
        self.sample.fill_(-1)
        self._step.zero_()

    def step_counts(self) -> StepCounts:
        """Add up the routes since `clear_counts`."""
        computed = self._tables.counts
        by_expert = computed.new_zeros((len(computed), self.experts)).scatter_add_(1, self._expert_of_row, computed)
        return StepCounts(by_expert, self._plain.routes(by_expert), computed, self._tables.traffic)

    def warm_up(self, top_k: int, tokens: Tokens) -> None:
        """Compile the kernels before a request or a graph's capture needs them."""
        ids = self._plain.slots.new_zeros((1, top_k))
        # A launch that starts as the baseline needs the balancing kernels too, once its mode changes.
        paused, self.paused = self.paused, False
        for live, prefill in itertools.product((None, ids.new_ones(())), (False, True)):
            self.rewrite(0, ids, tokens._replace(live=live), prefill=prefill)
        self.paused = paused

    def _write_replicas(self, layers: np.ndarray) -> None:
        if self.chooses_jointly and len(layers):
            self._write_offers(layers)
            return
        bins = np.empty((len(layers), self.experts), np.int32)
        replicas = np.full((len(layers), self.replicated, self.rows.ranks), -1, np.int32)
        for index, held in enumerate(self.split_rows(layers)):
            holders = first_rows(held, self.experts)
            # The split leaves any other expert to the table.
            several = np.flatnonzero(((holders >= 0).sum(axis=1) > 1) & (not self.paused))
            bins[index] = self.replicated + holders.argmax(axis=1)
            bins[index, several], replicas[index, : len(several)] = np.arange(len(several)), holders[several]
        write_layers(self._tables.bins, layers, bins)
        write_layers(self._tables.replicas, layers, replicas)
        self._write_state(layers, [joint_choice.REPLICAS] * len(layers))

    def _write_offers(self, layers: np.ndarray) -> None:
        offers = [joint_choice.offer_rows(held, self.experts, *self.source[:2]) for held in self.split_rows(layers)]
        write_layers(self._tables.offers, layers, np.stack(offers))
        self._write_state(layers, list(map(joint_choice.state_of, offers)))

    def _write_state(self, layers: np.ndarray, states: list[int]) -> None:
        columns = np.where(self.paused, joint_choice.PAUSED, states), layers, np.full(len(layers), self.source.crossing)
        write_layers(self._tables.state, layers, np.column_stack(columns))

    def _write_held(self, layers: np.ndarray) -> None:
        # An empty row has no routes, so it may stand for any expert.
        write_layers(self._expert_of_row, layers, self.held[layers].reshape(len(layers), -1).clip(0))
