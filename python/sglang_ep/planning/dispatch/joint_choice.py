"""The joint choice: one rank chooses all of a token's replicas together, and the rank of its shared expert.

Each rank has a price, and so has a crossing to each unit. A route takes its cheapest holder, and pays for no crossing
to a unit that its token visits anyway. A few rounds raise the prices of busy ranks and links, and lower the others.

A rank favours its own unit, but so do all, and that evens out. So the rounds take each token to come from another rank
in turn, and only the last choice is made for the real source.

`kernels/triton/joint_choice.py` gives the same answers on a GPU. For that, every sum here is of integers, and every
float32 operation is a single one that IEEE 754 defines exactly.
"""

from typing import NamedTuple

import numpy as np

from sglang_ep.jit import cached, inlined, lean
from sglang_ep.planning.dispatch.local_split import first_rows
from sglang_ep.planning.split import Ints

# A route is offered this many holders. Of an expert that has more, tokens are offered different ones, in so many ways.
OFFERED, OFFERS = 4, 4
ROUNDS = 5
# The tokens of one GPU program. Each finds prices that take its part of the whole batch's excess off the busy ranks.
SPAN = 256
# Prices are in parts of a route. A holder's is blurred by up to a quarter, so that a load follows its price smoothly.
ROUTE = 1024
LOWEST_PRICE, HIGHEST_PRICE = -3 * ROUTE // 2, 4 * ROUTE
# No balance is worth a dearer crossing, so any is taken to cost this. It keeps a price and a row within 31 bits.
DEAREST_CROSSING = 12
# A round's change of price for an excess of 100%, in 256ths of a route. A rank's is first this, over the part of the
# routes that have a choice. It grows by tenths while the excess keeps its sign, and otherwise halves.
RANK_STEP, LARGEST_RANK_STEP, GROWTH = 32, 1600, 17
LINK_STEP = 320
# What a layer's choice has to work with. While it is paused, the kernels take the table's rows instead.
PAUSED, NO_REPLICAS, REPLICAS = range(3)
# Odd numbers for hashing.
MIX = (0x1E3779B1, 0x05EBCA6B, 0x2545F491, 0x2C1B3C6D)
_WORD = 2**32 - 1


class ChoiceSetting(NamedTuple):
    """What the choice needs besides the routes.

    width: the rows of a rank. unit: the ranks in one. crossing: its price, in parts of a route.
    shared: the shared experts, which go to one rank together. state: NO_REPLICAS or REPLICAS.
    local_share: the rounds assume that tokens come evenly from all ranks. A source that has more than its share has
    this many of 256 tokens treated as its own.
    """

    source: int
    ranks: int
    width: int
    unit: int
    crossing: int
    shared: int
    state: int
    local_share: int = 0


def crossing_price(cost: float) -> int:
    """Turn a cost in routes into `ChoiceSetting.crossing`."""
    return round(min(cost, DEAREST_CROSSING) * ROUTE)


def state_of(offers: np.ndarray) -> int:
    return REPLICAS if (offers[:, 0, 0] != offers[:, 0, 1]).any() else NO_REPLICAS


@cached(nogil=True)
def offer_rows(held: Ints, experts: int, source: int, node_size: int) -> np.ndarray:
    """List the rows that each expert's routes may take. The nearest is always among them.

    held: [ranks, width] logical experts, -1 for none. Returns int16 [experts, OFFERS, OFFERED], filled up by repeats.
    """
    ranks, rows_of = len(held), first_rows(held, experts)
    offers, rows = np.zeros((experts, OFFERS, OFFERED), np.int16), np.zeros(ranks, np.int64)
    for expert in range(experts):
        holders, nearest = 0, -1
        for after in range(ranks):
            rank = (source + after) % ranks
            if rows_of[expert, rank] >= 0:
                if nearest < 0 and rank // node_size == source // node_size:
                    nearest = holders
                rows[holders], holders = rows_of[expert, rank], holders + 1
        if nearest > 0:
            rows[0], rows[nearest] = rows[nearest], rows[0]
        for offer in range(OFFERS * (holders > 0)):
            offers[expert, offer, 0] = rows[0]
            for index in range(1, OFFERED):
                spread = 1 + (offer + (index - 1) * OFFERS) * (holders - 1) // (OFFERS * (OFFERED - 1))
                offers[expert, offer, index] = rows[spread if holders > OFFERED else index % holders]
    return offers


@cached(nogil=True, error_model="numpy")
def choose_rows(ids: np.ndarray, offers: np.ndarray, shares: np.ndarray, setting: ChoiceSetting) -> np.ndarray:
    """Choose a row for each of one rank's routes. ids: int32 [tokens, top_k]. shares: from `rank_shares`.

    Returns int32 [tokens, top_k + 1]. The last column has the shared expert's rank. It is -1 for a token that has no
    route, as is the row of an id that is no expert's.
    """
    ranks, units, programs = setting.ranks, setting.ranks // setting.unit, -(-len(ids) // SPAN)
    rows, prices = np.empty((len(ids), ids.shape[1] + 1), np.int32), np.zeros(ranks + units, np.int64)
    # The ranks' routes, the units' arriving tokens, and the routes that have a choice.
    first = np.zeros((programs, ranks + units + 1), np.int64)
    now, whole = np.zeros(ranks + units + 1, np.int64), np.zeros(ranks + units + 1, np.int64)
    steps, last = np.zeros(ranks, np.int64), np.zeros(ranks, np.int64)
    routes = crossings = 0
    for program in range(programs):
        _reset(prices, setting)
        _choose_span(ids, offers, setting, prices, program, programs, False, rows, first[program])
        for index in range(len(whole)):
            whole[index] += first[program, index]
            routes += first[program, index] * (index < ranks)
            crossings += first[program, index] * (ranks <= index < ranks + units)
    rank_scale = np.float32(ranks * ROUTE) / np.float32(max(routes, 1))
    link_scale = np.float32(units * ROUTE) / np.float32(max(crossings, 1))

    for program in range(programs):
        _reset(prices, setting)
        link_step = LINK_STEP
        for done in range(ROUNDS):
            for index in range(ranks + units):
                load = whole[index] + (programs * (now[index] - first[program, index]) if done else 0)
                scale = rank_scale / shares[index] if index < ranks else link_scale
                excess = min(max(int(np.float32(load) * scale), 0), 2 * ROUTE) - ROUTE
                if index >= ranks:
                    price = prices[index] + (link_step * excess >> 8)
                    prices[index] = min(max(price, setting.crossing // 4), 2 * setting.crossing)
                    continue
                if not done:
                    steps[index] = min(RANK_STEP * routes // max(whole[-1], 1), LARGEST_RANK_STEP)
                else:
                    steps[index] = steps[index] * (GROWTH if excess * last[index] > 0 else 5) // 10
                prices[index] = min(max(prices[index] + (steps[index] * excess >> 8), LOWEST_PRICE), HIGHEST_PRICE)
                last[index] = excess
            link_step = link_step * 3 // 5
            _choose_span(ids, offers, setting, prices, program, programs, done == ROUNDS - 1, rows, now)
    return rows


@lean
def _reset(prices: Ints, setting: ChoiceSetting) -> None:
    for index in range(len(prices)):
        prices[index] = 0 if index < setting.ranks else setting.crossing


@inlined
def _bit(unit: int) -> int:
    """Return the bit that stands for a unit. Of more than 64 units some share one, which only makes a choice worse."""
    return 1 << (unit & 63)


@inlined
def _blur(seed: int, rank: int) -> int:
    """Return a random addition to a rank's price. A token's routes share it, so that they lean to the same ranks."""
    return ((seed ^ (rank * MIX[2] & _WORD)) * MIX[3] & _WORD) >> 24


@lean
def _choose_span(
    ids: np.ndarray,
    offers: np.ndarray,
    setting: ChoiceSetting,
    prices: Ints,
    program: int,
    programs: int,
    final: bool,
    rows: np.ndarray,
    totals: Ints,
) -> None:
    """Choose for every `programs`-th token at these prices, and add up the totals."""
    ranks, width, unit, top_k = setting.ranks, setting.width, setting.unit, ids.shape[1]
    for index in range(len(totals)):
        totals[index] = 0
    for token in range(program, len(ids), programs):
        seed = (token + setting.source * 65537 + 1) * MIX[0] & _WORD
        seed = (seed ^ seed >> 15) * MIX[1] & _WORD
        seed ^= seed >> 13
        source, offer = setting.source, (seed >> 8) % OFFERS
        if not final and setting.state == REPLICAS and seed & 255 >= setting.local_share:
            source = (token // programs + source) % ranks

        # Its own unit is visited, and so are those of the experts that have one holder.
        visited, wanted, wanted_twice, routed = _bit(source // unit), 0, 0, False
        for expert in ids[token]:
            if 0 <= expert < len(offers) and offers[expert, offer, 0] == offers[expert, offer, 1]:
                visited |= _bit(offers[expert, offer, 0] // (width * unit))
        for expert in ids[token]:
            if 0 <= expert < len(offers) and offers[expert, offer, 0] != offers[expert, offer, 1]:
                holders = 0
                for row in offers[expert, offer]:
                    holders |= _bit(row // (width * unit))
                if not holders & visited:
                    wanted_twice, wanted = wanted_twice | wanted & holders, wanted | holders
                totals[-1] += 1

        for route, expert in enumerate(ids[token]):
            rows[token, route] = -1
            if not 0 <= expert < len(offers):
                continue
            best = int(offers[expert, offer, 0])
            if best != offers[expert, offer, 1]:
                best = 2**62
                for row in offers[expert, offer]:
                    rank = row // width
                    price, bit = prices[rank] + _blur(seed, rank), _bit(rank // unit)
                    # Two routes that can share a crossing pay half of it each.
                    price += 0 if visited & bit else prices[ranks + rank // unit] >> int(wanted_twice & bit != 0)
                    best = min(best, price << 16 | row)
            rows[token, route], rank, routed = best & 0xFFFF, (best & 0xFFFF) // width, True
            totals[rank] += 1
            visited |= _bit(rank // unit)

        rows[token, top_k] = source if routed else -1
        if not routed:
            continue
        if setting.shared:
            # It is offered a rank in each route's unit, one in its own, and one anywhere.
            best = 2**62
            for index in range(top_k + 2):
                draw = (seed * ((2 * index + 3) * MIX[1] & _WORD >> 1) & _WORD) >> 16
                near = rows[token, index] // width if index < top_k and rows[token, index] >= 0 else source
                rank = near // unit * unit + (draw * unit >> 16) if index <= top_k else draw * ranks >> 16
                price = prices[rank] + _blur(seed, rank)
                price += 0 if visited & _bit(rank // unit) else prices[ranks + rank // unit]
                best = min(best, price << 16 | rank)
            rows[token, top_k] = rank = best & 0xFFFF
            visited |= _bit(rank // unit)
            totals[rank] += setting.shared
            totals[-1] += setting.shared
        for other in range(ranks // unit):
            totals[ranks + other] += (visited ^ _bit(source // unit)) & _bit(other) != 0
