"""`route_tokens`, decode's nearer turns, and what each backend counts as a crossing."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_ep import route_tokens, split_routes
from sglang_ep.planning.cost.crossings import busiest_link, even_crossings, links_of, sent_to_units
from sglang_ep.planning.dispatch.replica_table import TURNS, nearer_turns
from support.topics import EXPERTS, served, topic_tokens


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.integers(1, 4), st.integers(1, 3), st.booleans(), st.sampled_from([None, 0, 0.3, 1e6]), st.integers(0, 999))
def test_every_route_meets_its_expert(nodes, node_size, shared, cost, seed):
    rng, ranks = np.random.default_rng(seed), nodes * node_size
    held = rng.integers(-1, 9, (ranks, 4))
    ids = rng.choice([-1, *held.ravel()], (rng.integers(300), rng.integers(1, 5)))
    options = {"rank": seed % ranks, "nodes": nodes, "shared": shared, "crossing_cost": cost}
    to = route_tokens(ids, held, **options)
    routes = to[:, : ids.shape[1]]
    assert to.shape == (len(ids), ids.shape[1] + shared)
    assert np.array_equal(routes < 0, ids < 0)
    assert (held[routes] == ids[..., None]).any(axis=2)[ids >= 0].all()
    assert not shared or np.array_equal(to[:, -1] >= 0, (ids >= 0).any(axis=1))
    assert np.array_equal(to, route_tokens(ids, held, **options))


def test_with_no_price_each_rank_gets_what_split_routes_gives_it():
    ids, held = topic_tokens(500)[:, 0], np.resize(np.arange(EXPERTS), (4, 10))
    to, done = route_tokens(ids, held, rank=2, crossing_cost=0), np.zeros((EXPERTS, 4), int)
    np.add.at(done, (ids, to), 1)
    assert np.array_equal(done, split_routes(done.sum(axis=1), held, rank=2))


def test_a_replica_is_taken_where_the_token_goes_anyway():
    held, ids = [[0, 4], [1, 4], [2, 4], [3, 4]], np.c_[np.arange(400) % 4, np.full(400, 4)]
    to = route_tokens(ids, held, rank=0)
    assert ((to[:, 1] == to[:, 0]) | (to[:, 1] == 0)).all()
    blind = route_tokens(ids, held, rank=0, crossing_cost=0)
    assert ((blind[:, 1] != blind[:, 0]) & (blind[:, 1] != 0)).mean() > 0.4


def test_a_crossing_is_paid_only_while_the_balance_is_worth_more():
    held, ids = [[0, 1], [2, -1], [3, -1], [1, -1]], np.tile([0, 1], (4000, 1))
    (cheap, cheap_links), (dear, dear_links) = (served(ids, held, 4, crossing_cost=cost) for cost in (0.1, 12))
    assert cheap < 4.2 < 6.5 < dear
    assert dear_links <= cheap_links


def test_the_shared_expert_fills_the_light_ranks_for_few_crossings():
    rng = np.random.default_rng(0)
    ids = np.argsort(-rng.gumbel(size=(8000, EXPERTS)) - np.repeat(np.linspace(0.4, 0, 8), 4))[:, :4]
    (peak, links), (filled, filled_links) = (served(ids, np.arange(EXPERTS), 8, shared=own) for own in (False, True))
    assert peak > 4.7
    assert filled < 5.15, "at home, the shared expert adds 1 to the peak"
    assert filled_links < 1.01 * links


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"topk_ids": [0, 1]}, "topk_ids"),
        ({"topk_ids": [[0.5]]}, "topk_ids"),
        ({"topk_ids": [[-2]]}, "topk_ids"),
        ({"topk_ids": [[7]]}, "expert 7 .* no rank"),
        ({"resident": [0, 1]}, "resident"),
        ({"resident": np.zeros((2, 2**15), int)}, "resident"),
        ({"rank": 2}, "rank"),
        ({"nodes": 3}, "nodes"),
        ({"crossing_cost": -1}, "crossing_cost"),
        ({"crossing_cost": float("nan")}, "crossing_cost"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        route_tokens(**{"topk_ids": [[0, 1]], "resident": [[0], [1]], "rank": 0} | change)


@pytest.mark.parametrize(("ranks", "node_size"), [(8, 8), (8, 2), (32, 8)])
def test_decodes_turns_come_nearer_and_each_row_keeps_its_share(ranks, node_size):
    rng, width = np.random.default_rng(ranks), 3
    holders = rng.integers(ranks * width, size=(1, 200, 3))
    turns = np.take_along_axis(holders, rng.integers(3, size=(1, 200, TURNS)), axis=2)
    own = np.stack([nearer_turns(turns, ranks, width, source, node_size)[0] for source in range(ranks)])
    shares, planned = ((table[..., None] == holders[0, :, None]).mean(axis=(0, 2)) for table in (own, turns))
    assert (own[..., None] == holders[0, :, None]).any(axis=3).all()
    assert np.abs(shares - planned).max() < 0.6 / TURNS
    sources, unit = np.arange(ranks)[:, None, None], node_size if node_size < ranks else 1
    before, after = ((table // width // unit == sources // unit).mean() for table in (turns, own))
    assert after > 1.8 * before


@pytest.mark.parametrize(
    ("backend", "nodes", "links"),
    [
        (("none", "auto", "hybrid"), 2, (0, True, True)),
        (("deepep", "normal", "hybrid"), 1, (1, True, True)),
        (("deepep", "normal", "hybrid"), 2, (8, True, True)),
        (("deepep", "auto", "hybrid"), 2, (8, True, False)),
        (("deepep", "low_latency", "hybrid"), 2, (8, False, False)),
        (("deepep_v2", "auto", "hybrid"), 2, (8, True, True)),
        (("deepep_v2", "auto", "direct"), 2, (1, True, True)),
        (("flashinfer", "auto", "hybrid"), 2, (1, True, True)),
        (("megamoe", "auto", "hybrid"), 1, (1, False, False)),
    ],
)
def test_the_unit_follows_the_backend(backend, nodes, links):
    assert links_of(*backend, 16, nodes) == links


def test_crossings_are_counted_once_a_unit_and_never_within_one():
    assert sent_to_units(np.array([[0, 1, 2], [3, -1, 2], [-1, -1, -1]]), 2, 2).tolist() == [1, 2]
    assert busiest_link(np.array([[99, 1, 2], [4, 99, 0], [5, 1, 99]])) == 9
    chosen = np.argsort(np.random.default_rng(0).random((20000, 256)))[:, :8]
    assert even_crossings(256, 8, 4) == pytest.approx(sent_to_units(chosen // 8, 4, 8)[1:].sum() / 20000, rel=0.005)
