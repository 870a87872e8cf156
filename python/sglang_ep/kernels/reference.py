"""The dispatch kernels in plain torch: what the Triton ones must equal, and what runs on tensors in host memory."""

import torch

from sglang_ep.kernels.counted import BLOCK, Counted, blocks_of


def count_routes(ids: torch.Tensor, size: int) -> Counted:
    """ids: [tokens, top_k]."""
    flat, blocks = ids.reshape(-1).long(), blocks_of(ids)
    bins = torch.where(flat == -1, size + 1, torch.where((flat < 0) | (flat >= size), size, flat))
    keys = bins * blocks + torch.arange(len(flat), device=ids.device) // BLOCK
    counts = torch.bincount(keys, minlength=(size + 2) * blocks)
    earlier = keys.argsort(stable=True).argsort() - (counts.cumsum(0) - counts)[keys]
    running = counts.view(-1, blocks)[: size + 1].cumsum(1, dtype=torch.int32)
    return Counted(ids.contiguous(), running, earlier.int().view(ids.shape))


def assign_routes(counted: Counted, starts: torch.Tensor, ends: torch.Tensor, addresses: torch.Tensor) -> torch.Tensor:
    """Line the routes up, each id's from its start, and cut the line into runs that each go to one address.

    starts: [size]; ends, addresses: [runs]. Returns int64 [tokens, top_k], -1 for a dead route.
    """
    places = _places(counted, starts)
    runs = torch.searchsorted(ends, places, right=True)
    return torch.nn.functional.pad(addresses, (0, 1), value=-1)[torch.where(places < 0, -1, runs)].long()


def first_visits(addresses: torch.Tensor, rows: int) -> torch.Tensor:
    """addresses: [tokens, top_k] `rank * rows + row`. Returns each route's rank, or -1 if an earlier one goes there."""
    ranks = addresses.div(rows, rounding_mode="floor")
    repeated = (ranks[:, :, None] == ranks[:, None, :]).tril(-1).any(dim=2)
    return ranks.masked_fill(repeated, -1).int()


def gather_rows(
    counted: Counted,
    starts: torch.Tensor,
    hidden: torch.Tensor,
    grouped: torch.Tensor,
    scales: torch.Tensor | None = None,
    grouped_scales: torch.Tensor | None = None,
) -> torch.Tensor:
    """Copy each token, and its scales, to one row of `grouped` for each live route. Other rows are left as they are.

    starts: [size] each id's first row. hidden: [tokens, hidden]; scales: [tokens, n], of any strides.
    Returns int32 [tokens, top_k] each route's row, -1 for a dead one.
    """
    places = _places(counted, starts)
    tokens, choices = torch.nonzero(places >= 0, as_tuple=True)
    rows = places[tokens, choices]
    # As bytes, since torch cannot index FP8.
    grouped.view(torch.uint8)[rows] = hidden.view(torch.uint8)[tokens]
    if scales is not None and grouped_scales is not None:
        grouped_scales[rows] = scales[tokens]
    return places


def weighted_sum(values: torch.Tensor, places: torch.Tensor, weights: torch.Tensor | None = None) -> torch.Tensor:
    """values: [rows, hidden]; places, weights: [tokens, top_k]. Returns [tokens, hidden], summed in float32."""
    tokens, choices = torch.nonzero(places >= 0, as_tuple=True)
    terms = values[places[tokens, choices]].float()
    if weights is not None:
        terms *= weights[tokens, choices, None]
    return terms.new_zeros((len(places), values.shape[1])).index_add_(0, tokens, terms).to(values.dtype)


def look_up(slots: torch.Tensor, table: torch.Tensor, counts: torch.Tensor, salt: int) -> torch.Tensor:
    """Send each route to the replica that the table has for its token, and add it to its expert's count.

    slots: [tokens, top_k]. table: int32 [slots, turns + 1] a replica for each turn, then the logical expert.
    counts: int32 [experts]. salt: the first token's turn. Returns int64 [tokens, top_k].
    """
    live = (slots >= 0) & (slots < len(table))
    rows = slots.long() * live
    turns = (torch.arange(len(slots), device=slots.device)[:, None] + salt) % (table.shape[1] - 1)
    counts.index_add_(0, table[rows, -1].view(-1), live.int().view(-1))
    return torch.where(live, table[rows, turns], slots).long()


def _places(counted: Counted, starts: torch.Tensor) -> torch.Tensor:
    ids, running, earlier = counted
    live = (ids >= 0) & (ids < counted.size)
    blocks = torch.arange(ids.numel(), device=ids.device).view(ids.shape) // BLOCK
    before = torch.nn.functional.pad(running, (1, 0))[ids * live, blocks]
    return torch.where(live, starts[ids * live] + before + earlier, -1).int()
