"""Plan decode's table: which replica takes an expert's routes, for steps whose counts nobody will know.

A step waits for the rank whose experts take longest, and then for the rank that receives the most routes. An expert
costs its routes, plus a read if any route wakes it. For each of the two waits, the sum over ranks of
E[exp(cost / softness)] bounds the expected peak, and has a closed form if routes are Poisson. The bounds are lowered by
annealing, since moving one expert shifts so much cost that a plain descent sticks at once.
"""

import math

import numpy as np

from sglang_ep.jit import cached, entry, lean, next_random
from sglang_ep.planning.cost.measured import rank_shares

# Successive tokens take turns, so an expert's routes can be split in this many parts: evenly, over up to 6 replicas.
TURNS = 60
# A replica's turns are this far apart, so that a few neighbouring turns already have about the right mix.
STRIDE = 13
_TRIALS_A_REPLICA = 150


def plan_table(
    load: np.ndarray,
    placements: np.ndarray,
    ranks: int,
    expert_cost: float,
    carrying: float = 0,
    slowness: tuple[float, ...] = (),
) -> np.ndarray:
    """Plan the table that decode looks up: which replica takes each of an expert's turns.

    load: [layers, experts] the mean routes a step, from all ranks. placements: [layers, slots], -1 for none.
    expert_cost: of a read, in routes. carrying: the part of a route's cost that is the links', below 1.
    Returns int16 [layers, experts, TURNS]: the slot that computes an expert's route in each turn.
    Deterministic, and releases the GIL.
    """
    table = np.zeros((*load.shape, TURNS), np.int16)
    load, placements = np.ascontiguousarray(load, np.float64), np.ascontiguousarray(placements, np.int64)
    # For each wait, the part of a route's cost and what a read costs in those.
    waits = [(1 - carrying, expert_cost / (1 - carrying)), (carrying, 0)][: 1 + bool(carrying)]
    # A slow rank's links are as quick as any other's.
    speeds = np.array([rank_shares(ranks, slowness), np.ones(ranks)], np.float64)
    _plan(load, placements, speeds, np.array(waits, np.float64), table)
    return table


def warm_up_table() -> None:
    plan_table(np.ones((1, 1)), np.zeros((1, 2), np.int64), 2, 1.0)


@lean
def _exponent(routes: float, expert_cost: float, softness: float) -> float:
    """log E[exp(cost / softness)] for a replica with this mean of routes. A rank's is the sum of its replicas'."""
    growth = math.exp(1 / softness)
    awake = routes * (growth - 1) + expert_cost / softness
    return awake + math.log(math.exp(-routes - awake) - math.expm1(-routes * growth))


@cached(nogil=True)
def _plan(load: np.ndarray, placements: np.ndarray, speeds: np.ndarray, waits: np.ndarray, table: np.ndarray) -> None:
    for layer in range(len(load)):
        placement = placements[layer]
        # Each expert's slots, as a ring.
        first, following = np.full(load.shape[1], -1), np.arange(len(placement))
        turns = np.zeros(len(placement), np.int64)
        for slot, expert in enumerate(placement):
            if expert < 0:
                continue
            if first[expert] < 0:
                first[expert] = slot
            else:
                following[slot], following[first[expert]] = following[first[expert]], slot
        # The search starts from even shares, and keeps them unless it finds better.
        for slot in first:
            for _ in range(TURNS * (slot >= 0)):
                turns[slot], slot = turns[slot] + 1, following[slot]
        _anneal(load[layer], placement, following, turns, speeds, waits)
        for expert, slot in enumerate(first):
            if slot >= 0:
                _deal_turns(slot, following, turns, table[layer, expert])


@lean
def _deal_turns(first: int, following: np.ndarray, turns: np.ndarray, entries: np.ndarray) -> None:
    slot, dealt = first, 0
    while dealt < TURNS:
        for _ in range(turns[slot]):
            entries[dealt * STRIDE % TURNS] = slot
            dealt += 1
        slot = following[slot]


@cached()
def _anneal(
    load: np.ndarray,
    placement: np.ndarray,
    following: np.ndarray,
    turns: np.ndarray,
    speeds: np.ndarray,
    waits: np.ndarray,
) -> None:
    """Search for the turns under which the busiest rank is expected to have least to do.

    turns: [slots] each one's part of its expert's routes, which ends as the best found. speeds: [waits, ranks].
    """
    ranks = speeds.shape[1]
    width = len(placement) // ranks
    exponents, terms = np.zeros((len(waits), ranks)), np.zeros((len(waits), ranks))
    softness, weights, tried = np.zeros(len(waits)), np.zeros(len(waits)), np.zeros((len(waits), 2))
    scale = now = 0.0
    for wait in range(len(waits)):
        read, variance = waits[wait, 1], 0.0
        for routes in load:
            asleep = math.exp(-routes)
            variance += (routes + read * asleep * (2 * routes + read * (1 - asleep))) / ranks
        # The softness at which the bound is tightest; but no term may underflow.
        softness[wait] = max(math.sqrt(variance / (2 * math.log(ranks + 1))), (load.max() + read) / 100, 1.0)
        for slot, expert in enumerate(placement):
            soft = softness[wait] * speeds[wait, slot // width]
            exponents[wait, slot // width] += _exponent(load[expert] * turns[slot] / TURNS, read, soft)
        highest, weights[wait] = exponents[wait].max(), waits[wait, 0] * softness[wait]
        for rank in range(ranks):
            exponents[wait, rank] -= highest
            terms[wait, rank] = math.exp(exponents[wait, rank])
        scale, now = scale + weights[wait], now + weights[wait] * math.log(terms[wait].sum())
    # For each slot whose expert has others: how many, and its exponent under each number of turns.
    movable, others = np.empty(len(placement), np.int64), np.zeros(len(placement), np.int64)
    by_turns, replicas, lowest = np.empty((len(placement), len(waits), TURNS + 1)), 0, now
    for slot in range(len(placement)):
        other = following[slot]
        while other != slot:
            others[slot], other = others[slot] + 1, following[other]
        if others[slot]:
            movable[replicas] = slot
            replicas += 1
            for wait in range(len(waits)):
                read, soft = waits[wait, 1], softness[wait] * speeds[wait, slot // width]
                for count in range(TURNS + 1):
                    by_turns[slot, wait, count] = _exponent(load[placement[slot]] * count / TURNS, read, soft)
    best, state, trials = turns.copy(), 1, _TRIALS_A_REPLICA * replicas

    for trial in range(trials):
        state = next_random(state)
        source = movable[state % replicas]
        state = next_random(state)
        target = following[source]
        for _ in range(state % TURNS % others[source]):
            target = following[target]
        giver, taker = source // width, target // width
        if turns[source] == 0 or giver == taker:
            continue
        state = next_random(state)
        moved = turns[source] if state % 2 else 1 + state // 2 % turns[source]
        after = 0.0
        for wait in range(len(waits)):
            of_source, of_target = by_turns[source, wait], by_turns[target, wait]
            tried[wait, 0] = exponents[wait, giver] + of_source[turns[source] - moved] - of_source[turns[source]]
            tried[wait, 1] = exponents[wait, taker] + of_target[turns[target] + moved] - of_target[turns[target]]
            total = math.exp(tried[wait, 0]) + math.exp(tried[wait, 1])
            for rank in range(ranks):
                total += terms[wait, rank] if rank != giver and rank != taker else 0.0
            after += weights[wait] * math.log(total)
        state = next_random(state)
        if after < now + scale * math.log(2147483647 / state) * 0.3 * (1 - trial / trials) ** 2:
            for wait in range(len(waits)):
                exponents[wait, giver], exponents[wait, taker] = tried[wait, 0], tried[wait, 1]
                terms[wait, giver], terms[wait, taker] = math.exp(tried[wait, 0]), math.exp(tried[wait, 1])
            turns[source], turns[target], now = turns[source] - moved, turns[target] + moved, after
            if now < lowest:
                lowest = now
                for index in range(replicas):
                    best[movable[index]] = turns[movable[index]]
    for slot in range(len(turns)):
        turns[slot] = best[slot]


# Make one rank's own copy of decode's table, which prefers near replicas and leaves each one's share as planned.


def nearer_turns(turns: np.ndarray, ranks: int, width: int, source: int, node_size: int) -> np.ndarray:
    """Have a replica serve its own rank first, then its node, and then the rest.

    turns: [layers, experts, turns] rows, the same on every rank. width: a rank's rows. Returns the source's turns.
    If all ranks have as many tokens, each row gets the routes that `turns` gives it, but for rounding.
    """
    own = np.array(turns, np.int16, order="C")
    rows, parts = np.zeros(turns.shape[-1], np.int64), np.zeros((3, turns.shape[-1]))
    _bring_nearer(own.reshape(-1, turns.shape[-1]), ranks, width, source, node_size, rows, parts)
    return own


def warm_up_nearer() -> None:
    nearer_turns(np.zeros((1, 1, 1)), 1, 1, 0, 1)


@entry
def _bring_nearer(
    turns: np.ndarray, ranks: int, width: int, source: int, node_size: int, rows: np.ndarray, parts: np.ndarray
) -> None:
    """Reorder the turns in place. Shares are counted in ranks: each rank sends one share to an expert."""
    count, supply, at_home, in_node = turns.shape[1], parts[0], parts[1], parts[2]
    for expert in range(len(turns)):
        differ = False
        for turn in range(count):
            differ |= turns[expert, turn] != turns[expert, 0]
        if not differ:
            continue
        holders = _list_rows(turns[expert], ranks / count, rows, supply)
        for index in range(holders):
            wanted = 1.0
            for earlier in range(index):
                wanted -= at_home[earlier] * (rows[earlier] // width == rows[index] // width)
            at_home[index] = min(supply[index], wanted)
        for index in range(holders):
            offered, wanted = 0.0, float(node_size)
            for other in range(holders):
                if rows[other] // width // node_size == rows[index] // width // node_size:
                    offered, wanted = offered + supply[other] - at_home[other], wanted - at_home[other]
            in_node[index] = (supply[index] - at_home[index]) * min(wanted / max(offered, 1e-9), 1)

        # What the source and its node still want after their own holders, and what all nodes have left over.
        own, node, node_served, spare = 1.0, float(node_size), 0.0, 1e-9
        for index in range(holders):
            near = rows[index] // width // node_size == source // node_size
            own -= at_home[index] * (rows[index] // width == source)
            node, node_served = node - at_home[index] * near, node_served + in_node[index] * near
            spare += supply[index] - at_home[index] - in_node[index]
        node = max(node, 1e-9)
        # Ranks round at different points, so that their errors cancel.
        reached, dealt = ((source * 0.6180339887 + expert * 0.4142135624) % 1) * 0.98 + 0.01, 0
        for index in range(holders):
            near = rows[index] // width // node_size == source // node_size
            share = at_home[index] * (rows[index] // width == source) + own * near * in_node[index] / node
            share += own * (1 - node_served / node) * (supply[index] - at_home[index] - in_node[index]) / spare
            reached += share * count
            while dealt < min(int(reached), count):
                turns[expert, dealt * STRIDE % count], dealt = rows[index], dealt + 1


@lean
def _list_rows(turns: np.ndarray, each: float, rows: np.ndarray, supply: np.ndarray) -> int:
    """List the different rows, and their shares. Returns their number."""
    holders = 0
    for row in turns:
        index = 0
        while index < holders and rows[index] != row:
            index += 1
        if index == holders:
            rows[index], supply[index], holders = row, 0, holders + 1
        supply[index] += each
    return holders
