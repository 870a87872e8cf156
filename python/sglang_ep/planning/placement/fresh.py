"""The best placement that can be found with no regard to where the experts are."""

import numpy as np

from sglang_ep.jit.compiled import copy_into, entry, lean, next_random
from sglang_ep.planning.placement.descent import NARROW, descend
from sglang_ep.planning.placement.layout import Floats, Layout, Problem, Scratch, new_layout, peak_of
from sglang_ep.planning.placement.options import Options
from sglang_ep.planning.placement.packing import add_replicas, pack
from sglang_ep.planning.split import EMPTY, Ints

# Closer to the bound than this is not worth the time.
CLOSE_ENOUGH = 1.0002
# The search over replica counts gets about this many steps of packing, so small problems are searched widely.
_WORK = 120_000
_MOST_TRIALS = 400
_SETBACK = 0.06


@lean
def lower_bounds(problem: Problem, domain: Ints, replicas: Ints, scratch: Floats) -> tuple[float, float]:
    """Return two bounds on the peak: the busiest domain's mean, and the heaviest replica that cannot be avoided.

    replicas: [experts], to be filled with the counts that have that replica.
    """
    busiest, heaviest = 0.0, 0.0
    for own in range(len(problem.price) // problem.domain_size):
        total = 0.0
        for expert in range(len(domain)):
            total += problem.weight[expert] * (domain[expert] == own)
            replicas[expert] = 1
        busiest = max(busiest, total)
    add_replicas(problem, domain, replicas, scratch)
    for expert in range(len(domain)):
        heaviest = max(heaviest, problem.weight[expert] / replicas[expert])
    return busiest / problem.domain_size, heaviest


def fresh_layout(problem: Problem, domain: Ints, options: Options, scratch: Scratch) -> Layout:
    """Search for the best layout from nothing. The problem's prices must all be 0, so that moves are free."""
    layouts, empty = (new_layout(problem, domain), new_layout(problem, domain)), np.full_like(problem.rank_of, EMPTY)
    return layouts[_search(problem, layouts, empty, np.empty((3, len(domain)), np.int64), options, scratch)]


@entry
def _search(
    problem: Problem, layouts: tuple[Layout, Layout], empty: Ints, by_expert: Ints, options: Options, scratch: Scratch
) -> int:
    """Pack and descend with varied replica counts, and return the index of the layout that is best.

    by_expert: [3, experts] working memory.
    """
    domain, replicas, trial = layouts[0].domain, by_expert[0], by_expert[1]
    mean, heaviest = lower_bounds(problem, domain, trial, scratch.floats)
    bound, best, lowest, soft_peak, state = max(mean, heaviest), 1, np.inf, np.inf, np.int64(1)
    # With few slots a rank, the greedy replica counts may pack badly. Give replicas to other experts, and pack again.
    trials = min(_WORK // (len(empty) * (len(problem.price) + 16)), _MOST_TRIALS)
    for done in range(trials + 1):
        layout = layouts[1 - best]
        pack(problem, layout, empty, trial, scratch)
        packed = _soft_peak(layout.load)
        # A worse packing is accepted if there are enough trials to improve on it again.
        promising = packed < soft_peak * (1 + _SETBACK * trials / _MOST_TRIALS)
        if promising:
            copy_into(replicas, trial)
            soft_peak = packed
        if promising or trials == _MOST_TRIALS:
            descend(problem, layout, options, bound, bound * CLOSE_ENOUGH, NARROW, scratch.floats)
            if peak_of(layout) < lowest:
                best, lowest = 1 - best, peak_of(layout)
        # With few trials a small gain is unlikely to be found, so stop further from the bound.
        if done == trials or lowest <= bound * (CLOSE_ENOUGH + 0.02 / trials):
            break
        copy_into(trial, replicas)
        state = _pass_replicas(trial, domain, problem.domain_size, state, by_expert[2])
        if not state:
            break
    return best


@lean
def _pass_replicas(replicas: Ints, domain: Ints, most: int, state: int, spare: Ints) -> int:
    """Give one or two spare replicas to other experts at random. Returns the next random state, or 0 if none is."""
    givers = 0
    for expert in range(len(replicas)):
        spare[givers] = expert
        givers += replicas[expert] > 1
    if not givers:
        return 0
    for _ in range(2):
        state = next_random(state)
        giver, taker = spare[state % givers], state // givers % len(replicas)
        if replicas[giver] > 1 and replicas[taker] < most and domain[giver] == domain[taker]:
            replicas[giver] -= 1
            replicas[taker] += 1
        if state // 2**20 % 2:
            break
    return state


@lean
def _soft_peak(load: Floats) -> float:
    """Return a value near the peak load, which also falls when one of several equally busy ranks does."""
    total = 0.0
    for value in load:
        total += value**16
    return np.sqrt(np.sqrt(np.sqrt(np.sqrt(total))))


def nearest_order(problem: Problem, placement: Ints) -> Ints:
    """Permute the ranks within each domain, so that each gets the set of experts that it already has the most of."""
    ranks, sets = len(problem.price), placement.reshape(len(problem.price), -1)
    domain = np.arange(ranks) // problem.domain_size
    cost = np.where(domain[:, None] == domain, problem.price[:, sets].sum(axis=2), np.inf)
    source_of = np.full(ranks, EMPTY)
    _match_cheapest(cost.argsort(axis=None, kind="stable"), source_of, np.zeros(ranks, np.int64))
    return sets[source_of].ravel()


@entry
def _match_cheapest(pairs: Ints, source_of: Ints, taken: Ints) -> None:
    for pair in pairs:
        rank, source = pair // len(taken), pair % len(taken)
        if source_of[rank] == EMPTY and not taken[source]:
            source_of[rank], taken[source] = source, 1
