"""`plan_slots`, and the server's policy round it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numba import njit

from sglang_ep import plan_slots, split_routes
from sglang_ep.planning.loads import balancedness
from sglang_ep.planning.slots import SlotPolicy, make_links, strain, strain_change, toggle
from sglang_ep.planning.transfers import copy_sources, link_time

RESIDENT, EMPTY = np.arange(128).reshape(8, 16), np.full((8, 2), -1)


def draw(seed, steps, routes=50_000):
    rng = np.random.default_rng(seed)
    shares = rng.lognormal(sigma=0.7, size=RESIDENT.size)
    return rng.multinomial(routes, shares / shares.sum(), steps)


def balance(steps, slots, resident=RESIDENT):
    return balancedness([split_routes(step, np.hstack((resident, slots))).sum(axis=0) for step in steps])


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.sampled_from([1, 2, 4, 6]), st.integers(1, 4), st.integers(0, 3), st.integers(0, 9999), st.data())
def test_copies_are_allowed_ones_and_no_more_than_asked_for(ranks, width, slots, seed, data):
    rng, experts = np.random.default_rng(seed), data.draw(st.integers(1, ranks * width + 2))
    resident, before = rng.integers(experts, size=(ranks, width)), rng.integers(-1, experts, (ranks, slots))
    scale = data.draw(st.sampled_from([0, 1e-3, 5, 1e12]))
    load = scale * rng.random((data.draw(st.integers(1, 11)), experts)) ** 4 * np.isin(np.arange(experts), resident)
    nodes, most = data.draw(st.sampled_from([1, ranks // 2 or 1, ranks])), data.draw(st.none() | st.integers(0, 3))
    given_slots, after = before.copy(), plan_slots(load, resident, before, nodes=nodes, max_copies=most)
    assert np.array_equal(before, given_slots)
    assert np.array_equal(after, plan_slots(load.tolist(), resident.tolist(), before, nodes=nodes, max_copies=most))
    assert (after.shape, after.dtype) == (before.shape, np.int64)
    assert (after != before).sum() <= (after.size if most is None else most)
    for rank, slot in np.argwhere(after != before):
        assert after[rank, slot] in resident.reshape(nodes, -1)[rank * nodes // ranks]
        assert [*resident[rank], *after[rank]].count(after[rank, slot]) == 1


def test_a_hot_expert_is_copied_to_the_idle_rank():
    assert plan_slots([90, 10], [[0], [1]], [[-1], [-1]], max_copies=1).tolist() == [[-1], [0]]


@pytest.mark.parametrize("seed", range(4))
def test_the_slots_even_out_later_steps_and_then_keep_their_experts(seed):
    earlier, later = np.split(draw(seed, 16), 2)
    slots = plan_slots(earlier, RESIDENT, EMPTY)
    assert balance(later, EMPTY) < 0.87
    assert balance(later, slots) > 0.995
    assert (plan_slots(later, RESIDENT, slots) != slots).sum() <= 2


def test_a_change_of_load_takes_fewer_copies_than_the_first_fill():
    slots, other = plan_slots(draw(0, 8), RESIDENT, EMPTY), draw(1, 8)
    changed = plan_slots(other, RESIDENT, slots)
    assert balance(other, slots) < 0.97
    assert balance(other, changed) > 0.99
    assert (changed != slots).sum() < (slots >= 0).sum()


@njit
def strains(load, held, expert, rank):
    links = make_links(load, held, 0.01)
    before, change = strain(links), strain_change(links, expert, rank)
    toggle(links, expert, rank)
    return before, before + change, strain(links)


def test_the_closed_form_equals_the_inverted_matrix():
    load, held = np.array([1.2, 0.3, 0.9, 0.2, 0.4]), np.array([[0, 1, 2], [2, 3, 0], [4, 0, -1]])

    def by_definition(held):
        holds = (held == np.arange(5)[:, None, None]).any(axis=2) * 1.0
        shares = holds / holds.sum(axis=1, keepdims=True)
        laplacian = sum(
            400 * weight * (np.diag(on) - np.outer(on, on) / on.sum()) for weight, on in zip(load, holds, strict=True)
        )
        inverse, surplus = np.linalg.inv(np.eye(3) + laplacian), load @ shares - 1
        return surplus @ inverse @ surplus + 0.01 * inverse.trace()

    for expert, rank, row, entry in ((2, 2, 2, 2), (0, 1, 2, -1), (1, 2, 2, 1)):
        after = held.copy()
        after[rank, row] = entry
        expected = by_definition(held), by_definition(after), by_definition(after)
        assert strains(load, held, expert, rank) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"load": [[[1, 2]]]}, r"load must have shape \[experts\] or \[steps, experts\]"),
        ({"load": [1, -2]}, "load is negative"),
        ({"load": [1, np.nan]}, "load is NaN"),
        ({"load": [1, 2, 3]}, "expert 2 has routes in load"),
        ({"resident": [[0], [2]]}, "resident must not be above 1"),
        ({"prefetched": [[-1]]}, "one row for each rank"),
        ({"prefetched": [[-2], [0]]}, "prefetched must not be below -1"),
        ({"nodes": 3}, "nodes"),
        ({"max_copies": -1}, "max_copies"),
    ],
)
def test_a_bad_argument_is_named(changes, named):
    with pytest.raises(ValueError, match=named):
        plan_slots(**{"load": [1, 2], "resident": [[0], [1]], "prefetched": [[-1], [-1]]} | changes)


def planned(steps, slots=EMPTY, **options):
    policy = SlotPolicy(**{"tolerance": 0.02, "copy_cost": 0} | options)
    return policy.plan(steps[-8:], RESIDENT, slots, horizon=len(steps))


def test_a_copy_leaves_its_node_only_if_it_repays_the_dearer_link():
    steps = draw(0, 200) * np.repeat([2, 1], 64)
    # The experts of the first node, which is twice as busy, that are in the second's slots.
    crossed = [
        np.isin(planned(steps, copy_cost=1000, nodes=2, far=far)[4:], RESIDENT[:4]).sum() for far in (1, 11, 10**5)
    ]
    assert crossed[0] >= crossed[1] > crossed[2] == 0
    assert (planned(steps, copy_cost=1000, nodes=2, far=10**5) >= 0).any()


def test_a_rank_that_sends_to_many_is_charged_for_all_of_it():
    steps = np.full((1, 128), 100)
    steps[0, 0] = 4000
    cheap, dear = (planned(steps, copy_cost=cost, shared=True) for cost in (0, 600))
    # Each rank receives only one or two, so that the receivers' time alone would not tell these apart.
    assert link_time(copy_sources(RESIDENT, cheap, 8), 8, 1) > 3 >= link_time(copy_sources(RESIDENT, dear, 8), 8, 1) > 0


def test_a_copy_must_repay_its_cost_over_the_steps_that_the_load_has_lasted():
    steps = draw(0, 200, routes=2000)
    assert (planned(steps[:2], copy_cost=1000) < 0).all()
    assert balance(steps[:8], planned(steps, copy_cost=1000)) > balance(steps[:8], EMPTY) + 0.1
    assert (planned(steps, read_cost=1000) < 0).all()


def test_a_shared_slot_must_repay_its_copy_in_every_step_or_is_emptied():
    small, large = draw(0, 200, routes=2000), draw(0, 1, routes=400_000)
    slots = planned(large, copy_cost=1000, shared=True)
    assert balance(large, slots) > 0.97
    assert (planned(small, slots, copy_cost=1000, shared=True) < 0).all()


def test_full_slots_are_left_alone_within_the_tolerance():
    slots, other = plan_slots(draw(0, 8), RESIDENT, EMPTY), draw(1, 8)
    slots = np.where(slots < 0, np.roll(RESIDENT, 1, axis=0)[:, :2], slots)
    assert (planned(other, slots, tolerance=0.5) == slots).all()
    assert (planned(other, slots) != slots).any()


def test_ranks_that_are_linked_already_still_get_a_slot_for_an_expert_that_is_hot_in_other_steps():
    turning = [[10**4, 0], [0, 10**4]] * 4
    assert plan_slots(turning, [[0], [1]], [[1], [-1]]).tolist() == [[1], [0]]
