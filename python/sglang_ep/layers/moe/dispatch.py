"""Bring routes to the rows that compute them, and their results back, with no balancing."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import torch

from sglang_ep.kernels.cpu.routes import split_by_rank
from sglang_ep.layers.moe.ids import LogicalIds, PlacedSlots, RowAddresses
from sglang_ep.layers.moe.rows import RowLayout
from sglang_ep.layers.moe.transport import Transport


class Routes(NamedTuple):
    """A rank's tokens and what the router chose for them.

    hidden: [tokens, hidden]; slots: int32 [tokens, top_k]; weights: float32 [tokens, top_k].
    """

    hidden: torch.Tensor
    slots: PlacedSlots
    weights: np.ndarray


class Dispatched(NamedTuple):
    """`combine` takes the runner's output for `layout`, and returns this rank's own tokens, float32."""

    layout: RowLayout
    combine: Callable[[torch.Tensor], torch.Tensor]


class Dispatcher(Protocol):
    def dispatch(self, routes: Routes, placement: LogicalIds) -> Dispatched:
        """placement: [P] the logical expert in each placed slot. Every rank calls this, tokens or none."""


class LocalDispatcher:
    """For ranks that all hold the same tokens. Each keeps its own slots' routes, and the caller sums."""

    def __init__(self, rank: int, ranks: int) -> None:
        self._rank, self._ranks = rank, ranks

    def dispatch(self, routes: Routes, placement: LogicalIds) -> Dispatched:
        own = LogicalIds(placement.reshape(self._ranks, -1)[self._rank])
        rows = routes.slots - self._rank * len(own)
        rows[(rows < 0) | (rows >= len(own))] = -1
        return Dispatched(RowLayout.group(routes.hidden, rows, routes.weights, own), lambda output: output)


class AllToAllDispatcher:
    """Every route goes to the placed slot that it names."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def dispatch(self, routes: Routes, placement: LogicalIds) -> Dispatched:
        own = LogicalIds(placement.reshape(self._transport.size, -1)[self._transport.rank])
        # With no prefetch rows, a slot's number is its address.
        return send_routes(self._transport, routes, RowAddresses(routes.slots), own)


def send_routes(transport: Transport, routes: Routes, addresses: RowAddresses, expert_ids: LogicalIds) -> Dispatched:
    """Send each token once to every rank that has any of its routes. One sum comes back from each.

    addresses: [tokens, top_k]; expert_ids: [rows] this rank's.
    """
    token_of, tickets, sizes = split_by_rank(addresses, routes.weights, transport.size, len(expert_ids))
    sent, received = sizes.tolist(), transport.transpose(sizes[:, None]).ravel().tolist()
    order = torch.from_numpy(token_of)
    hidden, arrived = transport.all_to_all(
        [routes.hidden.index_select(0, order), torch.from_numpy(tickets)], sent, received
    )

    def combine(output: torch.Tensor) -> torch.Tensor:
        (returned,) = transport.all_to_all([output], received, sent)
        return output.new_zeros(routes.hidden.shape).index_add_(0, order, returned)

    row_ids, weight_bits = arrived.numpy().swapaxes(0, 1)
    return Dispatched(RowLayout.group(hidden, row_ids, weight_bits.view(np.float32), expert_ids), combine)
