"""The balancer's kernels in Triton. `kernels/balance.py` describes them, and `planning/local_split.py` the split.

Sizes that change with the batch or the layer are not specialised on, so that no batch has to wait for the compiler.
"""

import torch
import triton
import triton.language as tl

from sglang_ep.kernels.balance import LayerTables, Source, Tokens
from sglang_ep.planning.dispatch import local_split

_ROUNDS, _UNITS = tl.constexpr(local_split.ROUNDS), tl.constexpr(local_split.UNITS)
_SHARE_UNITS = tl.constexpr(local_split.SHARE_UNITS)
_PARTS, _NEARER = tl.constexpr(local_split.PARTS), tl.constexpr(local_split.NEARER)

_LOOK_UP_ROUTES = 128
# Each of the split's programs reads the counts of all. This many fit on an H100 at once.
_MOST_PROGRAMS = 128
# What one thread keeps of a two-dimensional block, in registers.
_VALUES_A_THREAD = 32
_VARYING = ["routes", "stride", "first_counted", "source", "span", "programs"]
_BY_LAYER = ["turns", "bins", "replicas", "counts", "ids", "live", "counted"]


def look_up(ids: torch.Tensor, tables: LayerTables, tokens: Tokens, source: Source) -> torch.Tensor:
    """One launch."""
    rows, (experts, turns) = ids.new_empty(ids.shape), tables.turns.shape
    _look_up[(triton.cdiv(ids.numel(), _LOOK_UP_ROUTES),)](
        *(ids, rows, ids.numel(), ids.stride(0), *tokens, tables.turns, tables.counts, max(source.rank, 0)),
        *(ids.shape[1], experts, turns, _LOOK_UP_ROUTES),
    )
    return rows


def split(ids: torch.Tensor, tables: LayerTables, tokens: Tokens, source: Source) -> torch.Tensor:
    """Two launches. In the first, each program counts a span of the routes.

    In the second, each works out the same split from all those counts, and applies it to its span. So no program
    waits for another, and no memory outlives the call, as two batches in flight require.
    """
    (shared, ranks), (experts, turns), routes = tables.replicas.shape, tables.turns.shape, ids.numel()
    height, width = triton.next_power_of_2(shared), triton.next_power_of_2(ranks)
    warps = min(max(height * width // (8 * _VALUES_A_THREAD), 4), 16)
    chunk = min(warps * 32 * _VALUES_A_THREAD // max(height, width), 256)
    span = max(triton.cdiv(routes, chunk * _MOST_PROGRAMS), 1) * chunk
    programs = triton.cdiv(routes, span)
    rows = ids.new_empty(ids.shape)
    partial = torch.empty((programs, height + width), dtype=torch.int32, device=ids.device)
    batch, sizes = (ids, rows, routes, ids.stride(0), span, partial), (ids.shape[1], experts, shared, height, width)
    _count[(programs,)](*batch, tokens.live, tables.bins, *sizes, chunk, num_warps=warps)
    _split[(programs,)](
        *(*batch, programs, *tokens, *tables, source.rank, *sizes, chunk),
        *(ranks, source.node_size, turns, _MOST_PROGRAMS),
        num_warps=warps,
    )
    return rows


@triton.jit
def _load_ids(
    ids: tl.tensor, route: tl.tensor, routes: tl.tensor, stride: tl.tensor, live: tl.tensor, TOP_K: tl.constexpr
) -> tl.tensor:
    """-1 for padding, and past the batch's end."""
    exists = route < routes
    if live is not None:
        exists &= route // TOP_K < tl.load(live)
    return tl.load(ids + route // TOP_K * stride + route % TOP_K, exists, other=-1).to(tl.int32)


@triton.jit
def _add_counts(
    counts: tl.tensor, row: tl.tensor, routed: tl.tensor, token: tl.tensor, first_counted: tl.tensor, counted: tl.tensor
) -> None:
    if counted is not None:
        routed &= (token >= first_counted) & (token < first_counted + tl.load(counted))
    tl.atomic_add(counts + row, 1, routed, sem="relaxed")


@triton.jit(do_not_specialize=_VARYING, do_not_specialize_on_alignment=_BY_LAYER)
def _look_up(
    ids: tl.tensor, rows: tl.tensor, routes: tl.tensor, stride: tl.tensor,
    live: tl.tensor, first_counted: tl.tensor, counted: tl.tensor,
    turns: tl.tensor, counts: tl.tensor, source: tl.tensor,
    TOP_K: tl.constexpr, EXPERTS: tl.constexpr, TURNS: tl.constexpr, ROUTES: tl.constexpr,
) -> None:  # fmt: skip
    route = tl.program_id(0) * ROUTES + tl.arange(0, ROUTES)
    expert = _load_ids(ids, route, routes, stride, live, TOP_K)
    routed = (expert >= 0) & (expert < EXPERTS)
    row = tl.load(turns + expert * TURNS + (route // TOP_K + source) % TURNS, routed, other=0)
    tl.store(rows + route, tl.where(routed, row, expert), route < routes)
    _add_counts(counts, row, routed, route // TOP_K, first_counted, counted)


@triton.jit(do_not_specialize=_VARYING, do_not_specialize_on_alignment=_BY_LAYER)
def _count(
    ids: tl.tensor, rows: tl.tensor, routes: tl.tensor, stride: tl.tensor, span: tl.tensor, partial: tl.tensor,
    live: tl.tensor, bins: tl.tensor,
    TOP_K: tl.constexpr, EXPERTS: tl.constexpr, SHARED: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Leaves in `rows`, for now, how many routes of the span went to each route's expert before it."""
    program, index, rank = tl.program_id(0), tl.arange(0, HEIGHT), tl.arange(0, WIDTH)
    by_expert, by_rank = tl.zeros((HEIGHT,), tl.int32), tl.zeros((WIDTH,), tl.int32)
    for start in range(program * span, program * span + span, CHUNK):
        route = start + tl.arange(0, CHUNK)
        expert = _load_ids(ids, route, routes, stride, live, TOP_K)
        own = tl.load(bins + expert, (expert >= 0) & (expert < EXPERTS), other=-1)[:, None]
        chosen = ((own == index[None, :]) & (own < SHARED)).to(tl.int32)
        earlier = tl.sum(chosen * (tl.cumsum(chosen, axis=0) - 1 + by_expert[None, :]), axis=1)
        tl.store(rows + route, earlier, route < routes)
        by_expert += tl.sum(chosen, axis=0)
        by_rank += tl.sum((own - SHARED == rank[None, :]).to(tl.int32), axis=0)
    tl.store(partial + program * (HEIGHT + WIDTH) + index, by_expert)
    tl.store(partial + program * (HEIGHT + WIDTH) + HEIGHT + rank, by_rank)


@triton.jit(do_not_specialize=_VARYING, do_not_specialize_on_alignment=_BY_LAYER)
def _split(
    ids: tl.tensor, rows: tl.tensor, routes: tl.tensor, stride: tl.tensor, span: tl.tensor, partial: tl.tensor,
    programs: tl.tensor, live: tl.tensor, first_counted: tl.tensor, counted: tl.tensor,
    turns: tl.tensor, bins: tl.tensor, replicas: tl.tensor, counts: tl.tensor, source: tl.tensor,
    TOP_K: tl.constexpr, EXPERTS: tl.constexpr, SHARED: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr,
    RANKS: tl.constexpr, NODE_SIZE: tl.constexpr, TURNS: tl.constexpr, PROGRAMS: tl.constexpr,
) -> None:  # fmt: skip
    program, index, rank = tl.program_id(0), tl.arange(0, HEIGHT), tl.arange(0, WIDTH)
    other = tl.arange(0, PROGRAMS)[:, None]
    each = tl.load(partial + other * (HEIGHT + WIDTH) + index[None, :], other < programs, other=0)
    by_expert, before = tl.sum(each, axis=0), tl.sum(tl.where(other < program, each, 0), axis=0)
    fixed = tl.sum(tl.load(partial + other * (HEIGHT + WIDTH) + HEIGHT + rank[None, :], other < programs, other=0), 0)
    exists = (index[:, None] < SHARED) & (rank[None, :] < RANKS)
    holds = tl.load(replicas + index[:, None] * RANKS + rank[None, :], exists, other=-1) >= 0

    shares = _share_out(by_expert, fixed, holds, RANKS)
    quotas = _round(by_expert, shares, holds, index[:, None], rank[None, :], source, RANKS, NODE_SIZE)
    # Where each rank's part of an expert's routes ends, counted from the start of this span.
    ends = tl.cumsum(quotas, axis=1) - before[:, None]

    for start in range(program * span, program * span + span, CHUNK):
        route = start + tl.arange(0, CHUNK)
        expert = _load_ids(ids, route, routes, stride, live, TOP_K)
        routed = (expert >= 0) & (expert < EXPERTS)
        own = tl.load(bins + expert, routed, other=SHARED)
        is_shared = own < SHARED
        earlier = tl.load(rows + route, is_shared, other=0).to(tl.int32)
        own_ends = tl.gather(ends, tl.broadcast_to(tl.where(is_shared, own, 0)[:, None], (CHUNK, WIDTH)), 0)
        target = tl.sum((own_ends <= earlier[:, None]).to(tl.int32), axis=1)
        row = tl.load(tl.where(is_shared, replicas + own * RANKS + target, turns + expert * TURNS), routed, other=0)
        # Several threads may read one entry of `rows`, and all must have done so before it is overwritten.
        tl.debug_barrier()
        tl.store(rows + route, tl.where(routed, row, expert), route < routes)
        _add_counts(counts, row, routed, route // TOP_K, first_counted, counted)


@triton.jit
def _share_out(routes: tl.tensor, fixed: tl.tensor, holds: tl.tensor, RANKS: tl.constexpr) -> tl.tensor:
    """`local_split.share_out`, up to its rounding. Triton's plain division and square root are not exact."""
    unit = tl.div_rn(_UNITS * 1.0, tl.maximum(tl.sum(routes) + tl.sum(fixed), 1).to(tl.float32))
    fixed_units, units = (fixed.to(tl.float32) * unit).to(tl.int32), routes.to(tl.float32) * unit
    mean = tl.full(fixed.shape, _UNITS // RANKS, tl.float32)
    shares, weights = tl.zeros(holds.shape, tl.int32), tl.full(fixed.shape, 1, tl.float32)
    for _ in range(_ROUNDS + 1):
        weighted = tl.where(holds, (shares + 1).to(tl.float32) * weights[None, :], 0.0)
        highest = tl.maximum(tl.max(weighted, axis=1), 2.0**-100)
        shares = (weighted * tl.div_rn(tl.full(units.shape, _SHARE_UNITS, tl.float32), highest)[:, None]).to(tl.int32)
        scale = tl.div_rn(units, tl.maximum(tl.sum(shares, axis=1), 1).to(tl.float32))
        shares = (shares.to(tl.float32) * scale[:, None]).to(tl.int32)
        ratio = tl.minimum(tl.div_rn(mean, (fixed_units + tl.sum(shares, axis=0) + 1).to(tl.float32)), 2.0)
        weights = ratio * ratio * tl.sqrt_rn(ratio * weights)
    return shares


@triton.jit
def _round(
    routes: tl.tensor, shares: tl.tensor, holds: tl.tensor, index: tl.tensor, rank: tl.tensor, source: tl.tensor,
    RANKS: tl.constexpr, NODE_SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The rounding of `local_split.share_out`, for all the experts at once."""
    shares += holds.to(tl.int32)
    parts = shares.to(tl.int64) * routes[:, None] * _PARTS // tl.maximum(tl.sum(shares, axis=1), 1)[:, None]
    nearness = (rank == source).to(tl.int32) + ((source >= 0) & (rank // NODE_SIZE == source // NODE_SIZE)).to(tl.int32)
    claims = ((parts % _PARTS).to(tl.int32) + _NEARER * nearness) * RANKS + (rank + index + source + 1) % RANKS
    claims, quotas = tl.where(holds, claims, -1), (parts // _PARTS).to(tl.int32)
    left = routes - tl.sum(quotas, axis=1)
    for given in range(tl.max(left)):
        wins = (claims == tl.max(claims, axis=1)[:, None]) & (left > given)[:, None]
        quotas += wins.to(tl.int32)
        claims = tl.where(wins, -1, claims)
    return quotas
