"""Planning for the split, and for ranks with few slots."""

import numpy as np
import pytest
from scipy.optimize import linprog

from sglang_ep import plan_placement, plan_step
from sglang_ep.planning.loads import arrivals, balancedness, rank_loads
from sglang_ep.planning.placement import search
from sglang_ep.planning.placement.rebalance import RebalancePolicy


def drifted(seed, drift, experts=128):
    rng = np.random.default_rng(seed)
    first = rng.lognormal(9, 0.8, (6, experts))
    return first.astype(np.int64), (first * rng.lognormal(0, drift, first.shape)).astype(np.int64)


def best_split(load, placement, ranks):
    """Balancedness, by a linear program."""
    peaks = []
    for weights, row in zip(load, placement, strict=True):
        on_rank = np.c_[np.eye(ranks).repeat(len(row) // ranks, axis=1), -np.ones(ranks)]
        of_expert = np.c_[np.eye(len(weights))[:, row], np.zeros(len(weights))]
        peaks.append(linprog(np.eye(len(row) + 1)[-1], on_rank, np.zeros(ranks), of_expert, weights).fun)
    return load.sum() / ranks / sum(peaks)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("layout", [{}, {"nodes": 2}])
def test_a_plan_for_the_split_reaches_the_tolerance_in_a_fraction_of_the_moves(seed, layout):
    (first, second), layout = drifted(seed, 0.5), {"ranks": 16, "redundant": 16, **layout}
    current = plan_placement(first, **layout)
    evenly, split = (plan_placement(second, **layout, current=current, split=split) for split in (False, True))
    assert best_split(second, current, 16) < 0.99
    assert best_split(second, split, 16) > 0.9949
    assert arrivals(current, split, 16).sum() < arrivals(current, evenly, 16).sum() / 2
    assert all(len(set(rank)) == 9 for rank in split.reshape(-1, 9).tolist())
    assert np.array_equal(plan_placement(second, **layout, current=split, split=True, tolerance=0.0051), split)


def test_a_plan_for_the_split_keeps_groups_in_their_nodes():
    (first, second), layout = drifted(0, 0.5), {"ranks": 16, "redundant": 16, "nodes": 2, "groups": 8}
    planned = plan_placement(second, **layout, current=plan_placement(first, **layout), split=True)
    assert all(len(set(node)) == 4 for node in (planned // 16).reshape(12, -1).tolist())
    assert best_split(second, planned, 16) > 0.99 * best_split(second, plan_placement(second, **layout), 16)


def test_a_server_moves_nothing_that_the_split_evens_out():
    first, second = drifted(0, 0.15)
    current = plan_placement(first, ranks=8, redundant=16)
    policies = [RebalancePolicy(8, 100, split=split) for split in (False, True)]
    decisions = [policy.decide(policy.plan(second[None] * 100, current), current, 1000) for policy in policies]
    assert [decision.skipped for decision in decisions] == ["", "balanced"]


@pytest.mark.parametrize(("ranks", "share"), [(72, 0.6), (48, 0.95)])
def test_with_few_slots_an_assignment_saves_moves(ranks, share, monkeypatch):
    (first, second), layout = drifted(1, 0.3), {"ranks": ranks, "redundant": 16}
    current = plan_placement(first, **layout)
    matched = plan_placement(second, **layout, current=current)
    monkeypatch.setattr(search, "FEW_SLOTS", 0)
    descended = plan_placement(second, **layout, current=current)
    reached = [balancedness(rank_loads(second, plan, ranks)) for plan in (matched, descended)]
    assert reached[0] > 0.995 * reached[1]
    assert arrivals(current, matched, ranks).sum() < share * arrivals(current, descended, ranks).sum()


@pytest.mark.parametrize("nodes", [1, 4])
def test_many_ranks_get_their_copies_in_batches_and_no_route_is_lost(nodes):
    rng = np.random.default_rng(nodes)
    counts, resident = rng.poisson(rng.lognormal(4, 0.8, 512), (128, 512)), np.arange(512).reshape(128, 4)
    plan = plan_step(counts, resident, np.full((128, 2), -1), nodes=nodes)
    assert np.array_equal(plan.routes.sum(axis=1), counts.sum(axis=0))
    held = np.hstack((resident, plan.prefetched))
    assert all(expert in held[rank] for expert, rank in np.argwhere(plan.routes))
    assert all(expert * nodes // 512 == rank * nodes // 128 for expert, rank in np.argwhere(plan.routes))
    assert plan.routes.sum(axis=0).max() <= 1.03 * counts.sum(axis=0).reshape(nodes, -1).sum(axis=1).max() * nodes / 128
    assert (plan.prefetched >= 0).sum() < 128


def test_of_many_experts_those_that_are_busy_together_are_still_kept_apart():
    steps = np.ones((64, 1, 1024))
    steps[::2, 0, :8] = steps[1::2, 0, 8:16] = 100
    current = np.arange(1024).reshape(1, 128, 8).transpose(0, 2, 1).reshape(1, -1)
    steps[..., current[0, :8]], steps[..., current[0, 128:136]] = steps[..., :8].copy(), steps[..., 8:16].copy()
    assert balancedness(rank_loads(steps, current, 8)) < 0.6
    assert balancedness(rank_loads(steps, plan_placement(steps, ranks=8, current=current), 8)) > 0.85
