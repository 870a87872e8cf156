"""The balancing of requests, with no server: the cost and its fit, the cut, the index of prefixes, and the choice."""

import math

import numpy as np
import pytest

from benchmark.estimate_requests import H100, Prompt, server
from sglang_ep.check.released import CONFIGS
from sglang_ep.requests.choose import PrefixIndex, RankChooser, RankState, Request
from sglang_ep.requests.cost import CostFit, first_guess
from sglang_ep.requests.cut import SPANS, Budget, time_limit, uncut_batch
from sglang_ep.requests.exchange import Batch, Exchange

V3, CHUNK = H100["v3"], 4096
GQA = {"hidden_size": 4096, "num_hidden_layers": 4, "num_attention_heads": 32, "num_key_value_heads": 8}


def ratio(cost):
    return cost.pair / cost.token


@pytest.mark.parametrize("model", H100)
def test_the_first_guess_is_near_what_an_h100_takes(model):
    assert ratio(first_guess(CONFIGS[model])) == pytest.approx(ratio(H100[model]), rel=0.25)


def test_context_costs_less_under_an_indexer_or_a_window():
    sparse = CONFIGS["v3"] | {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}
    assert ratio(first_guess(sparse)) < ratio(first_guess(CONFIGS["v3"])) / 5
    windowed = GQA | {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"] * 2}
    assert ratio(first_guess(windowed)) == pytest.approx(ratio(first_guess(GQA)) / 2, rel=0.05)


@pytest.mark.parametrize("late", [False, True], ids=["a step's own time", "the step before's"])
@pytest.mark.parametrize("off", [0.25, 4])
def test_the_fit_finds_the_cost_within_200_steps_and_stays_there(off, late):
    rng, fit, earlier, found = np.random.default_rng(0), CostFit(V3._replace(pair=off * V3.pair)), None, []
    for step in range(600):
        tokens = rng.integers(0, CHUNK, 8) * (rng.random(8) < 0.8)
        latest = np.column_stack((tokens, tokens * rng.lognormal(8.5, 1.2, 8)))
        if step:
            timed = earlier if late else latest
            seconds = V3.step((timed @ V3[1:3]).max(), timed[:, 0].max(), timed[:, 0].mean())
            # One step in fifty stalls.
            fit.add(earlier, latest, seconds * rng.lognormal(0, 0.03) * (15 if step % 50 == 0 else 1))
        earlier = latest
        found.append(ratio(fit.cost))
    np.testing.assert_allclose(found[200:], ratio(V3), rtol=0.15)


def test_a_long_queue_is_told_in_a_few_spans_with_its_whole_cost():
    queue = [(9000, 100), (0, 700), (512, 300), (0, 900), (64000, 1000), (0, 5000)]
    spans = uncut_batch(queue, CHUNK)
    assert (len(spans), sum(tokens for _, tokens in spans)) == (SPANS, CHUNK)
    whole = sum(V3.own(*span) for span in [*queue[:-1], (0, CHUNK - 3000)])
    assert sum(V3.own(*span) for span in spans) == pytest.approx(whole, rel=1e-4)


def test_a_deep_rank_is_cut_to_the_others_time_and_a_lone_one_is_not():
    deep, fresh = [(100_000, CHUNK)], [(0, CHUNK)]
    assert time_limit([deep, *[fresh] * 7], V3) == V3.own(0, CHUNK)
    assert time_limit([deep, *[[]] * 7], V3) == time_limit([deep] * 8, V3) == math.inf
    # One short prompt is not worth cutting seven long ones for.
    assert time_limit([*[deep] * 7, [(0, 50)]], V3) == math.inf


def test_a_cut_leaves_whole_pages_and_the_first_request_always_advances():
    rng = np.random.default_rng(0)
    for limit, page, start in zip(
        rng.lognormal(-5, 3, 300), rng.choice([1, 64, 256], 300), rng.integers(0, 10**6, 300), strict=True
    ):
        budget = Budget(limit, V3, CHUNK, page)
        tokens = budget.allows(start, CHUNK)
        assert (tokens >= 64, tokens <= CHUNK, tokens % page) == (True, True, 0)
        assert tokens <= max(page, 64) or V3.own(start, tokens - page) <= limit
        budget.spend(start, tokens)
        assert tokens == CHUNK or not budget.allows(start, CHUNK)


def exchange_with(other_spans, *, other_decodes=False, on=True):
    exchange = Exchange(1, V3, CHUNK, 64, fits=False)
    first = exchange.row(on, True, Batch(), RankState(), other_decodes, other_spans)
    exchange.gathered(np.stack((first, exchange.row(True, True, Batch(), RankState(), False, []))), 0)
    return exchange


def test_a_rank_cuts_a_new_request_with_a_long_cached_prefix_by_what_the_others_have_told_it():
    own = [(100_000, CHUNK)]
    assert exchange_with([(0, CHUNK)]).budget(own).allows(*own[0]) == 256
    assert exchange_with([]).budget(own) is exchange_with([(0, CHUNK)], on=False).budget(own) is None


def test_requests_that_decode_bound_another_ranks_step():
    budget = exchange_with([], other_decodes=True).budget([(100_000, CHUNK)])
    assert V3.own(100_000, budget.allows(100_000, CHUNK)) == pytest.approx(V3.own(CHUNK, CHUNK), rel=0.1)
    assert budget.allows(0, CHUNK) == CHUNK


def test_the_index_is_bounded_keeps_namespaces_apart_and_forgets_a_prompts_end_first():
    index, prompt = PrefixIndex(2, page=16), list(range(1000))
    index.add(0, hashes := index.hashes(prompt, "salt"), capacity=1024)
    assert [index.cached(0, hashes), index.cached(1, hashes), index.cached(0, index.hashes(prompt, "other"))] == [
        960,
        0,
        0,
    ]
    assert index.cached(0, index.hashes([*prompt[:200], 7, *prompt[201:]], "salt")) == 192
    index.add(0, index.hashes(prompt[::-1][:512], "salt"), capacity=1024)
    assert index.cached(0, hashes) == 512
    index.clear()
    assert index.cached(0, hashes) == 0


def chooser(*states, prefills=True, decodes=False):
    made = RankChooser(
        len(states), V3, PrefixIndex(len(states), 64) if prefills else None, prefills=prefills, decodes=decodes
    )
    made.update([state._replace(capacity=state.capacity or 10**6) for state in states])
    return made


def test_a_request_follows_its_prefix_unless_that_ranks_queue_is_far_longer():
    prompt, made, idle = list(range(20_000)), chooser(RankState(), RankState()), RankState(capacity=10**6)
    made.choose(Request(1, len(prompt), prompt), [0])
    made.update([idle._replace(last_key=1, start=0, left=10_000), idle])
    assert made.choose(Request(2, len(prompt), prompt), [0, 1]) == 0
    made.update([idle._replace(last_key=2, start=20_000, left=100_000), idle])
    assert made.choose(Request(3, len(prompt), prompt), [0, 1]) == 1


def test_requests_that_a_rank_has_not_yet_reported_count_until_it_has():
    made = chooser(*[RankState()] * 4)
    assert sorted(made.choose(Request(key, 1000), range(4)) for key in range(1, 9)) == [0, 0, 1, 1, 2, 2, 3, 3]
    made.choose(Request(9, 50_000), [2])
    made.update([RankState(), RankState(), RankState(last_key=9), RankState()])
    assert made.choose(Request(10, 1000), range(4)) == 2


def test_in_decode_context_counts_and_a_full_rank_comes_last():
    def choice(*states):
        return chooser(*states, prefills=False, decodes=True).choose(Request(1, 2000, output=None), range(len(states)))

    assert choice(RankState(running=4, used=400_000), RankState(running=20, used=20_000)) == 1
    assert choice(RankState(running=1, used=9000, capacity=10_000), RankState(running=20, used=20_000)) == 1
    assert choice(RankState(running=2, most_running=2), RankState(running=20, used=20_000)) == 1


@pytest.mark.parametrize(
    ("spread", "least"), [(1.3, 1.3), (0.1, 0.99)], ids=["long prompts of all lengths", "even ones"]
)
def test_on_drawn_prompts_it_is_estimated_no_slower_than_sglangs_best(spread, least):
    lengths = np.random.default_rng(0).lognormal(8.8, spread, 400).clip(1, 120_000).astype(int)
    prompts = [Prompt(length, []) for length in lengths.tolist()]
    ours, theirs = (server("v3", 8, method).serve(prompts, clients=64) for method in ("balanced", "total_tokens"))
    assert ours.throughput > least * theirs.throughput


def test_with_small_chunks_the_first_guess_still_allows_the_cuts_that_the_fit_learns_from():
    guess = first_guess(CONFIGS["v3"], chunk=256)
    assert time_limit([[(20_000, 256)], [(0, 256)]], guess) == guess.own(0, 256)
