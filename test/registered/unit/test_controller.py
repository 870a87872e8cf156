"""The controller's schedules, with no device and no other process."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.eplb.migration import MoveOrder, staging_rows
from sglang_ep.balancing.moonep.ahead import COPIES_A_STEP
from sglang_ep.balancing.replay import Replay
from sglang_ep.config import EpConfig, Plan
from sglang_ep.planning.cost.model import Costs
from sglang_ep.planning.loads import arrivals, balancedness
from support.planners import plan_in_one_step

MOONEP, INCREMENTAL, EVERYTHING = Plan(True, True), Plan(incremental=True), Plan(True, True, True)


def server(plan, layers=2, ranks=4, experts=16, plan_steps=plan_in_one_step, options=(), **deployment):
    """Copies and moves are free, and the experts start in order."""
    deployment = Deployment(EpConfig(plan=plan, **dict(options)), ranks, 1, Costs(0, 0, 0), **deployment)
    return Replay(deployment, np.tile(np.arange(experts), (layers, 1)), plan_steps)


def serve(replay, steps, phase="prefill", hot=(0, 1, 2)):
    """Returns each step's work."""
    counts = np.full((1, len(replay.holdings.held), replay.holdings.experts), 100)
    counts[..., list(hot)] = 1000
    return [replay.step(counts, phase) for _ in range(steps)]


def first(steps, test):
    return next(index for index, work in enumerate(steps) if test(work))


@pytest.mark.parametrize(
    ("plan", "options", "lengths"),
    [
        (INCREMENTAL, {}, [4, 8, 16, 32, 32]),
        (MOONEP, {}, [4, *[8] * 11]),
        (MOONEP, {"moonep_slot_memory": "shared"}, [4, 8, 16, 32, 32]),
    ],
)
def test_decodes_windows_grow_and_stay_short_for_slots(plan, options, lengths):
    replay = server(plan, options=options)
    with mock.patch.object(replay.controller, "_observe") as observed:
        serve(replay, 50, "decode")
        serve(replay, 1)
        serve(replay, 42, "decode")
    windows = [call.args[0] for call in observed.call_args_list]
    assert [window.steps for window in windows if window.phase == "decode"] == lengths
    assert [window.steps for window in windows if window.phase == "prefill"] == [1]
    assert all(window.routes.result()[0, 0] == 1000 * window.steps for window in windows)


@pytest.mark.parametrize("plan_steps", [1, 5])
def test_slots_serve_after_a_window_the_plan_and_a_vote(plan_steps):
    steps = serve(server(MOONEP, plan_steps=lambda *_: plan_steps), 12)
    assert first(steps, lambda work: work.copies.any()) == 1 + plan_steps
    assert first(steps, lambda work: balancedness(work.routes) > 0.9) == 2 + plan_steps


@pytest.mark.parametrize("settled", range(64, 72))
def test_a_decode_servers_slots_follow_a_change_within_16_steps_and_have_settled_by_24(settled):
    replay = server(MOONEP, plan_steps=lambda *_: 2)
    before = balancedness(serve(replay, settled, "decode")[-1].routes)
    after = [balancedness(work.routes) for work in serve(replay, 24, "decode", hot=(13, 14, 15))]
    assert after[0] < before - 0.3
    assert after[15] > 1.3 * after[0]
    assert after[-1] > 0.95 * before


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_a_rank_sends_and_receives_only_a_few_copies_after_a_step(phase):
    replay, budget = server(MOONEP, layers=40, ranks=8), COPIES_A_STEP[phase]
    with mock.patch.object(replay, "fill_slots") as filled:
        serve(replay, 60, phase, hot=(0,))
    steps = [np.concatenate(list(call.args[0].values())) for call in filled.call_args_list]
    assert max(np.bincount(copies[:, side]).max() for copies in steps for side in (0, 2)) == budget
    assert ((replay.holdings.prefetched == 0).sum(axis=(1, 2)) >= 3).all()


def test_a_rebalance_comes_after_its_interval_and_the_next_interval_after_it():
    replay = server(INCREMENTAL, layers=6, options={"eplb_max_moves_per_step": 1}, interval=10)
    steps = []
    while not replay.observer.last_rebalance:
        steps += serve(replay, 1)
    moving = [index for index, work in enumerate(steps) if work.after]
    assert moving == list(range(11, 11 + replay.observer.last_rebalance["steps"]))
    assert {float(steps[index].after) for index in moving} == {1}
    assert replay.observer.last_rebalance["moves"] == arrivals([range(16)] * 6, replay.holdings.placements, 4).sum()
    later = serve(replay, 12, hot=(0, 5, 6, 7, 9))
    assert first(later, lambda work: work.after) == 11


@pytest.mark.parametrize("mode", ["off", "baseline"])
@pytest.mark.parametrize("steps", range(1, 12))
def test_from_any_step_another_mode_stops_every_copy_and_move_and_on_resumes(mode, steps):
    replay = server(EVERYTHING, layers=6, options={"eplb_max_moves_per_step": 1}, interval=3)
    serve(replay, steps)
    replay.controller.requests.ask_mode(mode)
    held = replay.holdings.held.copy()
    assert not any(work.after for work in serve(replay, 20, hot=(7, 9)))
    assert (replay.controller.mode, replay.controller.since, replay.holdings.paused) == (mode, steps, True)
    assert np.array_equal(replay.holdings.held, held)
    replay.controller.requests.ask_mode("on")
    assert balancedness(serve(replay, 40, hot=(7, 9))[-1].routes) > 0.95


@pytest.mark.parametrize("memory", ["per-layer", "shared"])
def test_an_update_empties_the_slots_and_drops_the_plan_that_is_under_way(memory):
    replay = server(MOONEP, options={"moonep_slot_memory": memory})
    serve(replay, 9)
    assert (replay.holdings.prefetched >= 0).any()
    serve(replay, 1, hot=(15,))
    replay.controller.weights_changed()
    serve(replay, 2)
    assert (replay.holdings.prefetched == -1).all()
    assert balancedness(serve(replay, 8)[-1].routes) > 0.9


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.sampled_from([1, 2, 4, 6]), st.integers(1, 5), st.integers(1, 6), st.none() | st.integers(1, 3), st.randoms())
def test_a_migration_keeps_to_its_budget_and_its_staging_and_brings_every_expert(ranks, width, budget, most, random):
    rng, slots = np.random.default_rng(random.getrandbits(32)), ranks * width
    experts = rng.integers(1, slots + 1)
    old, new = rng.permuted(np.tile(np.arange(slots) % experts, (2, 5, 1)), axis=2)
    migration, held, staged = MoveOrder(old, new, ranks, max(ranks // 2, 1), budget, most), old.copy(), {}
    while not migration.done:
        batch, layers = migration.advance()
        moves = np.concatenate(list(batch.values()))
        between = moves[moves[:, 0] != moves[:, 2]]
        assert max(np.bincount(between[:, side], minlength=1).max() for side in (0, 2)) <= budget
        for layer, own in batch.items():
            for source, row, target, home in own:
                staged[layer, target * width + home] = held[layer, source * width + row]
        assert np.bincount([slot // width for _, slot in staged]).max() <= staging_rows(width, budget)
        assert len(layers) <= (most or budget)
        for layer, slot in [key for key in staged if key[0] in layers]:
            held[layer, slot] = staged.pop((layer, slot))
    assert np.array_equal(held, new)


@pytest.mark.parametrize(("ranks", "share"), [(32, 0.25), (144, 0.35)])
def test_thousands_of_moves_take_under_a_hundred_steps(ranks, share):
    rng, old = np.random.default_rng(0), np.tile(np.arange(288) % 256, (58, 1))
    new = old.copy()
    for layer in new:
        changed = rng.random(288) < share
        layer[changed] = rng.permutation(layer[changed])
    migration, steps = MoveOrder(old, new, ranks, 8, EpConfig.eplb_max_moves_per_step), 0
    while not migration.done:
        migration.advance()
        steps += 1
    assert migration.moves > 3700
    assert steps <= 100


def test_a_plan_that_only_leaves_slots_empty_copies_nothing():
    replay = server(MOONEP)
    serve(replay, 20)
    filled = replay.holdings.prefetched.copy()
    assert (filled >= 0).any()
    replay.controller.slots.fill_with(np.full_like(filled, -1))
    serve(replay, 1)
    np.testing.assert_array_equal(replay.holdings.prefetched, filled)
