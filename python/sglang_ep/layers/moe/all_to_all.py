"""Carry each token once to every rank that has any of its routes, and bring one sum back from each."""

from typing import NamedTuple

import torch

from sglang_ep.distributed.transport import Transport


class Routes(NamedTuple):
    """hidden: [tokens, hidden]; ids: [tokens, top_k] rows, -1 for none; weights: [tokens, top_k]."""

    hidden: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor


class Handle(NamedTuple):
    """What `combine` needs to know of a dispatch.

    token_of: [sum of sent] the tokens that left, in rank order. sent, received: how many, for each rank.
    """

    tokens: int
    token_of: torch.Tensor
    sent: list[int]
    received: list[int]


def dispatch(transport: Transport, routes: Routes, width: int) -> tuple[Routes, Handle]:
    """Every rank calls this, tokens or none. Like DeepEP's normal mode, it waits for the sizes.

    routes: their ids count `width` rows on each rank. Returns the tokens that arrived, with this rank's own row ids.
    """
    hidden, ids, weights = routes
    # Row 0 takes the padding.
    wanted = torch.zeros((transport.size + 1, len(ids)), dtype=torch.bool, device=ids.device)
    wanted = wanted.scatter_(0, ids.T.long() // width + 1, True)[1:]
    sent, token_of = wanted.sum(dim=1).tolist(), wanted.nonzero()[:, 1]

    # Ids and weights are both 32 bits wide, and so travel as one tensor.
    packed = torch.cat((ids.int(), weights.float().view(torch.int32)), dim=1)
    outgoing = [hidden.index_select(0, token_of), packed.index_select(0, token_of)]
    (hidden, packed), received = transport.all_to_all(outgoing, sent)
    handle = Handle(len(ids), token_of, sent, received)
    ids, weight_bits = packed.tensor_split(2, dim=1)
    own = torch.where(ids // width == transport.rank, ids % width, -1)
    return Routes(hidden, own, weight_bits.contiguous().view(torch.float32)), handle


def combine(transport: Transport, results: torch.Tensor, handle: Handle) -> torch.Tensor:
    """results: one for each token that arrived. Returns [tokens, hidden] for this rank's own, added in float32."""
    (returned,), _ = transport.all_to_all([results.contiguous()], handle.received, handle.sent)
    total = returned.new_zeros((handle.tokens, returned.shape[1]), dtype=torch.float32)
    return total.index_add_(0, handle.token_of, returned.float()).to(results.dtype)
