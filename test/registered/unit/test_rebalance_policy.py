"""When a rebalance is worth it, and the parts of one that need no other rank."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sglang.srt.eplb import expert_location

from sglang_ep.eplb.migration import layer_moves
from sglang_ep.eplb.steps import Window
from sglang_ep.eplb.window import LoadWindow
from sglang_ep.planning.metrics import balancedness, rank_loads
from sglang_ep.planning.plain_dispatch import slots_of_experts, static_targets
from sglang_ep.planning.rebalance import RebalancePolicy

IN_ORDER = np.tile(np.arange(16), (2, 1))


def window(rates, steps, seed=0):
    """[8 parts, layers, experts] for `rates` routes a step."""
    return np.random.default_rng(seed).poisson(np.array(rates) * steps / 8, (8, *np.shape(rates))), steps


def test_a_nearly_even_load_over_a_short_interval_is_skipped_with_the_reason():
    policy = RebalancePolicy(ranks=4, move_cost=32)
    decisions = [policy.decide(*window(np.full((2, 16), 4), 10, seed), IN_ORDER) for seed in range(60)]
    assert {decision.skipped for decision in decisions} == {"not_worth_it"}
    assert "will not repay the moves" in decisions[0].why
    assert all(np.array_equal(decision.placement, IN_ORDER) for decision in decisions)


def test_skew_that_lasts_is_mended_once_it_has_repaid_the_moves_and_only_in_its_layer():
    policy, rates = RebalancePolicy(ranks=4, move_cost=200), [[4] * 16, [8] * 4 + [3] * 12]
    decisions = (policy.decide(*window(rates, 4, seed), IN_ORDER) for seed in range(100))
    waited, decision = next((count, found) for count, found in enumerate(decisions) if not found.skipped)
    assert 3 < waited < 30
    assert (decision.placement != IN_ORDER).any(axis=1).tolist() == [False, True]
    assert decision.after > decision.before


@pytest.mark.parametrize(
    ("rates", "threshold", "reason"),
    [([0] * 16, 1, "no_load"), ([1e5] * 16, 1, "balanced"), ([1200] * 4 + [1000] * 12, 0.8, "balanced")],
)
def test_no_load_and_a_good_balance_are_skipped(rates, threshold, reason):
    policy = RebalancePolicy(ranks=4, move_cost=0, threshold=threshold)
    assert policy.decide(*window([rates] * 2, 100), IN_ORDER).skipped == reason


def test_the_window_has_every_step_in_a_bounded_size():
    meter, routes = SimpleNamespace(listeners=[]), SimpleNamespace(result=lambda: np.array([[35, 5]]))
    counts = LoadWindow(1, 2, 5000, meter, SimpleNamespace(afterwards=lambda function: function()))
    # The last of 140 windows is still open.
    meter.end_window = lambda: meter.listeners[0](Window("decode", 5, routes))
    for _ in range(139):
        meter.end_window()
    taken, steps = counts.take()
    assert (taken.shape, taken[:3, 0].tolist(), steps) == ((8, 1, 2), [[4375, 625], [525, 75], [0, 0]], 700)
    assert counts.take()[0].sum(axis=0).tolist() == [[35, 5]]


def test_under_static_dispatch_the_balance_is_the_one_that_static_has():
    # Expert 0 is on two of three ranks. Even shares would be perfect, but the third rank sends to only one of them.
    placement, load = np.array([[0, 1, 0, 2, 3, 4]]), np.array([[[600, 0, 0, 300, 0]]])
    assert balancedness(rank_loads(load, placement, 3)) == 1
    assert RebalancePolicy(3, 1e9).decide(load, 1, placement).skipped == "balanced"
    decision = RebalancePolicy(3, 1e9, static=True).decide(load, 1, placement)
    assert (decision.before, decision.skipped) == (0.75, "not_worth_it")
    assert "at balancedness 0.750" in decision.why


def test_the_maps_of_a_layer_are_those_that_sglang_builds():
    placement = np.random.default_rng(0).permutation([*range(12), 3, 3, 7, 0])
    theirs = expert_location._compute_logical_to_all_physical_map(torch.from_numpy(placement)[None], 12, 4, None)[0]
    table = slots_of_experts(placement, 12)
    assert table[:, :3].tolist() == theirs.tolist()
    assert (table[:, 3:] == -1).all()


def test_static_dispatch_takes_the_nearest_replica_and_shares_the_other_ranks_out():
    placement = np.array([0, 1, 0, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 1, 13])
    targets = static_targets(placement, 8, 2)
    assert (placement[targets] == np.arange(14)).all()
    assert targets[:2, 0].tolist() == [0, 2]
    assert np.bincount(targets[:, 0])[[0, 2]].tolist() == [4, 4]
    assert targets[:, 1].tolist() == [1] * 4 + [14] * 4


def test_an_expert_comes_from_its_own_node_where_it_can():
    old, new = np.array([0, 1, 2, 3, 4, 0, 5, 6]), np.array([0, 1, 2, 3, 4, 6, 5, 0])
    assert set(layer_moves(old, new, ranks=4, nodes=2)) == {(3, 1, 2, 1), (2, 1, 3, 1)}
