"""Placements, rebalances and prefetch slots that are planned from tokens. Each is judged on tokens it has not seen."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_ep import plan_placement
from sglang_ep.formats.trace import count_routes
from sglang_ep.planning.cost.crossings import unit_of
from sglang_ep.planning.loads import arrivals
from sglang_ep.planning.placement.rebalance import RebalancePolicy
from sglang_ep.planning.slots import SlotPolicy
from sglang_ep.planning.traffic.layer_traffic import LayerTraffic, TimeModel
from sglang_ep.planning.traffic.rebalance import slots_by_time
from sglang_ep.simulator.tokens import Router, draw_tokens
from support.topics import EXPERTS, load_of, served, topic_tokens

FITTED, LATER = topic_tokens(4000), topic_tokens(8000, seed=1)[:, 0]
IN_ORDER = np.arange(EXPERTS)[None]


def plan(tokens=FITTED, **options):
    return plan_placement(load_of(tokens), tokens=tokens, **options)


@pytest.mark.parametrize(("nodes", "redundant", "shared"), [(1, 0, True), (1, 8, False), (2, 0, False), (4, 8, True)])
def test_experts_that_are_chosen_together_come_to_share_a_unit(nodes, redundant, shared):
    layout = {"ranks": 8, "nodes": nodes, "redundant": redundant}
    placements = plan(**layout, shared=shared), plan_placement(load_of(FITTED), **layout)
    (peak, links), (counted_peak, counted_links) = (served(LATER, own, 8, nodes, shared=shared) for own in placements)
    assert links < 0.8 * counted_links
    assert peak < 1.08 * counted_peak


def test_with_no_price_or_no_tokens_to_trust_the_plan_is_that_for_the_counts():
    by_chance = topic_tokens(300, liking=0)
    for tokens, cost in ((FITTED, 0), (FITTED[:100], None), (np.full_like(FITTED, -1), None), (FITTED[:0], None)):
        given = plan_placement(load_of(FITTED), ranks=4, tokens=tokens, crossing_cost=cost)
        assert np.array_equal(given, plan_placement(load_of(FITTED), ranks=4))
    current = plan_placement(load_of(FITTED), ranks=4)
    assert np.array_equal(plan_placement(load_of(FITTED), ranks=4, tokens=by_chance, current=current), current)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.sampled_from([(2, 1), (4, 2), (6, 3)]), st.integers(0, 2), st.booleans(), st.booleans(), st.integers(0, 999))
def test_the_guarantees_hold_with_tokens(layout, spare, grouped, moved, seed):
    (ranks, nodes), rng = layout, np.random.default_rng(seed)
    tokens = np.argsort(rng.gumbel(size=(300, 2, 12)) + rng.normal(size=(3, 2, 12)).repeat(100, axis=0) * 3)[..., :3]
    tokens[rng.random(tokens.shape) < 0.1] = -1
    options = {"ranks": ranks, "nodes": nodes, "redundant": spare * ranks, "groups": 6 if grouped else None}
    if moved:
        options |= {"current": plan_placement(rng.random((2, 12)), **options), "max_moves": int(rng.integers(20))}
    load, given = count_routes(tokens, 12), tokens.copy()
    placement = plan_placement(load, tokens=tokens, shared=seed % 2, **options)
    assert np.array_equal(tokens, given)
    assert np.array_equal(placement, plan_placement(load, tokens=tokens, shared=seed % 2, **options))
    for layer in placement:
        assert set(layer) == set(range(12))
        if grouped and nodes > 1:
            assert sum(len(set(node // 2)) for node in layer.reshape(nodes, -1)) == 6
        else:
            assert all(len(set(rank)) == len(rank) for rank in layer.reshape(ranks, -1))
    if moved:
        moves = arrivals(options["current"], placement, ranks).sum()
        assert moves == (options["current"] != placement).sum() <= options["max_moves"]


def test_from_a_placement_that_fits_nothing_moves_and_a_few_moves_buy_part_of_the_gain():
    fitted, few = plan(ranks=4, current=IN_ORDER), plan(ranks=4, current=IN_ORDER, max_moves=14)
    times = [served(LATER, own, 4).sum() for own in (fitted, few, IN_ORDER)]
    assert times[0] < times[1] < 0.98 * times[2]
    assert np.array_equal(plan(topic_tokens(4000, seed=2), ranks=4, current=fitted), fitted)


@pytest.mark.parametrize("tokens", [FITTED[:, 0], FITTED.repeat(2, 1), FITTED + 1, FITTED - 2, FITTED / 3, [[[0]], []]])
def test_bad_tokens_are_named(tokens):
    with pytest.raises(ValueError, match="tokens"):
        plan_placement(load_of(FITTED), ranks=4, tokens=tokens)


@pytest.mark.parametrize(("nodes", "redundant"), [(1, 0), (1, 8), (4, 8)])
def test_the_searchs_estimate_is_near_what_the_routing_gives(nodes, redundant):
    price, layout = 1 if nodes == 1 else 6, {"ranks": 8, "nodes": nodes, "redundant": redundant}
    traffic = LayerTraffic(TimeModel(8, unit_of(8, nodes), price), load_of(LATER[:, None]), LATER)
    for (slots,) in (plan(**layout), plan_placement(load_of(FITTED), **layout)):
        assert traffic.time(slots) == pytest.approx(served(LATER, slots, 8, nodes) @ [1, price], rel=0.1)


def rebalance(current, tokens, move_cost=1):
    policy = RebalancePolicy(4, move_cost, split=True, time_model=TimeModel(4, 1, 1))
    return policy.decide(policy.plan(load_of(tokens)[None], current, tokens.swapaxes(0, 1)), current, 10)


def test_an_even_load_is_rebalanced_for_its_crossings_once_and_only_if_that_repays_the_moves():
    first = rebalance(IN_ORDER, FITTED)
    gained = served(LATER, IN_ORDER, 4).sum() / served(LATER, first.placement, 4).sum()
    assert not first.skipped
    assert first.speed_up == pytest.approx(gained, rel=0.03)
    assert gained > 1.15
    assert all(rebalance(first.placement, topic_tokens(4000, seed=seed)).skipped for seed in range(2, 8))
    assert rebalance(IN_ORDER, FITTED, move_cost=1000).skipped == "not_worth_it"


@pytest.mark.parametrize("tokens", [700, 4000])
def test_tokens_that_are_together_by_chance_move_nothing_however_cheap_a_move_is(tokens):
    """A cost of exactly 0 is a user's order to take any gain."""
    assert all(rebalance(IN_ORDER, topic_tokens(tokens, seed=seed, liking=0), 1e-9).skipped for seed in range(8))


def test_the_cheapest_part_of_a_gain_is_taken_first():
    cheap, dear = (rebalance(IN_ORDER, FITTED, move_cost).placement for move_cost in (1, 140))
    assert 0 < arrivals(IN_ORDER, dear, 4).sum() < 0.7 * arrivals(IN_ORDER, cheap, 4).sum()


def steps_of_tasks(tasks, count, seed):
    """Returns [count, tokens, 1, TOP_K]. A step has one task, whose tokens like only two of the 8 sets of experts."""
    rng = np.random.default_rng(seed)
    return np.array([topic_tokens(1024, seed=100 * seed + step, among=tasks[rng.integers(4)]) for step in range(count)])


def test_experts_are_not_grouped_where_they_would_get_busy_in_the_same_steps():
    tasks = np.arange(8).reshape(4, 2)
    fitted, later = steps_of_tasks(tasks, 32, 0), steps_of_tasks(tasks, 16, 1)
    load, sample = np.stack(list(map(load_of, fitted))), np.concatenate(fitted)[::4]
    plans = [plan_placement(load, ranks=4, tokens=sample), plan_placement(load, ranks=4)]
    plans.append(plan_placement(load.sum(axis=0), ranks=4, tokens=sample))
    ours, by_counts, by_totals = (np.mean([served(step[:, 0], own, 4).sum() for step in later]) for own in plans)
    assert ours <= 1.01 * by_counts
    assert ours < 0.9 * by_totals


@pytest.mark.parametrize(("copy_cost", "filled"), [(0, True), (1e6, False)])
def test_slots_cut_the_crossings_of_an_even_load_if_the_copies_repay(copy_cost, filled):
    policy, empty = SlotPolicy(tolerance=0.02, copy_cost=copy_cost, nodes=2), np.full((4, 2), -1)
    held = np.hstack((IN_ORDER.reshape(4, -1), empty))
    slots = slots_by_time(policy, TimeModel(4, 2, 9), load_of(FITTED), FITTED[:, 0], held, empty, 10)
    before, after = (served(LATER, np.hstack((held[:, :-2], own)), 4, 2) @ [1, 9] for own in (empty, slots))
    assert (slots >= 0).any() == filled
    assert (after < 0.95 * before) == filled


def test_drawn_tokens_keep_the_load_and_the_routers_limit_on_groups():
    rng = np.random.default_rng(0)
    load = rng.lognormal(sigma=0.5, size=256)
    tokens = draw_tokens(load, Router(8, 8, 4), 8192, rng)
    assert {len(set(token)) for token in tokens} == {8}
    assert max(len(set(token // 32)) for token in tokens) == 4
    assert np.abs(np.bincount(tokens.ravel(), minlength=256) / tokens.size - load / load.sum()).sum() < 0.1
