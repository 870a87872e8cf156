"""Improve the placement that a layer has, in as few moves as can be found."""

import numpy as np

from sglang_ep.planning.compiled import entry
from sglang_ep.planning.placement.descent import NARROW, descend
from sglang_ep.planning.placement.fresh import CLOSE_ENOUGH, fresh_layout, lower_bounds, nearest_order
from sglang_ep.planning.placement.layout import Floats, Layout, Problem, Scratch, lay_out, new_layout
from sglang_ep.planning.placement.options import Options, no_options, offer
from sglang_ep.planning.placement.packing import add_replicas, pack
from sglang_ep.planning.split import EMPTY, Ints

# With a peak within this factor of the mean, the ranks count as level.
_LEVEL = 1.005
# Where moves count, each change is sought on this many of the busiest ranks, if they have many slots.
_BREADTH = 2


def search_from(
    problem: Problem,
    current: Ints,
    domains: list[Ints],
    now: float,
    slack: float,
    thorough: bool,
    options: Options,
    scratch: Scratch,
) -> tuple[Layout, float]:
    """Returns the best layout found, and the peak that is good enough."""
    replicas, breadth = np.empty_like(domains[0]), min(_BREADTH, 1 + problem.width // 8)
    for domain in domains:
        mean, heaviest = _keep_replicas(problem, current, domain, replicas, scratch.floats)
        goal, layout = max(mean * max(slack, CLOSE_ENOUGH), heaviest * (1 + 1e-9)), new_layout(problem, domain)
        _repack(problem, layout, current, replicas, options, goal, goal, breadth, scratch)
    attainable = max(mean, heaviest)

    if layout.load.max() > (goal if thorough else max(goal, mean * _LEVEL)):
        # The descent is stuck above the bound. A fresh plan shows what is attainable, and with which replicas.
        free = problem._replace(steps=problem.weight.reshape(-1, 1), price=np.zeros_like(problem.price))
        fresh = fresh_layout(free, domain, no_options(free), scratch)
        attainable = min(fresh.load.max(), layout.load.max())
        goal = _good_enough(attainable, mean, slack)
        if layout.load.max() > goal:
            _repack(problem, layout, layout.expert.copy(), fresh.replicas, options, attainable, goal, NARROW, scratch)
        if layout.load.max() > goal:
            _adopt(problem, layout, nearest_order(problem, fresh.expert), options)
    return layout, attainable * slack if now <= attainable * slack else _good_enough(attainable, mean, slack)


def warm_up_from_current() -> None:
    """The parts that only a search that is stuck needs."""
    one, steps = np.zeros(1, np.int64), np.ones((1, 1))
    problem = Problem(steps[0], steps, np.zeros((1, 1), np.float32), one, 1, 1)
    _adopt(problem, new_layout(problem, one), nearest_order(problem, one), no_options(problem))


def _good_enough(attainable: float, mean: float, slack: float) -> float:
    """Slack applies only near the mean, where the last gain takes many moves. A higher peak takes few to reach."""
    return attainable * (max(slack, CLOSE_ENOUGH) if attainable < mean * max(slack, _LEVEL) else 1 + 1e-9)


@entry
def _repack(
    problem: Problem,
    layout: Layout,
    placement: Ints,
    replicas: Ints,
    options: Options,
    ceiling: float,
    goal: float,
    breadth: int,
    scratch: Scratch,
) -> None:
    pack(problem, layout, placement, replicas, scratch)
    descend(problem, layout, options, ceiling, goal, breadth, scratch.floats)


@entry
def _adopt(problem: Problem, layout: Layout, placement: Ints, options: Options) -> None:
    lay_out(problem, layout, placement)
    offer(problem, layout, options)


@entry
def _keep_replicas(
    problem: Problem, current: Ints, domain: Ints, replicas: Ints, scratch: Floats
) -> tuple[float, float]:
    """Fill `replicas` with the present counts, less duplicates on a rank and replicas in the wrong domain.

    Returns the `lower_bounds`.
    """
    bounds, last_rank = lower_bounds(problem, domain, replicas, scratch), scratch[1]
    for expert in range(len(domain)):
        last_rank[expert], replicas[expert] = EMPTY, 1
    for slot in range(len(current)):
        rank, expert = slot // problem.width, current[slot]
        if domain[expert] == rank // problem.domain_size and last_rank[expert] != rank:
            replicas[expert] += last_rank[expert] != EMPTY
            last_rank[expert] = rank
    for own in range(len(problem.price) // problem.domain_size):
        excess = -problem.domain_size * problem.width
        for expert in range(len(domain)):
            excess += replicas[expert] * (domain[expert] == own)
        for _ in range(excess):
            lightest, least = 0, np.inf
            for expert in range(len(domain)):
                need = problem.weight[expert] / (replicas[expert] - 1)
                if domain[expert] == own and replicas[expert] > 1 and need < least:
                    lightest, least = expert, need
            replicas[lightest] -= 1
    add_replicas(problem, domain, replicas, scratch)
    return bounds
