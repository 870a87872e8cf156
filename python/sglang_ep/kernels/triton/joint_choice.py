"""The joint choice in Triton. `planning/dispatch/joint_choice.py` describes it.

A program keeps its tokens' offers in registers, so that a round reads only the prices. No work grows with the number
of replicas.
"""

# Triton builds a tuple by adding to an empty one, and takes no annotation for that.
# mypy: disable-error-code="assignment, attr-defined, misc, var-annotated"

import triton
import triton.language as tl

from sglang_ep.kernels.triton.tokens import has_route, is_routed, kernel, load_experts, record, row_in_turn, store_rows
from sglang_ep.planning.dispatch import joint_choice as twin

_OFFERED, _OFFERS, _ROUNDS, _SPAN = map(tl.constexpr, (twin.OFFERED, twin.OFFERS, twin.ROUNDS, twin.SPAN))
_ROUTE, _LOWEST, _HIGHEST = map(tl.constexpr, (twin.ROUTE, twin.LOWEST_PRICE, twin.HIGHEST_PRICE))
_RANK_STEP, _LARGEST_RANK_STEP = map(tl.constexpr, (twin.RANK_STEP, twin.LARGEST_RANK_STEP))
_GROWTH, _LINK_STEP, _PAUSED, _REPLICAS = map(tl.constexpr, (twin.GROWTH, twin.LINK_STEP, twin.PAUSED, twin.REPLICAS))
_MIX0, _MIX1, _MIX2, _MIX3 = map(tl.constexpr, twin.MIX)
# The programs whose first totals are read at once.
_PROGRAMS_A_LOAD = tl.constexpr(16)


@kernel
def choose_jointly(
    ids: tl.tensor, tokens: tl.tensor, stride: tl.tensor, live: tl.tensor, first_counted: tl.tensor,
    counted: tl.tensor, source: tl.tensor, rows: tl.tensor, with_shared: tl.tensor,
    state: tl.tensor, plain: tl.tensor, counts: tl.tensor, traffic: tl.tensor, sample: tl.tensor, step: tl.tensor,
    turns: tl.tensor, offers: tl.tensor, shares: tl.tensor, scratch: tl.tensor, programs: tl.tensor,
    last_round: tl.tensor, SIZES: tl.constexpr, LANES: tl.constexpr, BINS: tl.constexpr,
) -> None:  # fmt: skip
    """Run the rounds up to `last_round`, but for round 0 if an earlier launch has. LANES: at least the ranks.

    The bins count each rank's routes, each unit's arriving tokens, the sums of both, and the routes with a choice.
    scratch: int16 [programs, 4, BINS] each program's first totals, its latest, and in int32 its ranks' prices.
    """
    UNITS: tl.constexpr = SIZES.ranks // SIZES.unit
    program, lane, rank = tl.program_id(0), tl.arange(0, _SPAN), tl.arange(0, LANES)
    token, first_at = program + programs * lane, scratch + program * 4 * BINS
    prices_at, is_rank = (first_at + 2 * BINS).to(tl.pointer_type(tl.int32)), rank < SIZES.ranks
    rank, whole = tl.where(is_rank, rank, 0), rank * 0 + SIZES.ranks + UNITS
    bins = rank, rank // SIZES.unit + SIZES.ranks, whole, whole + 1, whole + 2
    experts = load_experts(ids, token, token < tokens, stride, live, SIZES)
    routed, layer_state, crossing = has_route(experts, SIZES), tl.load(state), tl.load(state + 2)
    paused, share = layer_state == _PAUSED, tl.load(shares + rank)

    seed = (token + source * 65537 + 1).to(tl.uint32) * _MIX0
    seed = (seed ^ seed >> 15) * _MIX1
    seed ^= seed >> 13
    stands_in = (layer_state == _REPLICAS) & ((seed & 255).to(tl.int32) >= (tl.load(step) >> 24 & 511).to(tl.int32))
    other_source = tl.where(stands_in, (lane + source) % SIZES.ranks, source)
    offered, holders, surely_visited, choices = _load_offers(offers, experts, seed, SIZES)
    choices += routed.to(tl.int32) * SIZES.shared

    price, link_price, link_step = (
        tl.zeros_like(rank),
        tl.zeros_like(rank) + crossing,
        tl.full((), _LINK_STEP, tl.int32),
    )
    rank_step, last, other_load, other_arrivals = price, price, price, price
    rank_scale, link_scale = price.to(tl.float32), price.to(tl.float32)
    # While it is paused no round runs, and these stand.
    chosen, shared_rank = (), tl.zeros_like(token) + source
    for route in tl.static_range(SIZES.top_k):
        chosen += (row_in_turn(turns, experts[route], token, source, paused, SIZES),)
    # One program does not need an earlier launch to know the whole batch.
    resumes = (programs > 1) & (last_round > 0)
    others = _others_totals(scratch, program, tl.where(resumes, programs, 0), bins, BINS)
    for done in range(resumes.to(tl.int32), tl.where(paused, 0, last_round + 1)):
        if done > 0:
            own = ()
            for index in tl.static_range(len(bins)):
                own += (tl.load(first_at + tl.where(done > 1, BINS, 0) + bins[index]).to(tl.int32),)
            load, arrivals = own[0] * programs, own[1] * programs
            if done == 1:
                other_load, other_arrivals = others[0] + own[0] - load, others[1] + own[1] - arrivals
                routes, with_choice = others[2] + own[2], others[4] + own[4]
                rank_scale = tl.div_rn(_scale(SIZES.ranks, routes), share)
                link_scale = _scale(UNITS, others[3] + own[3])
                rank_step = tl.minimum(routes * _RANK_STEP // tl.maximum(with_choice, 1), _LARGEST_RANK_STEP)
            excess = _excess(other_load + load, rank_scale)
            rank_step = tl.where(done > 1, rank_step * tl.where(excess * last > 0, _GROWTH, 5) // 10, rank_step)
            price = tl.minimum(tl.maximum(price + (rank_step * excess >> 8), _LOWEST), _HIGHEST)
            link_price += _excess(other_arrivals + arrivals, link_scale) * link_step >> 8
            link_price = tl.minimum(tl.maximum(link_price, crossing // 4), 2 * crossing)
            last, link_step = excess, link_step * 3 // 5
        # Every thread needs every price, and then every total. The last round's have been read by now.
        tl.store(prices_at + rank, price * 65536 + link_price, is_rank)
        tl.debug_barrier()
        origin = tl.where(done == _ROUNDS, source, other_source)
        chosen, shared_rank, visited = _choose_rows(
            prices_at, experts, offered, holders, surely_visited, seed, origin, SIZES
        )
        if done < _ROUNDS:
            pairs = _add_up(experts, chosen, shared_rank, visited, origin, routed, choices, SIZES, BINS)
            pairs_at = (first_at + tl.where(done > 0, BINS, 0)).to(tl.pointer_type(tl.int32))
            tl.store(pairs_at + tl.arange(0, BINS // 2), pairs)
            tl.debug_barrier()

    if last_round > 0:
        record(
            token, experts, chosen, shared_rank, source, first_counted, counted,
            state, plain, counts, traffic, sample, step, SIZES,
        )  # fmt: skip
        store_rows(rows, with_shared, token, token < tokens, experts, chosen, shared_rank, SIZES)


@triton.jit
def _others_totals(
    scratch: tl.tensor, program: tl.tensor, programs: tl.tensor, bins: tl.tuple, BINS: tl.constexpr
) -> tl.tuple:
    """Add up the other programs' round 0, in these bins."""
    totals = ()
    for index in tl.static_range(len(bins)):
        totals += (tl.zeros_like(bins[index]),)
    for start in range(0, programs, _PROGRAMS_A_LOAD):
        added = ()
        for index in tl.static_range(len(bins)):
            total = totals[index]
            for offset in tl.static_range(_PROGRAMS_A_LOAD):
                other = start + offset
                # A load with no mask need not wait for the one before it.
                count = tl.load(scratch + tl.minimum(other, programs - 1) * 4 * BINS + bins[index])
                total += tl.where((other < programs) & (other != program), count, 0)
            added += (total,)
        totals = added
    return totals


@triton.jit
def _scale(PARTS: tl.constexpr, total: tl.tensor) -> tl.tensor:
    """Return the factor from a load to its part of the mean, in prices' units. Triton's plain `/` is not exact."""
    return tl.div_rn(tl.full(total.shape, PARTS * _ROUTE, tl.float32), tl.maximum(total, 1).to(tl.float32))


@triton.jit
def _excess(load: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum((load.to(tl.float32) * scale).to(tl.int32), 0), 2 * _ROUTE) - _ROUTE


@triton.jit
def _bit(rank: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """Return the bit that stands for a rank's unit."""
    unit = rank.to(tl.uint32) // SIZES.unit
    if SIZES.ranks // SIZES.unit > 32:
        bit = tl.full(unit.shape, 1, tl.uint64) << (unit & 63).to(tl.uint64)
    else:
        bit = tl.full(unit.shape, 1, tl.uint32) << unit
    return bit


@triton.jit
def _rank(row: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """Return a row's rank. The bits above the row's may hold a price."""
    return ((row & 0xFFFF).to(tl.uint32) // SIZES.width).to(tl.int32)


@triton.jit
def _blur(seed: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """Return a small random addition to a rank's price, in the bits above a row's."""
    return ((seed ^ rank.to(tl.uint32) * _MIX2) * _MIX3 >> 24 << 16).to(tl.int32)


@triton.jit
def _load_offers(offers: tl.tensor, experts: tl.tuple, seed: tl.tensor, SIZES: tl.constexpr) -> tl.tuple:
    """Return each route's offered rows, with their blurs; and its holders' units, or none if it has no choice.

    Also the units of the routes that have no choice, and the number of the others.
    """
    offered, holders, choices = (), (), tl.zeros_like(experts[0])
    surely_visited = tl.zeros_like(_bit(choices, SIZES))
    for route in tl.static_range(SIZES.top_k):
        routed, offer = is_routed(experts[route], SIZES), (seed >> 8).to(tl.int32) % _OFFERS
        # One offer's four rows are one 64-bit word.
        word = tl.load(offers.to(tl.pointer_type(tl.int64)) + experts[route] * _OFFERS + offer, routed, other=0)
        own, units = (), tl.zeros_like(surely_visited)
        for index in tl.static_range(_OFFERED):
            row = (word >> 16 * index & 0xFFFF).to(tl.int32)
            own += (_blur(seed, _rank(row, SIZES)) | row,)
            units |= _bit(_rank(row, SIZES), SIZES)
        has_choice = own[0] != own[1]
        offered += (own,)
        holders += (tl.where(has_choice, units, 0),)
        surely_visited |= tl.where(routed & ~has_choice, units, 0)
        choices += has_choice.to(tl.int32)
    return offered, holders, surely_visited, choices


@triton.jit
def _choose_rows(
    prices: tl.tensor, experts: tl.tuple, offered: tl.tuple, holders: tl.tuple, surely_visited: tl.tensor,
    seed: tl.tensor, origin: tl.tensor, SIZES: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Return each route's row, the shared expert's rank, and the units that are visited.

    prices: each rank's, above its link's sixteen bits.
    """
    visited = surely_visited | _bit(origin, SIZES)
    wanted, wanted_twice, chosen = tl.zeros_like(visited), tl.zeros_like(visited), ()
    for route in tl.static_range(SIZES.top_k):
        units = tl.where(holders[route] & visited == 0, holders[route], 0)
        wanted_twice, wanted = wanted_twice | wanted & units, wanted | units
    for route in tl.static_range(SIZES.top_k):
        best = tl.full(seed.shape, 2**31 - 1, tl.int32)
        for index in tl.static_range(_OFFERED):
            rank = _rank(offered[route][index], SIZES)
            both = tl.load(prices + rank)
            link = tl.where(wanted_twice & _bit(rank, SIZES) != 0, both >> 1 & 0x7FFF, both)
            link = tl.where(visited & _bit(rank, SIZES) != 0, 0, link)
            best = tl.minimum(best, offered[route][index] + (both & -65536) + link * 65536)
        visited |= _bit(_rank(best, SIZES), SIZES) & holders[route]
        chosen += (best & 0xFFFF,)

    shared_rank = origin
    if SIZES.shared:
        best = tl.full(seed.shape, 2**31 - 1, tl.int32)
        for index in tl.static_range(SIZES.top_k + 2):
            draw = (seed * ((2 * index + 3) * _MIX1 & 0x7FFFFFFF) >> 16).to(tl.int32)
            near = origin
            if index < SIZES.top_k:
                near = tl.where(is_routed(experts[index], SIZES), _rank(chosen[index], SIZES), origin)
            rank = (near.to(tl.uint32) // SIZES.unit * SIZES.unit).to(tl.int32) + (draw * SIZES.unit >> 16)
            if index > SIZES.top_k:
                rank = draw * SIZES.ranks >> 16
            both = tl.load(prices + rank)
            offer = (_blur(seed, rank) | rank) + (both & -65536)
            if index > SIZES.top_k:
                offer += tl.where(visited & _bit(rank, SIZES) != 0, 0, both * 65536)
            best = tl.minimum(best, offer)
        shared_rank = best & 0xFFFF
        visited |= _bit(shared_rank, SIZES)
    return chosen, shared_rank, visited


@triton.jit
def _add_up(
    experts: tl.tuple, chosen: tl.tuple, shared_rank: tl.tensor, visited: tl.tensor, origin: tl.tensor,
    routed: tl.tensor, choices: tl.tensor, SIZES: tl.constexpr, BINS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the totals, [BINS / 2], two in a word. A thread first counts eight ranks in a word, four bits each."""
    ranks, pairs = (), ()
    for _ in tl.static_range(BINS // 2):
        pairs += (tl.zeros_like(origin),)
    for route in tl.static_range(SIZES.top_k):
        ranks += (tl.where(is_routed(experts[route], SIZES), _rank(chosen[route], SIZES), -1),)
    for _ in tl.static_range(SIZES.shared):
        ranks += (tl.where(routed, shared_rank, -1),)
    for start in tl.static_range(0, len(ranks), 15):
        added = ()
        for eight in tl.static_range(BINS // 8):
            word = tl.zeros_like(origin)
            for route in tl.static_range(start, min(start + 15, len(ranks)) * (eight * 8 < SIZES.ranks)):
                word += tl.where(ranks[route] >> 3 == eight, (word * 0 + 1) << (ranks[route] & 7) * 4, 0)
            for pair in tl.static_range(4):
                added += (pairs[eight * 4 + pair] + (word >> 8 * pair & 15) + ((word >> 8 * pair + 4 & 15) << 16),)
        pairs = added

    arrivals, later, routes = tl.where(routed, visited ^ _bit(origin, SIZES), 0), (), tl.zeros_like(origin)
    crossings, added = routes, ()
    for route in tl.static_range(len(ranks)):
        routes += (ranks[route] >= 0).to(tl.int32)
    for unit in tl.static_range(SIZES.ranks // SIZES.unit):
        later += ((arrivals >> unit % 64 & 1).to(tl.int32),)
        crossings += later[unit]
    later += (routes, crossings, choices)
    for pair in tl.static_range(BINS // 2):
        word = pairs[pair]
        for bin in tl.static_range(2 * pair, 2 * pair + 2):
            if bin >= SIZES.ranks and bin < SIZES.ranks + len(later):
                word += later[bin - SIZES.ranks] << bin % 2 * 16
        added += (word,)
    return tl.sum(tl.reshape(_stack(added), (_SPAN, BINS // 2)), axis=0)


@triton.jit
def _stack(columns: tl.tuple) -> tl.tensor:
    """Join a power of two of tensors, in order, without moving any value out of its thread."""
    if len(columns) == 1:
        stacked = columns[0]
    else:
        joined = ()
        for index in tl.static_range(len(columns) // 2):
            joined += (tl.join(columns[index], columns[index + len(columns) // 2]),)
        stacked = _stack(joined)
    return stacked
