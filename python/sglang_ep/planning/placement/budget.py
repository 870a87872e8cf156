"""Spend moves on the layers where they gain the most."""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sglang_ep.jit import cached
from sglang_ep.planning.placement.layout import Floats
from sglang_ep.planning.split import Ints


class Choices(NamedTuple):
    """One layer's choices: the moves of each, rising from 0, and its summed peaks. Choice 0 changes nothing.

    repair: the first choice that fixes an invalid current placement, or 0 if that is valid.
    """

    moves: Ints
    peaks: Floats
    repair: int


def choose(layers: Sequence[Choices], goal: float, max_moves: float, *, must_repair: bool) -> list[int]:
    """Pick each layer's choice, so that the peaks add up to the goal in few moves, or as near as `max_moves` allows."""
    chosen, left = [0] * len(layers), max_moves
    for index in np.argsort([layer.moves[layer.repair] for layer in layers], kind="stable"):
        if (moves := layers[index].moves[layers[index].repair]) <= left:
            chosen[index], left = layers[index].repair, left - moves
    excess = _improve(layers, chosen, goal, left)
    if excess > 0 and max_moves < math.inf and not must_repair:
        # There are too few moves for the goal, so those spent on repairs may do more for the balance elsewhere.
        unrepaired = [0] * len(layers)
        if _improve(layers, unrepaired, goal, max_moves) < excess:
            return unrepaired
    return chosen


def _improve(layers: Sequence[Choices], chosen: list[int], goal: float, left: float) -> float:
    """Advance `chosen` in place, spending at most `left` moves. Returns how far above the goal the peaks end."""

    def next_step(index: int) -> None:
        """Queue the later choice that gains the most for each further move."""
        (moves, peaks, _), now = layers[index], chosen[index]
        later, merit = _best_step(moves, peaks, now, float(left), excess)
        if later > now:
            heapq.heappush(queue, (-merit, index, later))

    queue: list[tuple[float, int, int]] = []
    excess = sum(layer.peaks[choice] for layer, choice in zip(layers, chosen, strict=True)) - goal
    for index in range(len(layers)):
        next_step(index)
    while queue and excess > 0:
        _, index, later = heapq.heappop(queue)
        (moves, peaks, _), now = layers[index], chosen[index]
        if moves[later] - moves[now] <= left:
            left -= moves[later] - moves[now]
            excess -= peaks[now] - peaks[later]
            chosen[index] = later
        next_step(index)
    return excess


@cached()
def _best_step(moves: Ints, peaks: Floats, now: int, left: float, wanted: float) -> tuple[int, float]:
    best, highest = now, 0.0
    for later in range(now + 1, len(moves)):
        merit = min(peaks[now] - peaks[later], wanted) / max(moves[later] - moves[now], 0.5)
        if merit > highest and moves[later] - moves[now] <= left:
            best, highest = later, merit
    return best, highest
