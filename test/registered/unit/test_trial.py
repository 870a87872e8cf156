"""The baseline's schedule, a trial's, and its estimate, with no device and no other process."""

import itertools
from functools import partial
from unittest import mock

import numpy as np
import pytest

from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.interfaces import Requests
from sglang_ep.balancing.replay import Replay
from sglang_ep.balancing.trial import BINS, Step, TrialResults, add_latency
from sglang_ep.cli import trial
from sglang_ep.config import EpConfig, Plan
from sglang_ep.planning.cost.model import Costs
from sglang_ep.planning.placement.simple import eplb_rule
from support.planners import plan_in_one_step

LAYERS, RANKS = 6, 4
LOAD, OTHER = np.random.default_rng(0).lognormal(5, 1, (2, LAYERS, 16)).astype(int)
sglangs = partial(eplb_rule, ranks=RANKS, redundant=4)


def server(interval=20, algorithm=lambda load: sglangs(load.sum(axis=0)), threshold=1.0, requests=False, **options):
    config = EpConfig(plan=Plan(balanced=True, incremental=True, requests=requests), **options)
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


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_the_baseline_rebalances_as_sglang_does_and_follows_the_load(phase):
    ask(replay := server(), "baseline")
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


@pytest.mark.parametrize("steps_back", [2, 3])
def test_a_second_trial_under_off_keeps_the_placement_that_the_first_was_going_back_to(steps_back):
    serve(replay := server(eplb_max_moves_per_step=1), 150)
    ask(replay, "off")
    before, requests = serve(replay, 1)[-1], replay.controller.requests
    requests.ask_trial(600)
    while serve(replay, 1, OTHER)[0][1] != "measuring":
        pass
    requests.end_trial()
    assert serve(replay, steps_back + 1)[-1][3], "the experts are back already"
    requests.ask_trial(600)
    serve(replay, 10)
    requests.end_trial()
    assert serve(replay, 80)[-1] == before


def test_where_requests_are_balanced_the_queues_get_time_to_settle():
    (replay := server(interval=10_000, requests=True)).controller.requests.ask_trial(600)
    stages = [(side, stage) for side, stage, *_ in serve(replay, 420)]
    runs = [(stage, len(list(run))) for (_, stage), run in itertools.groupby(stages)][:-1]
    assert {steps for stage, steps in runs if stage == "settling"} == {24}
    assert {steps % 64 for stage, steps in runs if stage == "measuring"} == {0}


def test_a_rank_obeys_only_the_requests_that_all_have_had():
    requests = Requests("on")
    requests.ask_mode("off")
    requests.ask_trial(5)
    trial = requests.trial
    requests.ask_mode("baseline")
    assert [requests.take(count) for count in (0, 2, 2, 3)] == [
        (None, None),
        ("off", trial),
        (None, None),
        ("baseline", None),
    ]
    assert not trial.running


def tried(block, seed, pairs=12, steps=48, requests=False, latencies=lambda rng, ours: ()):
    """Run a trial on a fake clock until it is sure.

    block: gives some steps' seconds and tokens, and any further fields of theirs, from a generator, a side and a count.
    """
    rng, results = np.random.default_rng(seed), TrialResults(1, requests)
    for pair in range(pairs):
        counts = np.zeros((2, 2, BINS + 1))
        for turn, ours in enumerate(rng.permutation(2)):
            for fields in np.transpose(np.broadcast_arrays(*block(rng, ours, steps, 2 * pair + turn))).tolist():
                results.add(Step("prefill", bool(ours), *fields))
            for seconds in latencies(rng, ours):
                add_latency(counts[ours, 0], seconds)
        results.end_pair(counts)
        if results.figures["sure"]:
            break
    return results.figures


def usual(rng, steps, size=1.0, noise=0.05):
    tokens = rng.uniform(100, 4000, steps) * size
    return (0.02 + tokens / 1e4) * rng.lognormal(0, noise, steps), tokens


def equal(rng, ours, steps, _):
    return usual(rng, steps)


def smaller_batches(rng, ours, steps, _):
    return usual(rng, steps, 0.96**ours, noise=0.01)


def bursts(rng, ours, steps, _):
    """A whole block has far larger steps, or a slower host."""
    seconds, tokens = usual(rng, steps, rng.choice([0.2, 1, 4]))
    return seconds * rng.lognormal(0, 0.05) / 1.15**ours, tokens


def drift(rng, ours, steps, block):
    seconds, tokens = usual(rng, steps)
    return seconds * 1.03**block / 0.9**ours, tokens


def stalls(rng, ours, steps, _):
    return 0.1 * rng.lognormal(0, 0.02, steps) * np.where(rng.random(steps) < 0.01, 15, 1) ** ours / 1.06**ours, 1000


def rare_long_prompts(rng, ours, steps, _):
    long = rng.random(steps) < 0.03
    seconds = np.where(long, *[(3, 0.1), (1, 0.12)][ours]) * rng.lognormal(0, 0.02, steps)
    return seconds, np.where(long, 30_000, 500)


@pytest.mark.parametrize(
    ("block", "truth"),
    [
        (equal, 1),
        (smaller_batches, 1),
        (bursts, 1.15),
        (drift, 0.9),
        (stalls, 1.06 / 1.14),
        (rare_long_prompts, (0.97 * 0.1 + 0.03 * 3) / (0.97 * 0.12 + 0.03)),
    ],
)
def test_a_trial_is_never_sure_and_wrong(block, truth):
    trials = [tried(block, seed, pairs=8) for seed in range(100)]
    found = [each["overall"] for each in trials]
    assert sum(each["low"] <= truth <= each["high"] for each in found) >= 90
    assert np.median([each["speed_up"] for each in found]) == pytest.approx(truth, rel=0.03)
    if truth != 1:
        assert sum(each["faster"] == ("baseline" if truth > 1 else "on") for each in trials) <= 2


@pytest.mark.parametrize(("block", "faster"), [(stalls, "baseline"), (rare_long_prompts, "on"), (bursts, "on")])
def test_a_longer_trial_finds_the_faster_side(block, faster):
    assert [tried(block, seed, 30, 128)["faster"] for seed in range(3)] == [faster] * 3


@pytest.mark.parametrize(
    ("decode_steps", "decode_pairs", "faster"), [(0, 0, "on"), (100, 8, "on"), (2000, 8, "baseline"), (500, 3, None)]
)
def test_the_faster_side_is_that_for_all_the_traffic(decode_steps, decode_pairs, faster):
    """Our prefill steps save 15 ms of 100, and our decode steps lose 2 ms of 20."""
    results = TrialResults(1)
    for pair in range(8):
        for ours in (False, True):
            for _ in range(100):
                results.add(Step("prefill", ours, 0.1 - 0.015 * ours, 1000))
            for _ in range(decode_steps * (pair < decode_pairs)):
                results.add(Step("decode", ours, 0.02 + 0.002 * ours, 50))
        results.end_pair(np.zeros((2, 2, BINS + 1)))
    assert results.figures["faster"] == faster


def test_a_side_that_cuts_its_batches_pays_for_its_further_steps_and_earns_its_cache_hits():
    def cutting(cached):
        def block(rng, ours, steps, _):
            tokens = rng.uniform(1500, 2500, steps) * (2 - ours)
            return 0.1 + tokens / 1e4, tokens, 0, tokens * cached * ours, 0, True

        return block

    # The baseline does 4,000 tokens in 0.5 s, and our side 2,000 in 0.3 s.
    assert tried(cutting(0), 0, requests=True)["overall"]["speed_up"] == pytest.approx(5 / 6, rel=0.01)
    figures = tried(cutting(0.5), 0, requests=True)
    assert figures["overall"]["speed_up"] == pytest.approx(1.5 * 5 / 6, rel=0.01)
    seen = figures["clients"]["prefill_tokens_per_second"]
    assert [seen[side]["value"] for side in ("baseline", "on")] == pytest.approx([8000, 10_000], rel=0.01)


def test_the_latencies_intervals_hold_the_truth():
    def latencies(rng, ours):
        return rng.exponential(0.5 * 0.8**ours, 100)

    trials = [tried(equal, seed, 8, 4, latencies=latencies)["clients"] for seed in range(40)]
    for name, truth in (("first_token_mean_ms", 500), ("first_token_p99_ms", 500 * np.log(100))):
        for column, own in {"baseline": truth, "on": 0.8 * truth, "ratio": 0.8}.items():
            assert sum(each[name][column]["low"] <= own <= each[name][column]["high"] for each in trials) >= 34
    assert trials[0].keys() == {"first_token_mean_ms", "first_token_p99_ms"}


def test_the_cost_is_the_time_lost_to_the_slower_side_and_between_the_blocks():
    def block(rng, ours, steps, _):
        measured = np.arange(steps) >= steps // 4
        return np.where(measured, 0.2 - 0.1 * ours, 0.3), 1000, 0, 0, 0, False, measured

    spent = 0.25 * 0.3 + 0.75 * 0.15
    assert tried(block, 0)["cost"]["share"] == pytest.approx(1 - 0.1 / spent)


def test_it_cannot_tell_from_few_pairs_and_is_sure_of_no_gain_only_once_that_is_precise():
    few = tried(bursts, 0, pairs=3)
    assert (few["sure"], few["faster"], few["prefill"]["speed_up"], few["decode"]["steps"]) == (False, None, None, 0)
    assert not tried(equal, 0)["sure"]
    assert tried(equal, 0, steps=200)["sure"]
    assert tried(lambda rng, ours, steps, _: (0.3 - 0.1 * ours, [1000] * steps), 0)["pairs"] == 8


def watched(overall, stall=0.0):
    """Return the command's result for a server whose trial of 100 s and 500 steps has found that."""
    options = {"ep_dispatch_algorithm": "balanced", "ep_num_redundant_experts": 8, "enable_waterfill": True}
    options |= {"enable_eplb": True, "eplb_algorithm": "incremental", "eplb_rebalance_num_iterations": 1000}
    status = {"why_no_trial": None, "trial": None, "steps": 0, "mode": "on", "moves": 0, "version": "1"}
    status |= {"options": options, "costs": {}, "sglang_stall_seconds": stall}
    found = {"number": 1, "running": False, "overall": dict(zip(("low", "speed_up", "high"), overall, strict=True))}
    client = mock.Mock(url="http://server", server_info=lambda: {"model_path": "model"}, set_state=lambda **_: [True])
    client.ep_status.side_effect = [[status], [status | {"trial": found, "steps": 500}]]
    watch = trial._Watch(client, 100)
    with mock.patch.object(trial.time, "monotonic", side_effect=[0, 100]):
        watch.start()
        watch.look()
    return watch.result(keep_faster=True)


@pytest.mark.parametrize(
    ("overall", "advice"),
    [
        ((None, None, None), "--seconds 400, or under more traffic"),
        ((1, 1.1, 1.21), "--seconds 20"),
        ((0.99, 1, 1.01), "within 2% of each other"),
        ((0.8, 1, 1.25), "even the longest trial would not tell"),
    ],
)
def test_a_trial_that_cannot_tell_gives_a_next_step_and_keeps_the_mode(overall, advice):
    result = watched(overall)
    assert (advice in result["next_step"], result["mode"]) == (True, "on")


def test_the_result_says_what_the_baseline_does_not_reproduce():
    notes = " ".join(watched((0.9, 1, 1.1), stall=2.0)["notes"])
    assert all(words in notes for words in ("8 replicas, and no LPLB", "--ep-baseline-waterfill", "36 s an hour"))
