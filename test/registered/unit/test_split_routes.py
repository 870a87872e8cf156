"""`split_routes`, the public statement of the local split."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_ep import plan_placement, plan_step, split_routes


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.integers(1, 12), st.integers(1, 5), st.sampled_from([0, 1, 30, 10**4, 10**9]), st.data())
def test_every_route_is_computed_once_on_a_rank_that_holds_its_expert(ranks, width, scale, data):
    rng, experts = np.random.default_rng(data.draw(st.integers(0, 9999))), data.draw(st.integers(1, 12))
    resident = rng.integers(-1, experts, (ranks, width))
    holds = (resident == np.arange(experts)[:, None, None]).any(axis=2)
    counts = (rng.random(experts) ** 3 * (scale + 1)).astype(np.int64) * holds.any(axis=1)
    nodes = data.draw(st.sampled_from([n for n in range(1, ranks + 1) if ranks % n == 0]))
    options = {"rank": data.draw(st.none() | st.integers(0, ranks - 1)), "nodes": nodes}
    given_counts, split = counts.copy(), split_routes(counts, resident, **options)
    assert (split.shape, split.dtype) == ((experts, ranks), np.int64)
    assert np.array_equal(split.sum(axis=1), given_counts)
    assert split.min() >= 0
    assert not split[~holds].any()
    assert np.array_equal(split, split_routes(counts.tolist(), resident.tolist(), **options))
    optimum = _optimum(np.eye(ranks, 1, dtype=int) * counts, resident)
    assert split.sum(axis=0).max() <= 1.02 * optimum + width


def _optimum(counts, resident):
    """The lowest peak. counts: [ranks, experts]. An empty slot holds one more expert, which has no routes."""
    filled = np.where(resident < 0, counts.shape[1], resident)
    return plan_step(np.pad(counts, ((0, 0), (0, 1))), filled, np.empty((len(counts), 0))).routes.sum(axis=0).max()


def test_a_replica_takes_what_evens_the_ranks_out():
    assert split_routes([90, 10], [[0, 1], [0, -1]]).tolist() == [[40, 50], [10, 0]]
    assert split_routes([100, 10], [[0, 1], [1, -1]]).tolist() == [[100, 0], [0, 10]]


def test_routes_pass_along_a_chain_of_replicas():
    assert split_routes([150, 100, 50], [[0, -1], [0, 1], [1, 2]]).sum(axis=0).tolist() == [100, 100, 100]


def test_a_tie_goes_to_the_source_and_then_to_its_node():
    everywhere, ends = [[0]] * 4, [[0], [-1], [-1], [0]]
    assert [split_routes([1], everywhere, rank=rank)[0].argmax() for rank in range(4)] == [0, 1, 2, 3]
    assert [split_routes([1], ends, rank=rank, nodes=2)[0].argmax() for rank in range(4)] == [0, 0, 3, 3]
    assert split_routes([2], everywhere, rank=3, nodes=2).tolist() == [[0, 0, 1, 1]]
    assert split_routes([5, 5, 5, 5], [[0, 1, 2, 3]] * 2).sum(axis=0).tolist() == [10, 10]


@pytest.mark.parametrize(("ranks", "shortfall"), [(8, 0.002), (16, 0.006), (32, 0.012)])
def test_ranks_that_each_even_their_own_routes_come_near_the_optimum_over_all(ranks, shortfall):
    rng = np.random.default_rng(ranks)
    fitted = rng.lognormal(sigma=0.8, size=(8, 256))
    drifted, placements = (
        fitted * rng.lognormal(sigma=0.3, size=fitted.shape),
        plan_placement(fitted, ranks=ranks, redundant=32),
    )
    local = optimum = 0
    for load, resident in zip(drifted, placements.reshape(8, ranks, -1), strict=True):
        counts = rng.multinomial(32768, load / load.sum(), size=ranks)
        local += sum(split_routes(own, resident, rank=rank) for rank, own in enumerate(counts)).sum(axis=0).max()
        optimum += _optimum(counts, resident)
    assert 0 <= 8 * 32768 * (1 / optimum - 1 / local) <= shortfall


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"counts": [[1, 2]]}, "counts must have shape"),
        ({"counts": []}, "counts must have shape"),
        ({"counts": [1, -2]}, "counts must not be below"),
        ({"counts": [1, 0.5]}, "counts must hold whole"),
        ({"counts": [1, 2**40]}, "counts must not be above"),
        ({"resident": [0, 1]}, "resident must have shape"),
        ({"resident": [[0], [2]]}, "resident must not be above"),
        ({"resident": [[0], [-1]]}, "expert 1 has routes"),
        ({"rank": 2}, "rank must be"),
        ({"nodes": 3}, "nodes must be"),
        ({"resident": [[0], [1], [1]], "nodes": 2}, "nodes=2 does not divide"),
    ],
)
def test_a_bad_argument_is_named(arguments, named):
    with pytest.raises(ValueError, match=named):
        split_routes(**{"counts": [1, 2], "resident": [[0], [1]]} | arguments)
