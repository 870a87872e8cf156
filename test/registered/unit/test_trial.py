"""The baseline's schedule, a trial's, and its estimate, with no device and no other process."""

import itertools
from functools import partial
from unittest import mock

import numpy as np
import pytest

from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.replay.replay import Replay
from sglang_ep.balancing.requests import Requests
from sglang_ep.balancing.trial.estimate import Step
from sglang_ep.balancing.trial.results import TrialResults
from sglang_ep.config import EpConfig, Plan
from sglang_ep.planning.cost.model import Costs
from sglang_ep.planning.placement.eplb_rule import eplb_rule
from support.planners import plan_in_one_step

LAYERS, RANKS = 6, 4
LOAD, OTHER = np.random.default_rng(0).lognormal(5, 1, (2, LAYERS, 16)).astype(int)
sglangs = partial(eplb_rule, ranks=RANKS, redundant=4)


def server(interval=20, algorithm=lambda load: sglangs(load.sum(axis=0)), threshold=1.0, **options):
    config = EpConfig(plan=Plan(balanced=True, incremental=True), **options)
    deployment = Deployment(config, RANKS, 1, Costs(0, 0, 1), interval=interval, threshold=threshold)
    times = mock.Mock(take_fit=lambda: None, is_sure=lambda: False)
    return Replay(deployment, np.tile(np.arange(20) % 16, (LAYERS, 1)), plan_in_one_step, algorithm, times)


def serve(replay, steps, load=LOAD, phase="prefill"):
    """Returns each step's side, stage, placement, and whether experts moved after it."""
    seen, controller = [], replay.controller
    for _ in range(steps):
        held = by_rank(replay.holdings.placements)
        moved = bool(replay.step(load[None], phase, scored=False).after)
        seen.append((controller.serving, controller.trial and controller.trial.stage, held, moved))
    return seen


def by_rank(placement):
    return np.sort(np.reshape(placement, (LAYERS, RANKS, -1))).tobytes()


def ask(replay, mode):
    replay.controller.requests.ask_mode(mode)


@pytest.mark.parametrize("mode", ["baseline", "shadow"])
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_the_baseline_rebalances_as_sglang_does_and_follows_the_load(mode, phase):
    ask(replay := server(), mode)
    assert not any(moved for *_, moved in serve(replay, 20, phase=phase))
    assert serve(replay, 15, phase=phase)[-1][2] == by_rank(sglangs(LOAD))
    assert replay.holdings.paused
    assert replay.observer.last_rebalance["by_sglang"]
    assert serve(replay, 80, OTHER, phase)[-1][2] == by_rank(sglangs(OTHER))


def test_going_back_and_forth_does_not_wait_for_an_interval():
    replay = server(interval=100)
    ours = serve(replay, 130)[-1][2]
    ask(replay, "baseline")
    assert serve(replay, 6)[-1][2] == by_rank(sglangs(LOAD)) != ours
    ask(replay, "on")
    assert serve(replay, 6)[-1][2] == ours


def test_on_knows_the_baselines_placement_and_moves_nothing_for_it():
    replay = server()
    with mock.patch.object(replay, "baseline_changed") as told:
        settled = serve(replay, 120)[60:]
    assert by_rank(told.call_args.args[0]) == by_rank(sglangs(LOAD))
    assert not any(moved for *_, moved in settled)


def test_a_pace_that_is_given_holds_for_the_baseline_too():
    ask(replay := server(eplb_max_moves_per_step=1), "baseline")
    assert max(float(replay.step(LOAD[None], "prefill").after) for _ in range(40)) == 1


def test_the_baseline_keeps_to_sglangs_threshold():
    ask(replay := server(threshold=0.3), "baseline")
    assert not any(moved for *_, moved in serve(replay, 50))


def test_a_baseline_that_would_lose_an_expert_is_refused():
    with pytest.raises(ValueError, match="a slot for every expert"):
        serve(server(algorithm=lambda load: sglangs(load[0]) % 15), 50)


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_a_trial_measures_each_side_on_its_own_placement_in_pairs_of_random_order(phase):
    ask(replay := server(interval=10_000), "baseline")
    replay.controller.requests.ask_trial(600)
    seen = serve(replay, 2400 if phase == "decode" else 340, phase=phase)
    measured = [step for step in seen if step[1] == "measuring"]
    assert not any(moved for *_, moved in measured)
    assert {held for side, _, held, _ in measured if side == "baseline"} == {by_rank(sglangs(LOAD))}
    (ours,) = {held for side, _, held, _ in measured if side == "on"}
    assert ours not in (by_rank(sglangs(LOAD)), seen[0][2])
    length = 64 if phase == "decode" else 8
    sides = np.reshape([side == "on" for side, *_ in measured[: 20 * length]], (10, 2, length))
    assert (sides == sides[..., :1]).all()
    assert set(map(tuple, sides[..., 0].tolist())) == {(False, True), (True, False)}


def test_a_long_trial_plans_both_sides_again():
    (replay := server(interval=60)).controller.requests.ask_trial(600)
    serve(replay, 100)
    later = serve(replay, 250, OTHER)[-60:]
    assert {held for *what, held, _ in later if what == ["baseline", "measuring"]} == {by_rank(sglangs(OTHER))}


@pytest.mark.parametrize("mode", ["on", "baseline", "off"])
@pytest.mark.parametrize("steps", [1, 3, 7, 20, 33, 50])
def test_at_its_deadline_a_trial_goes_back_to_the_mode_and_the_placement(mode, steps):
    replay = server(interval=50)
    ask(replay, "on" if mode == "off" else mode)
    serve(replay, 130)
    ask(replay, mode)
    before = serve(replay, 1)[-1]
    replay.controller.requests.ask_trial(600)
    serve(replay, steps)
    replay.controller.requests.trial.deadline = 0
    assert serve(replay, 8)[-1] == before
    assert replay.controller.mode == mode


@pytest.mark.parametrize("steps", range(1, 40, 3))
def test_off_ends_a_trial_and_its_moves_at_once(steps):
    serve(replay := server(), 30)
    replay.controller.requests.ask_trial(600)
    serve(replay, steps)
    ask(replay, "off")
    assert {(side, stage, moved) for side, stage, _, moved in serve(replay, 30)} == {("off", None, False)}


def test_a_rank_obeys_only_the_requests_that_all_have_had():
    requests = Requests("on")
    requests.ask_mode("off")
    requests.ask_trial(5)
    trial = requests.trial
    requests.ask_mode("shadow")
    assert [requests.take(count) for count in (0, 2, 2, 3)] == [
        (None, None),
        ("off", trial),
        (None, None),
        ("shadow", None),
    ]
    assert not trial.running


def tried(speed_up, seed, noise=0.1, most_pairs=30, larger_on=1.0, sizes=(100, 4000)):
    """Run a trial until it is sure. The host's speed wanders, so that neighbouring steps share their noise."""
    rng, results, wander = np.random.default_rng(seed), TrialResults(1), 0
    for _ in range(most_pairs):
        for ours, _ in itertools.product(rng.permutation([False, True]), range(8)):
            tokens, wander = int(rng.uniform(*sizes) * larger_on**ours), 0.9 * wander + rng.normal(0, noise / 2)
            seconds = (0.02 + tokens / 1e4) * np.exp(wander + rng.normal(0, noise / 2)) / speed_up**ours
            results.add("prefill", Step(bool(ours), seconds, tokens, tokens // 2, 0))
        results.end_pair()
        if results.figures["sure"]:
            break
    return results.figures


@pytest.mark.parametrize("speed_up", [1, 1.3])
def test_the_interval_holds_the_truth_though_noise_lasts_and_the_trial_stops_by_itself(speed_up):
    found = [tried(speed_up, seed, most_pairs=12)["prefill"] for seed in range(100)]
    assert 90 <= sum(each["low"] <= speed_up <= each["high"] for each in found) < 100
    assert np.mean([each["speed_up"] for each in found]) == pytest.approx(speed_up, abs=0.015)


def test_a_side_that_gets_larger_batches_is_not_slower_for_that():
    found = tried(1, 0, noise=0.01, larger_on=1.5)["prefill"]
    assert 0.98 < found["low"] < 1 < found["high"] < 1.02


def test_it_cannot_tell_from_few_pairs_or_with_no_steps_of_like_size():
    few, unlike = tried(1.3, 0, most_pairs=3), tried(1.3, 0, larger_on=8, sizes=(100, 110))
    for figures in (few, unlike):
        assert (figures["sure"], figures["prefill"]["speed_up"], figures["decode"]["steps"]) == (False, None, 0)
    assert (few["prefill"]["steps"] > 0, unlike["prefill"]["steps"]) == (True, 0)


def test_it_is_sure_of_a_large_gain_soon_and_of_no_gain_only_once_that_is_precise():
    assert tried(1.5, 0, noise=0.03)["pairs"] == 6
    assert not tried(1, 0)["sure"]
    assert tried(1, 0, noise=0.005)["sure"]
