"""The local split in Triton. `planning/dispatch/local_split.py` describes it."""

import triton
import triton.language as tl

from sglang_ep.kernels.triton.tokens import is_routed, kernel, load_experts, record
from sglang_ep.planning.dispatch import joint_choice, local_split

_ROUNDS, _UNITS = tl.constexpr(local_split.ROUNDS), tl.constexpr(local_split.UNITS)
_SHARE_UNITS = tl.constexpr(local_split.SHARE_UNITS)
_PARTS, _NEARER = tl.constexpr(local_split.PARTS), tl.constexpr(local_split.NEARER)
_RECORDED_AT_ONCE, _PAUSED = tl.constexpr(128), tl.constexpr(joint_choice.PAUSED)


@triton.jit
def _load_ids(
    ids: tl.tensor, route: tl.tensor, end: tl.tensor, stride: tl.tensor, live: tl.tensor, TOP_K: tl.constexpr
) -> tl.tensor:
    """Load some routes' expert ids, with -1 for padding and from the route `end` on."""
    exists = route < end
    if live is not None:
        exists &= route // TOP_K < tl.load(live)
    return tl.load(ids + route // TOP_K * stride + route % TOP_K, exists, other=-1).to(tl.int32)


@kernel
def count_routes(
    ids: tl.tensor, tokens: tl.tensor, stride: tl.tensor, live: tl.tensor, rows: tl.tensor, bins: tl.tensor,
    span: tl.tensor, partial: tl.tensor,
    SIZES: tl.constexpr, SHARED: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Leaves in `rows`, for now, how many routes of the span went to each route's expert before it."""
    program, index, rank = tl.program_id(0), tl.arange(0, HEIGHT), tl.arange(0, WIDTH)
    by_expert, by_rank = tl.zeros((HEIGHT,), tl.int32), tl.zeros((WIDTH,), tl.int32)
    end = tl.minimum(program * span + span, tokens) * SIZES.top_k
    for start in range(program * span * SIZES.top_k, end, CHUNK):
        route = start + tl.arange(0, CHUNK)
        expert = _load_ids(ids, route, end, stride, live, SIZES.top_k)
        own = tl.load(bins + expert, is_routed(expert, SIZES), other=-1)[:, None]
        chosen = ((own == index[None, :]) & (own < SHARED)).to(tl.int32)
        earlier = tl.sum(chosen * (tl.cumsum(chosen, axis=0) - 1 + by_expert[None, :]), axis=1)
        tl.store(rows + route, earlier, route < end)
        by_expert += tl.sum(chosen, axis=0)
        by_rank += tl.sum((own - SHARED == rank[None, :]).to(tl.int32), axis=0)
    tl.store(partial + program * (HEIGHT + WIDTH) + index, by_expert)
    tl.store(partial + program * (HEIGHT + WIDTH) + HEIGHT + rank, by_rank)


@kernel
def split_routes(
    ids: tl.tensor, tokens: tl.tensor, stride: tl.tensor, live: tl.tensor, first_counted: tl.tensor,
    counted: tl.tensor, source: tl.tensor, rows: tl.tensor, with_shared: tl.tensor,
    state: tl.tensor, plain: tl.tensor, counts: tl.tensor, traffic: tl.tensor, sample: tl.tensor, step: tl.tensor,
    turns: tl.tensor, bins: tl.tensor, replicas: tl.tensor, shares: tl.tensor, span: tl.tensor, partial: tl.tensor,
    programs: tl.tensor, SIZES: tl.constexpr, SHARED: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    CHUNK: tl.constexpr, PROGRAMS: tl.constexpr,
) -> None:  # fmt: skip
    RANKS: tl.constexpr = SIZES.ranks
    program, index, rank = tl.program_id(0), tl.arange(0, HEIGHT), tl.arange(0, WIDTH)
    other = tl.arange(0, PROGRAMS)[:, None]
    each = tl.load(partial + other * (HEIGHT + WIDTH) + index[None, :], other < programs, other=0)
    by_expert, before = tl.sum(each, axis=0), tl.sum(tl.where(other < program, each, 0), axis=0)
    fixed = tl.sum(tl.load(partial + other * (HEIGHT + WIDTH) + HEIGHT + rank[None, :], other < programs, other=0), 0)
    exists = (index[:, None] < SHARED) & (rank[None, :] < RANKS)
    holds = tl.load(replicas + index[:, None] * RANKS + rank[None, :], exists, other=-1) >= 0

    paused = tl.load(state) == _PAUSED
    parts = _share_out(by_expert, fixed, holds, tl.load(shares + rank, rank < RANKS, other=1), paused, RANKS)
    quotas = _round(by_expert, parts, holds, index[:, None], rank[None, :], source, RANKS, SIZES.node_size)
    # Where each rank's part of an expert's routes ends, counted from the start of this span.
    ends = tl.cumsum(quotas, axis=1) - before[:, None]

    last = tl.minimum(program * span + span, tokens)
    for start in range(program * span * SIZES.top_k, last * SIZES.top_k, CHUNK):
        route = start + tl.arange(0, CHUNK)
        expert = _load_ids(ids, route, last * SIZES.top_k, stride, live, SIZES.top_k)
        routed = is_routed(expert, SIZES)
        own = tl.load(bins + expert, routed, other=SHARED)
        is_shared = own < SHARED
        earlier = tl.load(rows + route, is_shared, other=0).to(tl.int32)
        own_ends = tl.gather(ends, tl.broadcast_to(tl.where(is_shared, own, 0)[:, None], (CHUNK, WIDTH)), 0)
        target = tl.sum((own_ends <= earlier[:, None]).to(tl.int32), axis=1)
        turn = tl.where(paused, (route // SIZES.top_k + tl.maximum(source, 0)) % SIZES.turns, 0)
        entry = tl.where(is_shared, replicas + own * RANKS + target, turns + expert * SIZES.turns + turn)
        row = tl.load(entry, routed, other=0)
        # Several threads may read one entry of `rows`, and all must have done so before it is overwritten.
        tl.debug_barrier()
        tl.store(rows + route, tl.where(routed, row, expert), route < last * SIZES.top_k)

    # A token's routes were with several threads.
    tl.debug_barrier()
    for start in range(program * span, last, _RECORDED_AT_ONCE):
        token = start + tl.arange(0, _RECORDED_AT_ONCE)
        experts = load_experts(ids, token, token < last, stride, live, SIZES)
        chosen = load_experts(rows, token, token < last, SIZES.top_k, None, SIZES)
        record(
            token, experts, chosen, token, tl.maximum(source, 0), first_counted, counted,
            state, plain, counts, traffic, sample, step, SIZES,
        )  # fmt: skip


@triton.jit
def _share_out(
    routes: tl.tensor, fixed: tl.tensor, holds: tl.tensor, by_rank: tl.tensor, paused: tl.tensor, RANKS: tl.constexpr
) -> tl.tensor:
    """`local_split.share_out`, up to its rounding. Triton's plain division and square root are not exact."""
    unit = tl.div_rn(_UNITS * 1.0, tl.maximum(tl.sum(routes) + tl.sum(fixed), 1).to(tl.float32))
    fixed_units, units = (fixed.to(tl.float32) * unit).to(tl.int32), routes.to(tl.float32) * unit
    mean = tl.full(fixed.shape, _UNITS // RANKS, tl.float32) * by_rank
    shares, weights = tl.zeros(holds.shape, tl.int32), tl.full(fixed.shape, 1, tl.float32)
    for _ in range(tl.where(paused, 0, _ROUNDS + 1)):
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
