"""When a rebalance is worth it, and the parts of one that need no other rank."""

from concurrent.futures import Future

import numpy as np
import pytest
import torch
from sglang.srt.eplb import expert_location

from sglang_ep.balancing.eplb.history import MEMORY_STEPS, LoadHistory, steps_of
from sglang_ep.balancing.windows import Window, summed
from sglang_ep.planning.dispatch.plain import slots_of_experts, static_targets
from sglang_ep.planning.loads import balancedness, rank_loads
from sglang_ep.planning.placement.rebalance import RebalancePolicy
from sglang_ep.planning.transfers import layer_moves, link_time

IN_ORDER = np.tile(np.arange(16), (2, 1))


def decide(policy, load, steps, placement=IN_ORDER):
    return policy.decide(policy.plan(load, placement), placement, steps)


def decisions_on(policy, rates, steps, rounds):
    """One for each interval of so many steps, with `rates` routes a step."""
    history, rng = LoadHistory(2, 16, MEMORY_STEPS), np.random.default_rng(0)
    for _ in range(rounds):
        for routes in rng.poisson(rates, (steps, 2, 16)):
            history.add(Window("prefill", 1, summed(routes)))
        yield decide(policy, steps_of(history.parts, np.arange(2)).round().astype(int), history.steps)


def test_a_nearly_even_load_over_a_short_interval_is_skipped_with_the_reason():
    policy = RebalancePolicy(ranks=4, move_cost=32)
    decisions = list(decisions_on(policy, 4, 10, 60))
    assert {decision.skipped for decision in decisions} == {"not_worth_it"}
    assert "will not repay the moves" in decisions[0].why
    assert all(np.array_equal(decision.placement, IN_ORDER) for decision in decisions)


def test_skew_that_lasts_is_mended_once_it_has_repaid_the_moves_and_only_in_its_layer():
    policy, rates = RebalancePolicy(ranks=4, move_cost=200), [[4] * 16, [8] * 4 + [3] * 12]
    decisions = decisions_on(policy, rates, 4, 100)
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
    assert next(decisions_on(policy, rates, 100, 1)).skipped == reason


def test_the_history_has_every_step_in_a_bounded_size_and_waits_for_no_sum():
    history, late, both = LoadHistory(1, 2, 5000), Future(), np.array([0])
    for routes in [summed(np.array([[35, 5]]))] * 70 + [late] + [summed(np.array([[35, 5]]))] * 69:
        history.add(Window("decode", 5, routes))
    late.set_result(np.array([[35, 5]]))
    assert (len(history.parts), history.steps) == (32, 700)
    assert all(part.of_layers(both).tolist() == [[7 * part.steps, part.steps]] for part in history.parts)


def test_the_history_keeps_how_steps_differ_though_their_sums_are_alike():
    history, rng = LoadHistory(1, 2, 5000), np.random.default_rng(0)
    for hot in (hots := rng.integers(2, size=2000)):
        history.add(Window("prefill", 1, summed(np.roll([[90, 10]], hot))))
    steps = steps_of(history.parts, np.array([0]))[:, 0]
    np.testing.assert_allclose(steps.sum(axis=0), np.bincount(hots) @ [[90, 10], [10, 90]])
    assert (steps.max(axis=1) / steps.sum(axis=1)).min() > 0.75


def test_a_load_is_remembered_for_a_thousand_steps_or_until_a_rebalance():
    history = LoadHistory(1, 1, MEMORY_STEPS)
    for _ in range(300):
        history.add(Window("decode", 8, summed(np.array([[8]]))))
    assert 1000 <= history.steps == sum(part.of_layers(np.array([0])).sum() for part in history.parts) < 1100
    history.forget()
    assert (history.parts, history.steps) == ((), 0)


def test_under_static_dispatch_the_balance_is_the_one_that_static_has():
    # Expert 0 is on two of three ranks. Even shares would be perfect, but the third rank sends to only one of them.
    placement, load = np.array([[0, 1, 0, 2, 3, 4]]), np.array([[[600, 0, 0, 300, 0]]])
    assert balancedness(rank_loads(load, placement, 3)) == 1
    assert decide(RebalancePolicy(3, 1e9), load, 1, placement).skipped == "balanced"
    decision = decide(RebalancePolicy(3, 1e9, static=True), load, 1, placement)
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
    assert layer_moves(old, new, ranks=4, node_size=2).tolist() == [[3, 1, 2, 1], [2, 1, 3, 1]]


def test_copies_take_as_long_as_the_busiest_senders_or_receivers_links():
    # Rank 0 sends to itself, within its node and out of it, and rank 2 gets one more from its own node.
    copies = np.array([[0, 0, 0, 1], [0, 0, 1, 0], [0, 1, 1, 1], [0, 0, 2, 0], [3, 0, 2, 1]])
    assert [link_time(copies[rows], 2, far=10) for rows in (slice(None), slice(3, None), [0], [])] == [12, 11, 0, 0]


def test_a_move_within_a_node_is_made_where_one_between_nodes_would_not_repay():
    load = np.tile([300] * 4 + [100] * 4 + [200] * 8, (8, 2, 1))
    near, far = (decide(RebalancePolicy(4, 5000, nodes=2, far=far), load, 8).skipped for far in (10, 1))
    assert (near, far) == ("", "not_worth_it")
