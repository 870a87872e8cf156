"""`--load-balance-method balanced` on real servers, whose batches are cut, against transformers."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from devtools.server import DP_ATTENTION, serve, wait_until
from devtools.traffic import in_the_background
from support.checkpoints import DEEPSEEK_CONFIGS, random_prompts, write_checkpoint
from support.command import result_of, run
from support.oracle import INCREMENTAL, Oracle, generate, generate_with_retraction, metrics
from support.steep_cost import prefill_sizes, steep_cost

pytestmark = pytest.mark.slow

CHUNK = 512
COMMON = (*DP_ATTENTION, "--skip-tokenizer-init", "--max-total-tokens", "16384", "--enable-metrics")
COMMON += ("--chunked-prefill-size", str(2 * CHUNK))
BY_TOKENS = ("--ep-baseline-load-balance-method", "total_tokens")
# It is asked for by name with none of our other flags, and is the default beside them.
FLAGS = {
    "v2": ("--load-balance-method", "balanced", "--enable-mixed-chunk", "--page-size", "16", *BY_TOKENS),
    "v3": (*INCREMENTAL, "--moe-a2a-backend", "deepep", "--enable-prefill-delayer"),
    "v4": (*INCREMENTAL, "--moe-a2a-backend", "moonep", "--disable-overlap-schedule"),
}


@pytest.fixture(scope="module", params=["v2", pytest.param("v3", marks=pytest.mark.each_release), "v4"])
def served(request, tmp_path_factory):
    config = DEEPSEEK_CONFIGS[request.param](max_position_embeddings=2048)
    model = write_checkpoint(config, tmp_path_factory.mktemp("model"))
    with serve(model, (*COMMON, *FLAGS[request.param]), forked=True, prepare=steep_cost) as server:
        yield server, Oracle(model)


def rank_of(server, prompt, **options):
    (reply,) = generate(server, [prompt], 1, **options)
    return reply["meta_info"]["dp_rank"]


def test_a_deep_rank_is_cut_only_while_another_has_work_and_the_tokens_are_right(served):
    (server, oracle), (alone, beside) = served, random_prompts([1800, 1800])
    start = len(server.log)
    oracle.check_replies([alone], generate(server, [alone], 1, routed_dp_rank=0), 1)
    assert prefill_sizes(server.log[start:], 0)[:3] == [CHUNK] * 3

    start, short = len(server.log), random_prompts([250] * 24, seed=1)
    with ThreadPoolExecutor() as pool:
        others = pool.submit(generate, server, short, 1, routed_dp_rank=1)
        oracle.check_replies([beside], generate(server, [beside], 3, routed_dp_rank=0), 3)
    oracle.check_replies(short, others.result(), 1)
    assert min(prefill_sizes(server.log[start:], 0)[:-1]) < CHUNK
    assert {reply["meta_info"]["dp_rank"] for reply in others.result()} == {1}


def test_the_tokens_are_right_beside_an_abort_and_a_retraction(served):
    (server, oracle), prompts = served, random_prompts([1300, 40, 700, 300, 900, 20], seed=2)
    with ThreadPoolExecutor() as pool:
        aborted = pool.submit(generate, server, prompts[0][::-1], 700, rid="aborted")
        replies = pool.submit(generate, server, prompts, 5)
        oracle.check_replies([prompts[1]], [generate_with_retraction(server, prompts[1], 60)], 60)
        server.post("/abort_request", rid="aborted")
    assert aborted.result()["meta_info"]["finish_reason"]["type"] == "abort"
    oracle.check_replies(prompts, replies.result(), 5)


def test_a_request_goes_where_its_prefix_is_until_a_flush_or_another_salt(served):
    (server, _), prompts = served, random_prompts([600] * 2, seed=3)
    assert len({rank_of(server, prompts[0]) for _ in range(4)}) == 1
    assert len({rank_of(server, prompts[0], cache_salt=str(salt)) for salt in range(4)}) == 2
    flushed = []
    for _ in range(4):
        server.post("/flush_cache?timeout=30")
        flushed.append(rank_of(server, prompts[1]))
    assert len(set(flushed)) == 2


def test_the_baseline_chooses_by_the_method_that_was_replaced(served):
    (server, _), (long, *short) = served, random_prompts([1500, *[5] * 4], seed=4)
    by_tokens = server.get("/server_info")["ep_baseline_load_balance_method"] == "total_tokens"
    run("mode", server.url, "baseline")
    if not by_tokens:
        rank_of(server, [2])
        assert len({rank_of(server, long[:600]) for _ in range(2)}) == 2
    with ThreadPoolExecutor() as pool:
        start = len(server.log)
        pool.submit(generate, server, long, 500, routed_dp_rank=0, rid="long")
        wait_until(lambda: re.search("DP0 .*Decode batch", server.log[start:]), 300)
        ranks = sorted(rank_of(server, prompt) for prompt in short)
        server.post("/abort_request", rid="long")
    run("mode", server.url, "on")
    assert ranks == ([1, 1, 1, 1] if by_tokens else [0, 0, 1, 1])


def test_a_prefix_that_the_baseline_has_placed_is_found_again(served):
    (server, _), prompts = served, random_prompts([600] * 4, seed=5)
    run("mode", server.url, "baseline")
    rank_of(server, [2])
    ranks = [rank_of(server, prompt) for prompt in prompts]
    run("mode", server.url, "on")
    rank_of(server, [2])
    assert [rank_of(server, prompt) for prompt in prompts[::-1] for _ in range(2)][::2] == ranks[::-1]


def test_a_trial_switches_the_cuts_with_no_other_flag_of_ours(tmp_path):
    model = write_checkpoint(DEEPSEEK_CONFIGS["v2"](max_position_embeddings=2048), tmp_path)
    flags, sizes = (*COMMON, "--load-balance-method", "balanced", "--disable-radix-cache"), {"on": [], "baseline": []}
    with serve(model, flags, forked=True, prepare=steep_cost) as server:
        long, *short = random_prompts([1800, *[250] * 8])
        server.post("/set_internal_state", server_args={"ep_trial": 600})
        with in_the_background(lambda _: generate(server, short, 1, routed_dp_rank=1)):
            while (before := server.get("/server_info")["sglang_ep"]["trial"]).get("pairs", 0) < 1:
                start = len(server.log)
                generate(server, [long], 1, routed_dp_rank=0)
                after = server.get("/server_info")["sglang_ep"]["trial"]
                if before["stage"] == after["stage"] == "measuring" and before["serving"] == after["serving"]:
                    sizes[after["serving"]] += prefill_sizes(server.log[start:], 0)[:-1]
    assert min(sizes["on"]) < min(sizes["baseline"]) == CHUNK
    assert before["prefill"]["steps"] > 64


def test_status_and_the_metrics_give_the_wait_and_the_cached_share(served):
    server, _ = served
    status, exported = result_of("status", server.url), metrics(server)
    assert status["options"]["load_balance_method"] == server.get("/server_info")["load_balance_method"] == "balanced"
    for name in ("attention_wait", "cached"):
        assert 0 < status["requests"][name] == exported[f"{name}_share"] < 1
    assert "of their tokens were cached" in run("status", server.url).out


def test_a_pipeline_gives_the_right_tokens_and_chooses_by_prefix(tmp_path):
    model = write_checkpoint(DEEPSEEK_CONFIGS["v3"](max_position_embeddings=2048), tmp_path)
    flags = (*COMMON, "--pp-size", "2", "--load-balance-method", "balanced")
    with serve(model, flags, forked=True, prepare=steep_cost) as server:
        prompts = random_prompts([1500, *[250] * 6])
        Oracle(model).check(server, prompts, 3)
        assert len({rank_of(server, prompts[0]) for _ in range(4)}) == 1
