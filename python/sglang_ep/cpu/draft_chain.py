"""What SGLang's speculative kernels do, in torch, where each request's draft is one chain of tokens.

A chain is `width` tokens: the last accepted one, then the draft's guesses. The functions take the arguments of the
kernels that they stand in for, and write into the same tensors.
"""

import torch
from torch import Tensor


def reserve_locations(requests: Tensor, table: Tensor, starts: Tensor, ends: Tensor, locations: Tensor, _: int) -> None:
    """Write `locations` into table[request, start:end], one request after another."""
    counts = (ends - starts).long()
    offsets = (starts - (counts.cumsum(0) - counts)).repeat_interleave(counts)
    columns = offsets + torch.arange(len(offsets))
    table[requests.repeat_interleave(counts), columns] = locations[: len(columns)].to(table.dtype)


def chain_locations(
    req_pool_indices: Tensor, req_to_token: Tensor, start_offset: Tensor, draft_token_num: int, **_: object
) -> Tensor:
    """[requests x width] the cache rows of the chains' tokens."""
    columns = start_offset[:, None] + torch.arange(draft_token_num)
    return req_to_token[req_pool_indices[:, None], columns].flatten().long()


def write_chain_locations(
    requests: Tensor, table: Tensor, lengths: Tensor, locations: Tensor, _topk: int, width: int, **_: object
) -> None:
    locations.copy_(chain_locations(requests, table, lengths, width))


def link_chains(
    _parents: object,
    _scores: object,
    lengths: Tensor,
    _mask: object,
    positions: Tensor,
    rows: Tensor,
    children: Tensor,
    *_: object,
) -> None:
    """Describe the chains as trees. rows, children: [requests, width], all -1 so far. Nothing reads the mask."""
    depths = torch.arange(rows.shape[1])
    positions.copy_((lengths[:, None] + depths).flatten())
    rows.copy_(torch.arange(rows.numel()).view_as(rows))
    children[:, :-1] = depths[1:]


def accept_matches(
    predicts: Tensor,
    accept_index: Tensor,
    accept_token_num: Tensor,
    candidates: Tensor,
    target_predict: Tensor,
    **_: object,
) -> tuple[Tensor, Tensor, Tensor]:
    """Accept guesses until one is not the target's token. candidates, target_predict: [requests, width]."""
    accepted = (candidates[:, 1:] == target_predict[:, :-1]).cumprod(dim=1).sum(dim=1)
    rows = torch.arange(candidates.numel()).view_as(candidates)
    predicts.copy_(target_predict.flatten())
    accept_index.copy_(rows.where(torch.arange(rows.shape[1]) <= accepted[:, None], -1))
    accept_token_num.copy_(accepted)
    return predicts, accept_index, accept_token_num


def accept_samples(uniform_samples: Tensor, target_probs: Tensor, **chains: Tensor) -> None:
    """Every token is drawn from the target's distribution, so the draft changes only how many a step yields.

    uniform_samples: [requests, width] in [0, 1); target_probs: [requests, width, vocabulary].
    """
    totals = target_probs.cumsum(dim=-1, dtype=torch.float64)
    drawn = torch.searchsorted(totals, uniform_samples[..., None] * totals[..., -1:], right=True)
    accept_matches(target_predict=drawn[..., 0], **chains)


def keep_top_k(probabilities: Tensor, top_ks: Tensor) -> Tensor:
    """probabilities: [tokens, vocabulary]; top_ks: [tokens]. Renormalised, as SGLang's kernel leaves them."""
    ordered, order = probabilities.sort(descending=True)
    return _renormalised(ordered * (torch.arange(ordered.shape[1]) < top_ks[:, None]), order)


def keep_top_p(probabilities: Tensor, top_ps: Tensor) -> Tensor:
    ordered, order = probabilities.sort(descending=True)
    return _renormalised(ordered * (ordered.cumsum(dim=1) - ordered <= top_ps[:, None]), order)


def last_accepted(tokens: Tensor, counts: Tensor, last: Tensor, *_: int) -> None:
    """tokens: [requests, width], of which the first `counts` were accepted."""
    last.copy_(tokens[torch.arange(len(tokens)), counts - 1])


def _renormalised(kept: Tensor, order: Tensor) -> Tensor:
    return torch.empty_like(kept).scatter_(1, order, kept / kept.sum(dim=1, keepdim=True))
