"""The ranks themselves check, after every step, that each slot's tensors are those of the expert in their map."""

import re

import numpy as np
import pytest

from devtools.ranks import run_ranks
from sglang_ep.planning.loads import arrivals
from support import rebalancer_cases
from support.rebalancer_cases import MOVES_A_STEP, RANKS, shuffled


@pytest.fixture(scope="module")
def world():
    return run_ranks(RANKS, rebalancer_cases.run_all)


def sent(world, case):
    return sum(sum(rank[case].sends) for rank in world)


@pytest.mark.parametrize("case", ["reshuffle", "one rank late", "one planner slow", "updated", "updated steps apart"])
def test_hundreds_of_moves_go_a_few_a_step_and_each_layer_switches_whole_on_all_ranks_at_once(world, case):
    first = world[0][case]
    assert all(np.array_equal(rank[case].maps, first.maps) for rank in world)
    assert np.array_equal(first.maps[-1], shuffled(1))
    assert ((first.maps == shuffled(0)).all(axis=2) | (first.maps == shuffled(1)).all(axis=2)).all()
    assert {max(counts) for rank in world for counts in (rank[case].sends, rank[case].receives)} == {MOVES_A_STEP}
    # The others of the 400 and more stay within their rank.
    assert sent(world, case) >= arrivals(shuffled(0), shuffled(1), RANKS).sum() > 300


def test_all_ranks_send_at_once(world):
    by_step = np.array([rank["reshuffle"].sends for rank in world]).T
    assert by_step[by_step.any(axis=1)].mean() > 0.7 * MOVES_A_STEP


def test_each_rank_plans_only_its_share_of_the_layers(world):
    assert [rank["planned"].layers_planned for rank in world] == [[3], [3], [2], [2]]


def test_serving_goes_on_while_any_rank_is_still_planning(world):
    assert not any(world[0]["one planner slow"].sends[:20])


def test_a_weight_update_stages_the_layer_again(world):
    assert sent(world, "updated") > sent(world, "reshuffle")


def test_a_rebalance_is_logged_in_one_line(world):
    line = world[0]["planned"].line
    before, after, moves = re.fullmatch(
        r".*balancedness (\S+) -> (\S+), (\d+) moves, \S+ MB, \S+ s \(.*\)", line
    ).groups()
    assert float(before) < 0.7 < 0.95 < float(after)
    assert int(moves) == sent(world, "planned")


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("one planner fails", "on rank 2, the planner failed (out of memory)"),
        ("an expert is lost", "does not have a slot for every expert"),
        ("one planner blocks", "did not finish in 0.2 s"),
    ],
)
def test_a_rejected_plan_changes_neither_maps_nor_weights(world, case, cause):
    assert cause in world[0][case].line
    for rank in world:
        assert (rank[case].maps == shuffled(0)).all()
        assert not any(rank[case].sends)


def test_a_blocked_planner_is_counted_and_the_next_round_goes_ahead(world):
    for rank in world:
        assert rank["one planner blocks"].late == {"placement": 1}
        assert (rank["the round after"].maps[-1] == shuffled(1)).all()


def test_switching_off_gives_up_the_layers_that_have_not_moved(world):
    assert "given up" in world[0]["switched off"].line
    for rank in world:
        first, *others = rank["switched off"].maps[-1].tolist()
        assert (first, others) == (shuffled(1)[0].tolist(), shuffled(0)[1:].tolist())


def test_a_time_out_names_the_peer():
    assert (
        "rank 0 could not exchange an expert with rank 1 within 0.3 s"
        in run_ranks(2, rebalancer_cases.wait_for_a_silent_peer)[0]
    )
