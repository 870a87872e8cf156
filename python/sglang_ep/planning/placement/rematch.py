"""With few slots a rank: let each rank keep all its experts but one, and match those to the ranks anew.

There a swap that helps one rank mostly overloads the other, so the descent sticks. An assignment finds whole chains.
"""

import numpy as np

from sglang_ep.jit.compiled import entry
from sglang_ep.planning.placement.layout import Floats, Problem
from sglang_ep.planning.split import EMPTY, Ints

# The moves that a rank over the ceiling is worth, for an excess of a whole mean load.
_EXCESS_COST = 1e5
_FORBIDDEN = 1e9


def rematch(problem: Problem, placement: Ints, ceiling: float) -> Ints:
    """Returns the same replicas in other slots: with the ranks under the ceiling if it can, and then in few moves."""
    ranks, share = np.arange(len(problem.price)), problem.weight / np.bincount(placement)
    held, domain = placement.reshape(len(ranks), -1).copy(), ranks // problem.domain_size
    lowest, idle, turn = np.inf, 0, 0
    while idle < problem.width:
        # The lightest first; then the next, and so on.
        column = share[held].argsort(axis=1, kind="stable")[:, turn % problem.width]
        loose = held[ranks, column]
        excess = (share[held].sum(axis=1) - share[loose] - ceiling)[:, None] + share[loose]
        cost = problem.price[:, loose] + _EXCESS_COST * excess.clip(0)
        kept = np.zeros(problem.price.shape, np.bool_)
        kept[ranks[:, None], held] = True
        kept[ranks, loose] = False
        cost[kept[:, loose] | (domain[:, None] != domain)] = _FORBIDDEN
        chosen = assign(cost)
        held[ranks, column], total = loose[chosen], cost[ranks, chosen].sum()
        total += problem.price[ranks[:, None], held].sum() - problem.price[ranks, loose[chosen]].sum()
        lowest, idle, turn = min(lowest, total), 0 if total < lowest * 0.98 - 1e-9 else idle + 1, turn + 1
    return held.ravel()


def assign(cost: Floats) -> Ints:
    """cost: [n, n]. Returns each row's column, for the least total. It is quick if most rows can keep their own."""
    size = len(cost)
    cost = cost - cost.min(axis=1, keepdims=True)
    row_of = np.where(cost.diagonal() == 0, np.arange(size), EMPTY)
    _augment(cost, np.flatnonzero(row_of == EMPTY), row_of, np.zeros((3, size)), np.empty((2, size), np.int64))
    return row_of.argsort()


@entry
def _augment(cost: Floats, unmatched: Ints, row_of: Ints, floats: Floats, ints: Ints) -> None:
    """The Hungarian method: each row takes the shortest path to a free column, and prices keep all lengths positive."""
    row_price, column_price, distance, before, settled = floats[0], floats[1], floats[2], ints[0], ints[1]
    for first in unmatched:
        for column in range(len(cost)):
            distance[column], settled[column] = np.inf, 0
        row, last, reached = first, EMPTY, 0.0
        while row != EMPTY:
            nearest, least = EMPTY, np.inf
            for column in range(len(cost)):
                if not settled[column]:
                    through = reached + cost[row, column] - row_price[row] - column_price[column]
                    if through < distance[column]:
                        distance[column], before[column] = through, last
                    if distance[column] < least or (distance[column] == least and row_of[column] == EMPTY):
                        nearest, least = column, distance[column]
            settled[nearest], last, reached, row = 1, nearest, least, row_of[nearest]
        row_price[first] += reached
        for column in range(len(cost)):
            if settled[column] and column != last:
                column_price[column] -= reached - distance[column]
                row_price[row_of[column]] += reached - distance[column]
        while last != EMPTY:
            row_of[last] = first if before[last] == EMPTY else row_of[before[last]]
            last = before[last]
