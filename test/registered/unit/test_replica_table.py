"""Decode's table, as planned."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmark.bench_split import decode_times
from sglang_ep import plan_placement
from sglang_ep.planning.dispatch.replica_table import TURNS, plan_table


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.integers(1, 9), st.integers(1, 5), st.sampled_from([0, 0.01, 3, 1e6]), st.sampled_from([0, 150]), st.data())
def test_a_route_stays_with_its_expert_and_every_rank_plans_the_same(ranks, width, scale, expert_cost, data):
    experts = data.draw(st.integers(1, ranks * width))
    rng = np.random.default_rng(data.draw(st.integers(0, 999)))
    placements = rng.permuted(np.resize(np.arange(experts), ranks * width)[None].repeat(2, axis=0), axis=1)
    load = rng.lognormal(sigma=2, size=(2, experts)) * scale
    table = plan_table(load, placements, ranks, expert_cost)
    for placement, entries in zip(placements, table, strict=True):
        assert entries.shape == (experts, TURNS)
        assert (placement[entries] == np.arange(experts)[:, None]).all()
    assert np.array_equal(table, plan_table(load, placements, ranks, expert_cost))


def test_a_light_expert_wakes_one_replica_and_a_heavy_one_is_split():
    placement = np.array([[0, 1, 0, 2]])
    assert set(plan_table(np.array([[10, 30, 5]]), placement, 2, 150)[0, 0]) == {2}
    heavy = plan_table(np.array([[1600, 800, 5]]), placement, 2, 150)[0, 0]
    assert np.bincount(heavy).tolist() == [15, 0, 45]


@pytest.mark.parametrize("ranks", [8, 16])
def test_from_earlier_steps_it_keeps_most_of_what_planning_each_step_saves(ranks):
    rng = np.random.default_rng(ranks)
    fitted = rng.lognormal(sigma=0.7, size=(12, 256))
    placements = plan_placement(fitted, ranks=ranks, redundant=32)
    dynamic, planned, table = decode_times(fitted * rng.lognormal(sigma=0.3, size=fitted.shape), placements, ranks, 512)
    assert dynamic - table >= 0.8 * (dynamic - planned) > 0
