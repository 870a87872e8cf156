import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_ep import plan_placement, plan_step
from sglang_ep.planning.loads import arrivals, balancedness, rank_loads

seeded = settings(max_examples=300, derandomize=True, deadline=None, database=None)


def balance(load, placement, ranks):
    return balancedness(rank_loads(load, placement, ranks))


def moves(before, after, ranks):
    return arrivals(before, after, ranks).sum()


def skewed(layers, experts, seed=0, sigma=0.8):
    return np.random.default_rng(seed).lognormal(7, sigma, (layers, experts)).round()


def twins(placement, ranks):
    """[layers] slots that repeat an expert on their rank."""
    rows = np.sort(np.reshape(placement, (len(placement), ranks, -1)))
    return (rows[..., 1:] == rows[..., :-1]).sum(axis=(1, 2))


@st.composite
def cases(draw):
    """A load, the layout, and any placement that has every expert, twins and split groups included."""
    nodes = draw(st.integers(1, 3))
    ranks, groups = nodes * draw(st.integers(1, 4)), nodes * draw(st.integers(1, 3))
    experts = groups * draw(st.integers(1, 5))
    slots = ranks * (-(-experts // ranks) + draw(st.integers(0, 2)))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    shape = draw(st.sampled_from([(3, experts), (3, 3, experts), (40, 3, experts)]))
    load = rng.lognormal(3, draw(st.sampled_from([0, 0.5, 3])), shape).round() * (rng.random(shape) < 0.8)
    load[..., 0, :] *= draw(st.booleans())
    current = [rng.permutation([*range(experts), *rng.integers(experts, size=slots - experts)]) for _ in range(3)]
    layout = {"ranks": ranks, "redundant": slots - experts, "nodes": nodes}
    return load, layout | {"groups": draw(st.sampled_from([None, groups]))}, np.array(current)


def assert_sound(placement, load, layout):
    experts, nodes = load.shape[-1], layout["nodes"]
    assert placement.shape == (3, experts + layout["redundant"])
    assert all(set(row) == set(range(experts)) for row in placement.tolist())
    if layout["groups"] and nodes > 1:
        for row in placement[load.reshape(-1, 3, experts).any(axis=(0, 2))]:
            by_node = [set(part // (experts // layout["groups"])) for part in np.split(row, nodes)]
            assert sum(map(len, by_node)) == layout["groups"]


def forced_twins(load, layout):
    experts = load.shape[-1] // (layout["nodes"] if layout["groups"] else 1)
    return max(load.shape[-1] + layout["redundant"] - experts * layout["ranks"], 0)


@seeded
@given(cases())
def test_a_fresh_plan_is_sound_and_has_no_twin_that_is_not_forced(case):
    load, layout, _ = case
    placement = plan_placement(load, **layout)
    assert_sound(placement, load, layout)
    assert (twins(placement, layout["ranks"]) == forced_twins(load, layout)).all()
    assert np.array_equal(placement, plan_placement(load, **layout))


@seeded
@given(cases(), st.sampled_from([None, 0, 1, 3, 10]), st.sampled_from([0, 0.005, 0.2]))
def test_a_plan_from_current_keeps_slots_and_its_limit_and_is_no_worse(case, max_moves, tolerance):
    load, layout, current = case
    ranks, untouched = layout["ranks"], (load.copy(), current.copy())
    placement = plan_placement(load, **layout, current=current, max_moves=max_moves, tolerance=tolerance)
    assert np.array_equal(load, untouched[0])
    assert np.array_equal(current, untouched[1])
    assert_sound(placement, load, layout if max_moves is None else layout | {"groups": None})
    if max_moves is not None:
        assert moves(current, placement, ranks) <= max_moves
    if not layout["groups"] and len(load) < 40:
        assert balance(load, placement, ranks) >= balance(load, current, ranks) - 1e-9

    changed = (placement != current).any(axis=1)
    assert not changed[~load.reshape(-1, *load.shape[-2:]).any(axis=(0, 2))].any()
    assert (twins(placement, ranks)[changed] == forced_twins(load, layout)).all()
    for old, new in zip(current.reshape(3 * ranks, -1), placement.reshape(3 * ranks, -1), strict=True):
        assert set(old[old == new]) == set(old) & set(new)


@seeded
@given(cases())
def test_a_plan_needs_no_move_for_the_load_that_it_was_made_for(case):
    load, layout, _ = case
    load = load.reshape(-1, *load.shape[-2:]).sum(axis=0)
    placement = plan_placement(load, **layout)
    again = plan_placement(load, **layout, current=placement)
    assert moves(placement, again, layout["ranks"]) == 0 or (
        balance(load, again, layout["ranks"]) > balance(load, placement, layout["ranks"])
    )


@pytest.mark.parametrize("seed", range(12))
def test_a_small_plan_is_near_the_best_there_is(seed):
    load, pairs = skewed(1, 5, seed), list(itertools.combinations(range(5), 2))
    every = (np.ravel(choice) for choice in itertools.combinations_with_replacement(pairs, 4))
    best = max(balance(load, [placement], 4) for placement in every if len(set(placement)) == 5)
    assert balance(load, plan_placement(load, ranks=4, redundant=3), 4) >= 0.99 * best


def test_replica_counts_are_searched_together_with_the_placement():
    load = [[600, 560, 120, 120, 20, 10, 10, 10]]
    # Counts chosen first, and then packed, give 232.
    assert rank_loads(load, plan_placement(load, ranks=8, redundant=8), 8).max() <= 205


@pytest.mark.parametrize(("ranks", "most_moves"), [(8, 0.05), (32, 0.2), (144, 0.6)])
@pytest.mark.parametrize("tolerance", [0.005, 0.05])
def test_after_drift_it_comes_within_tolerance_of_a_fresh_plan_in_few_moves(ranks, most_moves, tolerance):
    load, layout = skewed(6, 256), {"ranks": ranks, "redundant": 32}
    drifted, current = load * skewed(6, 256, seed=1, sigma=0.3), plan_placement(load, **layout)
    placement = plan_placement(drifted, **layout, current=current, tolerance=tolerance)
    assert balance(drifted, placement, ranks) >= balance(drifted, plan_placement(drifted, **layout), ranks) - tolerance
    assert 0 < moves(current, placement, ranks) <= most_moves * current.size


def test_scarce_moves_go_to_the_layer_where_they_gain_most():
    load, current = [[12, 11, 10, 9], [900, 900, 1, 1], [30, 30, 1, 1]], [[0, 1, 2, 3]] * 3
    assert arrivals(current, plan_placement(load, ranks=2, current=current, max_moves=3), 2).sum(axis=1).tolist() == [
        0,
        2,
        0,
    ]


def test_one_hot_expert_is_not_put_twice_on_a_rank():
    load = [[100, 1, 1, 1]]
    for current in (None, [[0, 0, 1, 0, 2, 3]]):
        assert twins(plan_placement(load, ranks=2, redundant=2, current=current), 2) == 0


def test_two_nearly_equal_loads_that_swap_order_move_nothing():
    load = skewed(1, 64)
    load[0, :2] = 5000, 5001
    current = plan_placement(load, ranks=8, redundant=8)
    load[0, :2] = 5001, 5000
    assert np.array_equal(plan_placement(load, ranks=8, redundant=8, current=current), current)


@pytest.mark.parametrize("repeats", [1, 200])
@pytest.mark.parametrize("current", [None, [list(range(8))]])
def test_steps_are_balanced_and_not_only_their_total(repeats, current):
    steps = np.tile([[[10] * 4 + [0] * 4], [[0] * 4 + [10] * 4]], (repeats, 1, 1))
    assert balance(steps, [list(range(8))], 2) == 0.5
    assert balance(steps, plan_placement(steps, ranks=2, current=current), 2) == 1


def test_steps_of_several_subjects_do_better_than_their_total_on_further_steps():
    rng, subjects = np.random.default_rng(0), skewed(4, 64)
    first, later = rng.poisson(subjects[rng.integers(4, size=(2, 100))])[:, :, None]
    by_step, by_total = (plan_placement(load, ranks=8, redundant=8) for load in (first, first.sum(axis=0)))
    assert balance(later, by_step, 8) > balance(later, by_total, 8) + 0.05


def test_no_moves_are_spent_on_the_noise_of_many_steps():
    load = skewed(4, 128)
    steps = np.random.default_rng(0).poisson(load / 100, (1000, *load.shape))
    current = plan_placement(load, ranks=8, redundant=16)
    assert moves(current, plan_placement(steps, ranks=8, redundant=16, current=current), 8) <= 0.02 * current.size


def test_moves_stay_within_a_node_where_that_does_as_well():
    load, layout = skewed(8, 128), {"ranks": 16, "redundant": 16}
    drifted, current = load * skewed(8, 128, seed=1, sigma=0.15), plan_placement(load, **layout)
    crossing = [moves(current, plan_placement(drifted, **layout, nodes=n, current=current), 4) for n in (1, 4)]
    assert crossing[1] < 0.6 * crossing[0]


def test_whole_groups_change_node_when_the_load_calls_for_it():
    load, current = np.repeat([[9, 9, 1, 1]], 4, axis=1), [list(range(16))]
    placement = plan_placement(load, ranks=4, nodes=2, groups=4, current=current)
    assert (balance(load, placement, 4), moves(current, placement, 2)) == (1, 8)


def test_replicas_link_every_rank():
    (placement,) = plan_placement(skewed(1, 256), ranks=16, redundant=32).reshape(1, 16, -1)
    linked = np.array([[bool(set(one) & set(other)) for other in placement] for one in placement])
    assert np.linalg.matrix_power(linked, 16).all()
    # So a batch that is heavy on one rank's own experts can still be levelled.
    counts = np.zeros((16, 256), int)
    counts[0] = skewed(1, 256)[0]
    counts[0, placement[0]] = counts[0, placement[0]] * 1.2
    assert balancedness(plan_step(counts, placement, np.empty((16, 0), int)).routes.sum(axis=0)) > 0.999


@pytest.mark.parametrize(
    ("load", "options", "message"),
    [
        ([1, 2], {}, r"load must have shape .* got \(2,\)"),
        ([[]], {}, "none of them 0"),
        ([[1, 2], [3]], {}, "rows differ"),
        ([["a", "b"]], {}, "must hold numbers"),
        ([[1, np.nan]], {}, r"load is NaN at \[0, 1\]"),
        ([[1, 2], [-1, 2]], {}, r"load is negative at \[1, 0\]"),
        ([[np.inf, 1]], {}, "load is infinite"),
        ([[1, 2]], {"ranks": 0}, "ranks must be"),
        ([[1] * 8], {"ranks": 3, "redundant": 2}, "try 1 or 4"),
        ([[1, 2]], {"redundant": -2}, "redundant must be"),
        ([[1] * 6], {"ranks": 6, "nodes": 4}, "nodes=4 does not divide"),
        ([[1] * 6], {"nodes": 2, "groups": 3}, "groups=3"),
        ([[1] * 6], {"groups": 4}, "groups=4"),
        ([[1, 2]], {"current": [[0, 1, 1, 0]]}, r"current must have shape \(1, 2\)"),
        ([[1, 2]], {"current": [[0, 2]]}, "current must not be above 1"),
        ([[1, 2]], {"current": [[1, 1]]}, "no slot for expert 0 in layer 0"),
        ([[1, 2]], {"tolerance": -1}, "tolerance"),
        ([[1, 2]], {"current": [[0, 1]], "max_moves": -1}, "max_moves"),
    ],
)
def test_bad_input_is_a_value_error_that_says_which(load, options, message):
    with pytest.raises(ValueError, match=message):
        plan_placement(load, **{"ranks": 2} | options)
