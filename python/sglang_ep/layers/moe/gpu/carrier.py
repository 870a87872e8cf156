"""Carry each token once to every rank that has any of its routes, and bring one sum back from each."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch

from sglang_ep.kernels.dispatch import kernels_for
from sglang_ep.layers.moe.gpu.collectives import Collectives

Combine = Callable[[torch.Tensor], torch.Tensor]
# [tokens, hidden] to the same in FP8, and its scales, [tokens, n], of a type that is 32 bits wide.
Quantise = Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


class Arrived(NamedTuple):
    """The tokens that a rank computes.

    hidden: [tokens, hidden]; scales: [tokens, n] if that is FP8.
    rows: [tokens, top_k] physical rows, -1 for a route that is dead or elsewhere; weights: float32, the same shape.
    """

    hidden: torch.Tensor
    scales: torch.Tensor | None
    rows: torch.Tensor
    weights: torch.Tensor


class Carrier(Protocol):
    def send(self, hidden: torch.Tensor, addresses: torch.Tensor, weights: torch.Tensor) -> tuple[Arrived, Combine]:
        """addresses: [tokens, top_k] `rank * rows + row`. `Combine` takes a result for each token that arrived."""


class TorchCarrier:
    """Over torch.distributed, and so over any interconnect. Like DeepEP, it waits once for the sizes."""

    def __init__(self, collectives: Collectives, rows: int, quantise: Quantise | None = None) -> None:
        self._collectives, self._rows, self._quantise = collectives, rows, quantise

    def send(self, hidden: torch.Tensor, addresses: torch.Tensor, weights: torch.Tensor) -> tuple[Arrived, Combine]:
        kernels, collectives, top_k = kernels_for(hidden.device), self._collectives, addresses.shape[1]
        visits = kernels.count_routes(kernels.first_visits(addresses, self._rows), collectives.size)
        own_sizes = visits.totals[:-1]
        sizes = collectives.gather(own_sizes)
        # What goes with a token is packed into one tensor, and so into one collective.
        luggage = [addresses.int(), weights.float().view(torch.int32)]
        if self._quantise:
            hidden, scales = self._quantise(hidden)
            luggage.append(scales.view(torch.int32))
        packed, starts = torch.cat(luggage, dim=1), own_sizes.cumsum(0, dtype=torch.int32) - own_sizes

        on_host = sizes.cpu()
        sent, received = on_host[collectives.rank].tolist(), on_host[:, collectives.rank].tolist()
        outgoing = [tensor.new_empty((sum(sent), tensor.shape[1])) for tensor in (hidden, packed)]
        places = kernels.gather_rows(visits, starts, hidden.contiguous(), outgoing[0], packed, outgoing[1])
        tokens, unpacked = collectives.all_to_all(outgoing, sent, received)

        def combine(output: torch.Tensor) -> torch.Tensor:
            (returned,) = collectives.all_to_all([output], received, sent)
            return kernels.weighted_sum(returned, places)

        rows = unpacked[:, :top_k] - collectives.rank * self._rows
        arrived = Arrived(
            tokens,
            unpacked[:, 2 * top_k :].view(scales.dtype) if self._quantise else None,
            rows.masked_fill_((rows < 0) | (rows >= self._rows), -1),
            unpacked[:, top_k : 2 * top_k].view(torch.float32).contiguous(),
        )
        return arrived, combine
