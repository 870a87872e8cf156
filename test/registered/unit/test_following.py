"""When `incremental` plans before its interval has ended, in a replay."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from sglang_ep import plan_placement
from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.replay import Replay
from sglang_ep.config import EpConfig, Plan
from sglang_ep.planning.cost.model import Costs
from sglang_ep.planning.loads import balancedness, rank_loads
from sglang_ep.planning.placement.simple import eplb_rule
from support.planners import plan_in_one_step

RANKS, LAYERS, EXPERTS, ROUTES = 4, 3, 32, 16384
TASKS = np.random.default_rng(0).dirichlet(np.full(EXPERTS, 1.5), (4, LAYERS))


def server(placement, move_cost=100, baseline=None, interval=5000):
    config = EpConfig(plan=Plan(incremental=True))
    deployment = Deployment(config, RANKS, 1, Costs(0, 0, move_cost), static=False, interval=interval)
    return Replay(deployment, placement, plan_in_one_step, baseline)


def fitted_to(*tasks):
    return plan_placement(TASKS[list(tasks)], ranks=RANKS)


def sglangs(load):
    return eplb_rule(load.sum(axis=0), ranks=RANKS, redundant=0)


def serve(replay, shares, phase="prefill", seed=0):
    """shares: [steps, layers, experts]. Returns each step's balancedness."""
    steps = np.random.default_rng(seed).multinomial(ROUTES, shares)
    return np.array([balancedness(replay.step(step[None], phase).routes) for step in steps])


@pytest.mark.parametrize(("phase", "within"), [("prefill", 40), ("decode", 250)])
def test_after_a_turn_the_placement_follows_long_before_the_interval_ends_and_then_stays(phase, within):
    replay = server(fitted_to(0))
    serve(replay, TASKS[[0] * 200], phase)
    assert not replay.observer.moves
    after = serve(replay, TASKS[[1] * within], phase)
    assert after[0] < 0.8 < 0.94 < after[-1]
    moves = replay.observer.moves
    serve(replay, TASKS[[1] * 400], phase)
    assert replay.observer.moves == moves


def test_a_task_that_comes_back_finds_its_placement_still_good():
    replay = server(fitted_to(0))
    serve(replay, TASKS[[0] * 100 + [1] * 100])
    assert serve(replay, TASKS[[0]])[0] > 0.92


def test_dear_moves_wait_until_the_time_that_is_lost_has_paid_for_them():
    def first_move(move_cost):
        replay = server(fitted_to(0), move_cost)
        steps = np.random.default_rng(0).multinomial(ROUTES, TASKS[[1] * 1000])
        return next(index for index, step in enumerate(steps) if replay.step(step[None], "prefill").after)

    assert first_move(100) < 30 < 100 < first_move(200_000) < 600


@pytest.mark.parametrize("seed", range(3))
def test_steps_that_vary_about_a_steady_mix_move_nothing_and_are_seldom_planned_for(seed):
    rng, replay = np.random.default_rng(seed), server(fitted_to(0, 1, 2, 3), interval=400)
    # Each rank has a prompt of one task for four steps.
    shares = TASKS[rng.integers(4, size=(400, RANKS))].mean(axis=1).repeat(4, axis=0)
    serve(replay, shares[:500], seed=seed)
    moves = replay.observer.moves
    with mock.patch.object(replay.observer, "skipped") as skipped:
        serve(replay, shares[500:], seed=seed)
    assert replay.observer.moves == moves
    assert 2 <= skipped.call_count <= 5


def test_a_placement_that_is_behind_the_baselines_is_left_at_once_though_moves_are_dear():
    def steps_behind(baseline):
        replay = server(fitted_to(0), 200_000, baseline)
        if baseline:
            replay.controller.eplb.rebalancer.baseline = SimpleNamespace(placement=baseline(TASKS[[1]]))
        theirs = balancedness(rank_loads(TASKS[1], sglangs(TASKS[[1]]), RANKS))
        return (serve(replay, TASKS[[1] * 150]) < theirs - 0.08).sum()

    assert steps_behind(sglangs) < 40 < 100 < steps_behind(None)
