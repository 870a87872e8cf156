"""Each dispatch kernel on hard inputs, with a given implementation: the reference, or Triton's on any device."""

import torch

from sglang_ep.kernels import reference
from sglang_ep.kernels.dispatch import kernels_for

KERNELS = ("count_routes", "assign_routes", "first_visits", "gather_rows", "weighted_sum", "look_up")
# tokens, top_k, ids, the share of dead routes, and the width of a token
SHAPES = {
    "empty": (0, 8, 5, 0.0, 16),
    "one route": (1, 1, 1, 0.0, 1),
    "odd sizes": (7, 3, 13, 0.3, 2051),
    "all dead": (5, 6, 9, 1.0, 24),
    "several blocks": (61, 9, 30, 0.2, 40),
}


def draw(shape, device, dtype=torch.int32):
    tokens, top_k, size, dead, _ = shape
    torch.manual_seed(0)
    ids = torch.randint(size, (tokens, top_k), dtype=dtype)
    return ids.masked_fill(torch.rand(tokens, top_k) < dead, -1).to(device)


def starts_for(ids, size, gap=0):
    counts = torch.bincount(ids[ids >= 0].long(), minlength=size) + gap
    return (counts.cumsum(0) - counts).int(), int(counts.sum())


def count_routes(kernels, shape, device):
    ids, size = draw(shape, device), shape[2]
    out_of_range = torch.cat([ids, ids.new_full((1, shape[1]), size), ids.new_full((1, shape[1]), -2)]).long()
    return [*kernels.count_routes(ids, size), *kernels.count_routes(out_of_range.T.contiguous().T, size)]


def assign_routes(kernels, shape, device):
    ids, results = draw(shape, device), []
    starts, total = starts_for(ids, shape[2])
    for runs in (1, 2, 5, 16) if total else (0,):
        ends = torch.randint(total + 1, (runs,)).sort().values.int()
        ends[-1:] = total
        addresses = torch.randperm(100)[:runs].int()
        counted = kernels.count_routes(ids, shape[2])
        results.append(kernels.assign_routes(counted, starts, ends.to(device), addresses.to(device)))
    return results


def first_visits(kernels, shape, device):
    return [kernels.first_visits(draw(shape, device, torch.int64), rows) for rows in (1, 4)]


def gather_rows(kernels, shape, device):
    ids, (tokens, _, size, _, width), results = draw(shape, device, torch.int64), shape, []
    starts, total = starts_for(ids, size, gap=1)
    counted, hidden = kernels.count_routes(ids, size), torch.randn(tokens, width).to(device)
    by_row, by_column = torch.rand(tokens, 3).to(device), torch.randint(99, (5, tokens), dtype=torch.int32).to(device).T
    for dtype, scales, grouped_scales in (
        (torch.bfloat16, None, None),
        (torch.float8_e4m3fn, by_row, by_row.new_zeros(total, 3)),
        (torch.float8_e4m3fn, by_column, by_column.new_zeros(5, total).T),
    ):
        grouped = hidden.new_zeros(total, width).to(dtype)
        places = kernels.gather_rows(counted, starts, hidden.to(dtype), grouped, scales, grouped_scales)
        results += [places, grouped.view(torch.uint8), grouped_scales]
    return results


def weighted_sum(kernels, shape, device):
    places, (tokens, top_k, rows, _, width) = draw(shape, device), shape
    values, weights = torch.randn(rows + 1, width).to(device), torch.rand(tokens, top_k).to(device)
    # Neither a dead route's weight, nor a row that it might wrap round to, may reach the sum.
    values[-1], weights[places < 0] = torch.nan, torch.nan
    return [
        kernels.weighted_sum(values.to(dtype), places, w)
        for dtype in (torch.float32, torch.bfloat16)
        for w in (weights, None)
    ]


def look_up(kernels, shape, device):
    slots, size = draw(shape, device), shape[2]
    table = torch.randint(size, (size, 17), dtype=torch.int32).to(device)
    counts = torch.ones(size, dtype=torch.int32, device=device)
    return [kernels.look_up(slots, table, counts, salt) for salt in (0, 1, 21)] + [counts]


def run_all(device):
    """{(kernel, shape): (Triton's results, the reference's)}"""
    triton = kernels_for(torch.device(device))
    assert triton is not reference
    return {
        (name, label): (globals()[name](triton, shape, device), globals()[name](reference, shape, "cpu"))
        for name in KERNELS
        for label, shape in SHAPES.items()
    }


def long_sum(device):
    """256 and then eight ones: in BF16 each one alone would be rounded away."""
    values = torch.tensor([[256.0], [1.0]], dtype=torch.bfloat16, device=device)
    places = torch.tensor([[0, *[1] * 8]], dtype=torch.int32, device=device)
    return kernels_for(torch.device(device)).weighted_sum(values, places).item()
