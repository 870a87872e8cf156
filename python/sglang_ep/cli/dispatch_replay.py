"""What each rank would compute, under each kind of dispatch."""

from typing import NamedTuple

import numpy as np

from sglang_ep.config import TABLE_WINDOW, EpConfig
from sglang_ep.planning.batch_planner import BatchPlanner
from sglang_ep.planning.cost_model import CostModel
from sglang_ep.planning.local_split import first_rows, split_over
from sglang_ep.planning.moonep_rule import moonep_rule
from sglang_ep.planning.plain_dispatch import replica_numbers
from sglang_ep.planning.replica_table import TURNS, plan_table


class Work(NamedTuple):
    """Each is [steps, ranks]: the routes, the experts that have any, and the experts that are copied in."""

    routes: np.ndarray
    active: np.ndarray
    copies: np.ndarray


def plain(steps: np.ndarray, placement: np.ndarray, ranks: int) -> Work:
    """One layer's steps: [steps, experts]; placement: [slots]. An expert's replicas take its routes in turn."""
    return _without_copies(_by_slot(steps, placement), ranks)


def by_table(steps: np.ndarray, earlier: np.ndarray, placement: np.ndarray, ranks: int, costs: CostModel) -> Work:
    """As decode does: each window's table is planned from the window before. earlier: the steps before the first."""
    routed = _by_slot(steps, placement)
    routes = np.zeros_like(routed)
    # A dump does not say which tokens the routes were, so they take their turns at random.
    rng = np.random.default_rng(0)
    for start in range(0, len(steps), TABLE_WINDOW):
        window = slice(start, start + TABLE_WINDOW)
        if len(earlier):
            (table,) = plan_table(earlier.mean(axis=0)[None], placement[None], ranks, costs.expert_cost)
            by_turn = rng.multinomial(steps[window], np.full(TURNS, 1 / TURNS))
            np.add.at(routes[window].T, table, by_turn.transpose(1, 2, 0))
        else:
            routes[window] = routed[window]
        earlier = steps[window]
    return _without_copies(routes, ranks)


def by_moonep_rule(steps: np.ndarray, placement: np.ndarray, ranks: int) -> Work:
    homes = np.arange(len(placement)) // (len(placement) // ranks)
    done = []
    for by_slot in _by_slot(steps, placement):
        at_home = np.zeros((steps.shape[1], ranks), np.int64)
        np.add.at(at_home, (placement, homes), by_slot)
        routes = moonep_rule(at_home)
        active = routes > 0
        experts = active.sum(axis=0)
        active[placement, homes] = False
        done.append((routes.sum(axis=0), experts, active.sum(axis=0)))
    return Work(*np.stack(done, axis=1))


def by_local_split(steps: np.ndarray, placement: np.ndarray, ranks: int) -> Work:
    """As `balanced` does in prefill. A dump does not say which ranks the routes came from, so all send alike."""
    holds = first_rows(placement.reshape(ranks, -1), steps.shape[1]) >= 0
    routes = np.stack([split_over(step, holds) for step in steps.astype(np.int64)])
    return Work(routes.sum(axis=1), np.count_nonzero(routes, axis=1), np.zeros((len(steps), ranks), np.int64))


def by_moonep(steps: np.ndarray, placement: np.ndarray, ranks: int, nodes: int, slots: int, costs: CostModel) -> Work:
    planner = BatchPlanner(ranks, slots, nodes=nodes, tolerance=EpConfig.moonep_tolerance, copy_cost=costs.copy_cost)
    # All ranks send alike here too.
    turns = (np.arange(ranks)[:, None] + np.arange(steps.shape[1])) % ranks
    done = []
    for step in steps:
        counts = step // ranks + (turns < step % ranks)
        routes, wanted = planner.plan(counts, placement.reshape(ranks, -1), min(costs.expert_cost, 2**31))
        done.append((routes.sum(axis=0), np.count_nonzero(routes, axis=0), (wanted >= 0).sum(axis=1)))
    return Work(*np.stack(done, axis=1))


def _without_copies(by_slot: np.ndarray, ranks: int) -> Work:
    routes = by_slot.reshape(len(by_slot), ranks, -1)
    return Work(routes.sum(axis=2), np.count_nonzero(routes, axis=2), np.zeros((len(routes), ranks), np.int64))


def _by_slot(steps: np.ndarray, placement: np.ndarray) -> np.ndarray:
    """[steps, slots]"""
    replicas = np.bincount(placement)[placement]
    return (steps[:, placement] + replicas - 1 - replica_numbers(placement)) // replicas
