"""Count routes, and give each its rank and row.

Sizes that change with the batch are not specialised on, so that no batch has to wait for the compiler.
"""

import torch
import triton
import triton.language as tl

from sglang_ep.kernels.counted import BLOCK, Counted, blocks_of

_TOKENS = 32


def count_routes(ids: torch.Tensor, size: int) -> Counted:
    ids, blocks = ids.contiguous(), blocks_of(ids)
    counts = torch.empty((size + 1, blocks), dtype=torch.int32, device=ids.device)
    earlier = torch.empty_like(ids, dtype=torch.int32)
    _count[(blocks,)](ids, counts, earlier, ids.numel(), blocks, size, triton.next_power_of_2(size + 2), BLOCK)
    return Counted(ids, counts.cumsum_(1), earlier)


def assign_routes(counted: Counted, starts: torch.Tensor, ends: torch.Tensor, addresses: torch.Tensor) -> torch.Tensor:
    out, blocks = torch.empty_like(counted.ids, dtype=torch.int64), blocks_of(counted.ids)
    _assign[(blocks,)](*counted, starts, ends, addresses, out, out.numel(), blocks, len(ends), counted.size, BLOCK)
    return out


def first_visits(addresses: torch.Tensor, rows: int) -> torch.Tensor:
    (tokens, top_k), addresses = addresses.shape, addresses.contiguous()
    out = torch.empty_like(addresses, dtype=torch.int32)
    grid = (triton.cdiv(tokens, _TOKENS),)
    _first_visits[grid](addresses, out, tokens, rows, top_k, triton.next_power_of_2(top_k), _TOKENS)
    return out


@triton.jit
def places_of(
    ids: tl.tensor,
    running: tl.tensor,
    earlier: tl.tensor,
    starts: tl.tensor,
    route: tl.tensor,
    exists: tl.tensor,
    blocks: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Each route's place in line, or -1."""
    own = tl.load(ids + route, exists, other=-1)
    live = (own >= 0) & (own < SIZE)
    block = route // BLOCK
    before = tl.load(running + own * blocks + block - 1, live & (block > 0), other=0)
    return tl.where(live, tl.load(starts + own, live, other=0) + before + tl.load(earlier + route, live, other=0), -1)


@triton.jit
def _bins(ids: tl.tensor, route: tl.tensor, routes: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    own = tl.load(ids + route, route < routes, other=-1)
    return tl.where(own == -1, SIZE + 1, tl.where((own < 0) | (own >= SIZE), SIZE, own)).to(tl.int32)


@triton.jit(do_not_specialize=["routes", "blocks"])
def _count(
    ids: tl.tensor,
    counts: tl.tensor,
    earlier: tl.tensor,
    routes: tl.tensor,
    blocks: tl.tensor,
    SIZE: tl.constexpr,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    block = tl.program_id(0)
    route = block * BLOCK + tl.arange(0, BLOCK)
    bins = _bins(ids, route, routes, SIZE)
    each = tl.arange(0, BINS)
    tl.store(counts + each * blocks + block, tl.histogram(bins, BINS), each <= SIZE)
    # A few at a time: all pairs at once would not fit in the registers.
    before = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, BLOCK, 32):
        other = block * BLOCK + start + tl.arange(0, 32)
        same = (_bins(ids, other, routes, SIZE)[:, None] == bins[None, :]) & (other[:, None] < route[None, :])
        before += tl.sum(same.to(tl.int32), axis=0)
    tl.store(earlier + route, before, route < routes)


@triton.jit(
    do_not_specialize=["routes", "blocks", "runs"], do_not_specialize_on_alignment=["starts", "ends", "addresses"]
)
def _assign(
    ids: tl.tensor,
    running: tl.tensor,
    earlier: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    addresses: tl.tensor,
    out: tl.tensor,
    routes: tl.tensor,
    blocks: tl.tensor,
    runs: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    route = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    place = places_of(ids, running, earlier, starts, route, route < routes, blocks, SIZE, BLOCK)
    # Bisect for the first run that ends after the place.
    run, span = tl.zeros((BLOCK,), tl.int32), runs
    while span > 0:
        step = (span + 1) // 2
        probe = run + step - 1
        run += tl.where(tl.load(ends + probe, probe < runs, other=2**31 - 1) <= place, step, 0)
        span -= step
    tl.store(out + route, tl.load(addresses + run, (place >= 0) & (run < runs), other=-1), route < routes)


@triton.jit(do_not_specialize=["tokens"])
def _first_visits(
    addresses: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    ROWS: tl.constexpr,
    TOP_K: tl.constexpr,
    CHOICES: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    token, choice = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.arange(0, CHOICES)
    route = token[:, None] * TOP_K + choice[None, :]
    exists = (token[:, None] < tokens) & (choice[None, :] < TOP_K)
    address = tl.load(addresses + route, exists, other=-1).to(tl.int32)
    rank = tl.where(address >= 0, address // ROWS, -1)
    repeats = (rank[:, :, None] == rank[:, None, :]) & (choice[None, None, :] < choice[None, :, None])
    tl.store(out + route, tl.where(tl.max(repeats.to(tl.int32), axis=2) > 0, -1, rank), exists)
