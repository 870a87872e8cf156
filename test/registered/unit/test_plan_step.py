import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog

from sglang_ep import plan_step
from sglang_ep.planning.exact.copies import _exact_slots, moonep_rule
from sglang_ep.planning.loads import balancedness

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=300)


@st.composite
def steps(draw, slots=None):
    """counts, resident, prefetched: any skew, replicas, twins on a rank, and rubbish in the slots."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    ranks, homes = draw(st.integers(1, 12)), draw(st.integers(1, 5))
    experts = ranks * homes - draw(st.integers(0, ranks * homes // 2))
    spare = rng.integers(0, experts, ranks * homes - experts)
    resident = rng.permutation(np.concatenate([np.arange(experts), spare])).reshape(ranks, homes)
    popularity = rng.dirichlet(np.full(experts, draw(st.sampled_from([0.05, 0.5, 20]))))
    sizes = rng.integers(0, draw(st.sampled_from([2, 20, 5000, 10**9])), ranks) * (rng.random(ranks) < 0.8)
    width = homes if slots == "as many as homes" else draw(st.integers(0, 3)) if slots is None else slots
    return rng.multinomial(sizes, popularity), resident, rng.integers(-1, experts, (ranks, width))


def holds(experts, *tables):
    """[experts, ranks]"""
    return (np.hstack(tables)[None] == np.arange(experts)[:, None, None]).any(axis=2)


def peak(plan, expert_cost=0):
    return (plan.routes + expert_cost * (plan.routes > 0)).sum(axis=0).max()


def assert_serves_every_route_once(plan, counts, resident):
    ranks, experts = counts.shape
    assert not plan.routes[~holds(experts, resident, plan.prefetched)].any()
    shares = np.stack([plan.sent_by(rank) for rank in range(ranks)])
    assert shares.min() >= 0
    np.testing.assert_array_equal(shares.sum(axis=2), counts)
    np.testing.assert_array_equal(shares.sum(axis=0), plan.routes)


@settings(seeded, max_examples=1000)
@given(steps(slots="as many as homes"))
def test_enough_slots_give_exact_balance(step):
    counts, resident, prefetched = step
    plan = plan_step(counts, resident, prefetched, tolerance=0)
    assert peak(plan) <= -(-counts.sum() // len(counts))
    assert_serves_every_route_once(plan, counts, resident)


@seeded
@given(steps(slots="as many as homes"))
def test_the_fallback_alone_gives_exact_balance(step):
    counts, resident, prefetched = step
    slots = _exact_slots(counts, resident, prefetched, len(counts))
    plan = plan_step(counts, resident, slots, copy_cost=float("inf"))
    assert peak(plan) <= -(-counts.sum() // len(counts))


@seeded
@given(
    steps(),
    st.sampled_from([0, 0.02, 0.5]),
    st.sampled_from([0, 2.5, 100]),
    st.sampled_from([0, 1, 40]),
    st.data(),
)
def test_any_plan_is_sound(step, tolerance, copy_cost, expert_cost, data):
    counts, resident, prefetched = step
    ranks, experts = counts.shape
    nodes = data.draw(st.sampled_from([n for n in range(1, ranks + 1) if ranks % n == 0]))
    options = {"tolerance": tolerance, "copy_cost": copy_cost, "expert_cost": expert_cost, "nodes": nodes}
    arguments = [array.copy() for array in step]
    plan = plan_step(*arguments, **options)

    for passed, original in zip(arguments, step, strict=True):
        np.testing.assert_array_equal(passed, original)
    assert_serves_every_route_once(plan, counts, resident)
    again = plan_step(*step, **options)
    np.testing.assert_array_equal(again.routes, plan.routes)
    np.testing.assert_array_equal(again.prefetched, plan.prefetched)

    copies = np.argwhere(plan.prefetched != prefetched)
    in_node = holds(experts, resident).reshape(experts, nodes, -1).any(axis=2)
    for rank, slot in copies:
        expert = plan.prefetched[rank, slot]
        assert plan.routes[expert, rank] > 0
        assert expert not in resident[rank]
        assert in_node[expert, rank // (ranks // nodes)]
    without = plan_step(*step, **options | {"copy_cost": float("inf")})
    assert peak(without, expert_cost) - peak(plan, expert_cost) >= max(len(copies) * copy_cost, len(copies) > 0)


@settings(seeded, max_examples=100)
@given(steps(slots=0))
def test_without_slots_the_peak_is_the_linear_programs_rounded_up(step):
    counts, resident, prefetched = step
    counts = counts % 5000
    ranks, experts = counts.shape
    expert_of, rank_of = np.nonzero(holds(experts, resident))
    optimum = linprog(
        np.append(np.zeros(len(rank_of)), 1),
        A_ub=np.column_stack([rank_of == np.arange(ranks)[:, None], -np.ones(ranks)]),
        b_ub=np.zeros(ranks),
        A_eq=np.column_stack([expert_of == np.arange(experts)[:, None], np.zeros(experts)]),
        b_eq=counts.sum(axis=0),
    ).fun
    assert peak(plan_step(counts, resident, prefetched)) == np.ceil(optimum - 1e-6)


HOMES = [[0, 1], [2, 3]]
FREE = [[-1], [-1]]


def test_a_load_within_tolerance_gets_no_copy():
    counts = [[51, 51, 49, 49], [0, 0, 0, 0]]
    assert plan_step(counts, HOMES, FREE, tolerance=0.02).prefetched.tolist() == FREE
    assert plan_step(counts, HOMES, FREE, tolerance=0.01).prefetched.tolist() == [[-1], [0]]


def test_a_copy_must_repay_its_cost():
    counts = [[300, 0, 100, 0], [0, 0, 0, 0]]
    assert peak(plan_step(counts, HOMES, FREE, copy_cost=100)) == 200
    assert peak(plan_step(counts, HOMES, FREE, copy_cost=101)) == 300


def test_two_equally_busy_ranks_are_relieved_together():
    counts = np.diag([100, 100, 0, 0])
    assert peak(plan_step(counts, np.arange(4)[:, None], np.full((4, 1), -1), copy_cost=20)) == 50


def test_a_slot_keeps_its_expert_and_serves_for_free():
    unused = plan_step([[5, 5, 5, 5], [0, 0, 0, 0]], HOMES, [[3], [0]])
    assert unused.prefetched.tolist() == [[3], [0]]
    assert peak(plan_step([[100, 0, 0, 0], [0, 0, 0, 0]], HOMES, [[3], [0]], copy_cost=10**6)) == 50


def test_a_free_slot_is_taken_before_another_is_evicted():
    plan = plan_step([[100, 0, 0, 0], [0, 0, 0, 0]], HOMES, [[-1, -1], [1, -1]])
    assert plan.prefetched.tolist() == [[-1, -1], [1, 0]]


def test_routes_stay_on_their_own_rank_where_that_costs_nothing():
    plan = plan_step([[10, 0, 0], [10, 0, 0]], [[0, 1], [0, 2]], np.empty((2, 0)))
    assert plan.sent_by(0)[0].tolist() == [10, 0]
    assert plan.sent_by(1)[0].tolist() == [0, 10]


def test_expert_cost_wakes_each_replicated_expert_once():
    counts, both = [[2, 2], [2, 2]], [[0, 1], [0, 1]]
    assert np.count_nonzero(plan_step(counts, both, np.empty((2, 0))).routes) == 4
    assert peak(plan_step(counts, both, np.empty((2, 0)), expert_cost=100), expert_cost=100) == 104


def test_steady_traffic_needs_far_fewer_copies_than_moonep_rule():
    rng = np.random.default_rng(0)
    popularity = rng.lognormal(size=64)
    resident, prefetched = np.arange(64).reshape(8, 8), np.full((8, 2), -1)
    home, loads, ours, theirs = holds(64, resident), [], 0, 0
    for _ in range(30):
        counts = rng.multinomial(768, popularity / popularity.sum(), size=8)
        plan = plan_step(counts, resident, prefetched)
        exact = moonep_rule(counts.sum(axis=0)[:, None] * home)
        assert set(exact.sum(axis=0)) == {768}
        ours += np.count_nonzero(plan.prefetched != prefetched)
        theirs += np.count_nonzero(exact[~home])
        loads.append(plan.routes.sum(axis=0))
        prefetched = plan.prefetched
    assert balancedness(loads) >= 0.98
    assert 0 < ours <= theirs / 10


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"counts": [1, 2, 3, 4]}, r"counts must have shape \[ranks, experts\]"),
        ({"counts": [[1, 2], [3]]}, "counts .* rows differ"),
        ({"counts": np.empty((0, 4))}, "at least one rank"),
        ({"counts": [[1, 1, 1, -1]] * 2}, "counts .* negative"),
        ({"counts": [[1, 1, 1, 0.5]] * 2}, "counts must hold whole numbers"),
        ({"counts": [[1, 1, 1, np.nan]] * 2}, "counts must hold whole numbers, got nan"),
        ({"counts": [[1, 1, 1, np.inf]] * 2}, "counts must not be above"),
        ({"counts": [["1"] * 4] * 2}, "counts must hold whole numbers"),
        ({"resident": [[0, 1], [2, 4]]}, "resident must not be above 3"),
        ({"resident": [[0, 1], [2, 2]]}, "expert 3 has routes"),
        ({"resident": [[0, 1, 2, 3]]}, "resident has 1 rows"),
        ({"prefetched": [[-2], [0]]}, "prefetched must not be below -1"),
        ({"prefetched": [[-1]] * 3}, "prefetched has 3 rows"),
        ({"tolerance": -0.1}, "tolerance"),
        ({"copy_cost": float("nan")}, "copy_cost"),
        ({"expert_cost": float("inf")}, "expert_cost"),
        ({"nodes": 0}, "nodes"),
        (
            {"counts": [[1] * 3] * 3, "resident": [[0], [1], [2]], "prefetched": [[]] * 3, "nodes": 2},
            "nodes=2",
        ),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        plan_step(**{"counts": [[1] * 4] * 2, "resident": HOMES, "prefetched": FREE} | change)


@pytest.mark.parametrize("rank", [-1, 2, 0.5])
def test_sent_by_refuses_an_unknown_rank(rank):
    with pytest.raises(ValueError, match="rank must be"):
        plan_step([[1] * 4] * 2, HOMES, FREE).sent_by(rank)


def test_balancedness_scores_each_wait_by_itself():
    assert balancedness([[100, 200], [100, 200]]) == 0.75
    assert balancedness([[10, 0], [0, 10]]) == 0.5
    assert balancedness([[0, 0]]) == 1


def test_the_public_api_loads_neither_torch_nor_sglang():
    script = "import sys; from sglang_ep import *; plan_step; print({'torch', 'sglang'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.parametrize("expert_cost", [0, 1])
def test_of_equally_good_splits_the_one_that_leaves_routes_on_their_own_rank_is_taken(expert_cost):
    # Ranks 0 and 1 share experts 0 and 1. Expert 0's routes come from rank 0, and expert 1's from rank 2.
    counts = [[40, 0, 30, 0], [10, 0, 0, 0], [0, 60, 0, 0]]
    plan = plan_step(counts, [[0, 1, 2], [0, 1, 1], [3, 3, 3]], [[]] * 3, expert_cost=expert_cost)
    assert plan.routes.sum(axis=0).max() <= 71
    assert plan.routes[0, 0] >= 39


def test_of_equally_good_splits_the_one_that_stays_in_the_node_is_taken():
    counts = np.zeros((4, 2), int)
    counts[0] = 20, 30
    plan = plan_step(counts, [[0, 1], [0, 0], [0, 0], [0, 0]], [[]] * 4, nodes=2)
    assert plan.routes.sum(axis=0).tolist() == [30, 20, 0, 0]
