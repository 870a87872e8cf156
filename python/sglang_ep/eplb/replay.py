"""Replay steps from their counts, on the host: what each rank would compute, and what would be copied and moved.

The slots and decode's table are kept by the server's own classes, so they lag here as they do there. `shadow` mode and
`sglang-ep simulate` both run this. It needs no torch.
"""

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sglang_ep.config import TABLE_WINDOW, EpConfig
from sglang_ep.eplb.decode_tables import DecodeTables
from sglang_ep.eplb.slots_ahead import LastingSlots, SharedSlots, SlotsAhead
from sglang_ep.eplb.steps import DECODE, FIRST_WINDOW, PREFILL, Result, Window
from sglang_ep.eplb.window import LoadParts
from sglang_ep.layers.moe.holdings import Holdings, slot_use_of
from sglang_ep.layers.moe.rows import LogicalIds, Rows
from sglang_ep.planning.batch_planner import BatchPlanner
from sglang_ep.planning.cost_model import Costs
from sglang_ep.planning.expected_routes import by_local_split, by_turns
from sglang_ep.planning.metrics import arrivals
from sglang_ep.planning.plain_dispatch import slots_of_experts, static_targets
from sglang_ep.planning.replica_table import TURNS
from sglang_ep.planning.slot_planner import SlotPlanner

# Is given [parts, layers, experts], the steps that they cover and the live placement, and returns the next.
Rebalance = Callable[[np.ndarray, int, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Deployment:
    """What a replay must know of a server, besides our own options.

    static: with no balancer, the dispatch is SGLang's `static`, and otherwise its `dynamic`.
    prefill_read: what reading an expert costs in prefill, in routes. hierarchical: expert groups keep to their nodes.
    plans_decode: `exact` plans decode's batches too. interval: the steps between rebalances.
    """

    config: EpConfig
    ranks: int
    nodes: int
    costs: Costs
    prefill_read: float = 0
    static: bool = True
    hierarchical: bool = False
    plans_decode: bool = False
    interval: int = 1000

    def slot_planner(self) -> SlotPlanner:
        return SlotPlanner(
            tolerance=self.config.moonep_tolerance,
            copy_cost=self.costs.copy,
            read_cost=self.prefill_read,
            # A copy from another node is too slow to repeat at every step, and would take a group out of its node.
            nodes=self.nodes if self.config.shares_slots or self.hierarchical else 1,
            shared=self.config.shares_slots,
        )


class Work(NamedTuple):
    """Of one step, each [layers, ranks]: the routes, the experts that have any, and the copies into prefetch slots."""

    routes: np.ndarray
    active: np.ndarray
    copies: np.ndarray


class Replay:
    """moves: the experts that rebalances have brought to a rank that lacked them."""

    def __init__(self, deployment: Deployment, placement: np.ndarray, rebalance: Rebalance | None = None) -> None:
        """placement: [layers, slots] to start from."""
        config, ranks, layers = deployment.config, deployment.ranks, np.arange(len(placement))
        self._deployment, self.moves, self._steps = deployment, 0, 0
        rows = Rows(ranks, placement.shape[1] // ranks, config.prefetch_slots)
        self.holdings = holdings = Holdings(placement, rows, slot_use_of(config))
        self._tables = DecodeTables(holdings, _PromptPlanner(), deployment.costs.read, _ignore, must_agree=False)
        self._place(layers, placement)
        self._copier, self._load = _CountingCopier(len(layers), ranks), LoadParts(*self._shape, deployment.interval)
        self._slots: SlotsAhead | None = None
        self._batches: list[BatchPlanner] = []
        if config.plans_batches:
            costs = {"tolerance": config.moonep_tolerance, "copy_cost": deployment.costs.copy}
            self._batches = [
                BatchPlanner(ranks, rows.prefetch, nodes=deployment.nodes, shared=config.shares_slots, **costs)
                for _ in layers
            ]
        elif rows.prefetch:
            kind, policy = SharedSlots if config.shares_slots else LastingSlots, deployment.slot_planner()
            self._slots = kind(
                holdings, self._copier, layers.tolist(), policy, _PromptPlanner(), _ignore, self._tables.experts_moved
            )
        self._decoded: list[np.ndarray] = []
        self._window = FIRST_WINDOW
        self._rebalances = self._rebalance(rebalance) if rebalance else None

    def step(self, counts: np.ndarray, prefill: bool) -> Work:
        """counts: [sources, layers, experts] each rank's routes, or one source that has them all."""
        self._before_step(prefill)
        by_rank = self._dispatch(counts, prefill)
        self._after_step(counts, prefill)
        return Work(by_rank.sum(axis=2), np.count_nonzero(by_rank, axis=2), self._copier.copies)

    def skip(self, counts: np.ndarray, prefill: bool) -> None:
        """As `step`, for one that is only planned from."""
        self._before_step(prefill)
        if self._batches:
            self._dispatch(counts, prefill)
        self._after_step(counts, prefill)

    def move_to(self, placement: np.ndarray) -> None:
        if len(layers := np.flatnonzero((placement != self.holdings.placements).any(axis=1))):
            self._place(layers, placement[layers])

    def _before_step(self, prefill: bool) -> None:
        self._steps, self._copier.copies = self._steps + 1, np.zeros_like(self._copier.copies)
        if self._slots:
            self._slots.before_step(prefill)
            for layer in range(len(self.holdings.held)):
                self._slots.before_dispatch(layer)
        self._tables.before_step(prefill)

    def _after_step(self, counts: np.ndarray, prefill: bool) -> None:
        if self._slots:
            self._slots.after_step()
        self._count(counts.sum(axis=0, dtype=np.int64), prefill)
        if self._rebalances:
            next(self._rebalances)

    @property
    def _shape(self) -> tuple[int, int]:
        return len(self.holdings.held), self.holdings.experts

    def _dispatch(self, counts: np.ndarray, prefill: bool) -> np.ndarray:
        """Returns [layers, ranks, any] the routes in each of a rank's rows or experts."""
        deployment, holdings, layers = self._deployment, self.holdings, np.arange(counts.shape[1])
        if self._batches and (prefill or deployment.plans_decode):
            return np.stack([self._plan_batch(layer, counts[:, layer], prefill) for layer in layers])
        if not deployment.config.plan.balanced:
            by_row = by_turns(counts.sum(axis=0), self._plain, self._plain_turns, holdings.rows.total, self._steps)
        elif prefill and holdings.can_split:
            node_size = deployment.ranks // deployment.nodes
            each = zip(counts.swapaxes(0, 1), holdings.split_rows(layers), strict=True)
            by_row = np.stack([by_local_split(own, held, node_size) for own, held in each])
        else:
            by_row = by_turns(counts.sum(axis=0), holdings.turns, np.array(TURNS), holdings.rows.total, self._steps)
        return by_row.reshape(len(layers), deployment.ranks, -1)

    def _plan_batch(self, layer: int, counts: np.ndarray, prefill: bool) -> np.ndarray:
        deployment = self._deployment
        by_source = np.zeros((deployment.ranks, counts.shape[1]), np.int64)
        by_source[: len(counts)] = counts
        read = deployment.prefill_read if prefill else deployment.costs.read
        routes, wanted = self._batches[layer].plan(by_source, self.holdings.resident(layer), min(read, 2**31))
        self._copier.start(layer, LogicalIds(wanted))
        return routes.T

    def _count(self, routes: np.ndarray, prefill: bool) -> None:
        """As `BalanceMeter` makes its windows."""
        if prefill or self._deployment.plans_decode:
            self._observe(PREFILL if prefill else DECODE, [routes])
            return
        self._decoded.append(routes)
        if len(self._decoded) == self._window:
            self._observe(DECODE, self._decoded)
            self._decoded, self._window = [], min(2 * self._window, TABLE_WINDOW)

    def _observe(self, phase: str, steps: list[np.ndarray]) -> None:
        window = Window(phase, len(steps), Future())
        window.routes.set_result(np.sum(steps, axis=0))
        self._load.add(window)
        if self._deployment.config.plan.balanced and self.holdings.shared and not self._deployment.plans_decode:
            self._tables.observe(window)
        if self._slots:
            self._slots.observe(window)

    def _rebalance(self, rebalance: Rebalance) -> Iterator[None]:
        deployment, holdings = self._deployment, self.holdings
        while True:
            for _ in range(deployment.interval - 1):
                yield
            if self._decoded:
                self._observe(DECODE, self._decoded)
                self._decoded = []
            planned = rebalance(*self._load.take(), holdings.placements.copy())
            moves = arrivals(holdings.placements, planned, deployment.ranks).sum(axis=1)
            self.moves += int(moves.sum())
            # `incremental` moves a few experts a step, and SGLang's EPLB all at once.
            a_step = deployment.config.eplb_max_moves_per_step if deployment.config.plan.incremental else np.inf
            steps = np.ceil(moves.cumsum() / a_step).astype(np.int64)
            changed = (planned != holdings.placements).any(axis=1)
            for step in range(steps.max() + 1):
                if len(layers := np.flatnonzero(changed & (steps == step))):
                    self._place(layers, planned[layers])
                yield

    def _place(self, layers: np.ndarray, placements: np.ndarray) -> None:
        deployment, holdings = self._deployment, self.holdings
        holdings.place(layers, placements)
        self._tables.experts_moved()
        if deployment.config.plan.balanced:
            return
        if deployment.static:
            # Counts do not say who sent a route, so any rank may have.
            targets = (static_targets(row, deployment.ranks, deployment.nodes).T for row in holdings.placements)
            self._plain, self._plain_turns = np.stack(list(targets)), np.array(deployment.ranks)
        else:
            self._plain_turns = np.stack([np.bincount(row) for row in holdings.placements])
            most = self._plain_turns.max()
            self._plain = np.stack([slots_of_experts(row, holdings.experts)[:, :most] for row in holdings.placements])


class _PromptPlanner:
    """A planner thread that finishes within one step. The ranks' vote takes another."""

    def run(
        self, plan: Callable[[], Result], digest: Callable[[Result], int] = lambda _: 0
    ) -> Generator[None, None, Result]:
        planned = plan()
        yield
        yield
        return planned


class _CountingCopier:
    def __init__(self, layers: int, ranks: int) -> None:
        self.copies = np.zeros((layers, ranks), np.int64)

    def start(self, layer: int, wanted: LogicalIds) -> int:
        self.copies[layer] += (wanted >= 0).sum(axis=1)
        return int((wanted >= 0).sum())

    def join(self, layer: int) -> None:
        """There is nothing to wait for."""

    def join_all(self) -> None:
        """Likewise."""


def _ignore(_: float) -> None:
    """A replay's own planning time is of no interest."""
