"""Small models on a prefill and a decode server, with Mooncake between them and SGLang's router in front."""

import itertools
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
import torch

from devtools.cluster import serve_pair
from devtools.server import DP_ATTENTION
from sglang_ep.config import LaunchError
from sglang_ep.launch.disaggregation import require_mooncake
from support import faults
from support.checkpoints import deepseek_v3_config, deepseek_v4_config, granite_config, random_prompts, write_checkpoint
from support.command import refusal, result_of, run
from support.nextn import DraftOracle, write_nextn_checkpoint
from support.operators import two_rank_flags
from support.oracle import COPY_EAGERLY, SMALL_MODEL, Oracle, generate, rebalances, serve_through_slots

pytestmark = pytest.mark.slow

OURS = (*DP_ATTENTION, *faults.ALWAYS_MIGRATING, *SMALL_MODEL, "--chunked-prefill-size", "512")
OURS += ("--disaggregation-transfer-backend", "mooncake_tcp")
BALANCED = ("--moe-a2a-backend", "deepep", "--ep-dispatch-algorithm", "balanced", "--deepep-mode", "low_latency")
ENV = {
    "SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK": "128",
    "SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL": "3",
    # How long the pages of a failed transfer are held back, in case it goes on.
    "SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE_TIMEOUT": "2",
}
# Either side of a block of 4 and of 128, and of a page and a chunk of 256.
PROMPT_LENGTHS = [1, 3, 7, 33, 127, 129, 255, 257, 301, 511, 643]


@pytest.fixture(scope="module", autouse=True)
def mooncake():
    try:
        require_mooncake()
    except LaunchError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint(deepseek_v4_config(), tmp_path_factory.mktemp("v4"))


@pytest.fixture(scope="module")
def oracle(checkpoint):
    return Oracle(checkpoint)


@pytest.fixture(scope="module", params=["operators", "moonep and balanced"])
def setup(request):
    return request.param


@pytest.fixture(scope="module")
def pair(setup, checkpoint, oracle, tmp_path_factory):
    """The last test kills the prefill server."""
    flags = [(*OURS, *COPY_EAGERLY), (*OURS, *BALANCED)]
    if setup == "operators":
        load = tmp_path_factory.mktemp("load") / "expert_distribution_recorder.pt"
        torch.save({"rank": 0, "logical_count": oracle.counts(random_prompts([50])[0])[None].int()}, load)
        flags = [two_rank_flags(load)] * 2
    with serve_pair(checkpoint, *flags, env=ENV, forked=True, prepare=faults.traps) as running:
        yield running


def test_tokens_equal_transformers_while_both_servers_rebalance(pair, setup, oracle):
    servers = pair.prefill, pair.decode
    before = [rebalances(server) for server in servers]
    oracle.check(pair.router, random_prompts(PROMPT_LENGTHS), 12)
    # These close an entry of 128 from tokens on both servers.
    oracle.check(pair.router, random_prompts([119, 251, 375], seed=1), 12)
    for seed in itertools.count(2):
        if all(rebalances(server) > count for server, count in zip(servers, before, strict=True)):
            break
        assert seed < 100
        oracle.check(pair.router, random_prompts([9], seed=seed), 2)
    oracle.check(pair.router, random_prompts([5, 259], seed=100), 4)
    if setup != "operators":
        serve_through_slots(pair.prefill, oracle, pair.router)
        assert pair.decode.get("/server_info")["internal_states"][0]["decode_table"]["plans"] > 0


@pytest.mark.parametrize("setup", ["operators"], indirect=True)
def test_verify_goes_through_the_router(pair, tmp_path):
    answers, through = tmp_path / "answers.json", (pair.decode.url, "--router", pair.router.url)
    assert "give --router too" in refusal("verify", pair.decode.url, "--save", answers)
    result_of("verify", *through, "--save", answers, "--new-tokens", 2)
    assert result_of("verify", *through, "--against", answers)["ok"]

    # As if the server had computed the prompts a little otherwise.
    saved = json.loads(answers.read_text())
    for reply in itertools.chain(*saved["replies"]):
        for entry in reply["input_token_logprobs"][1:]:
            entry[0] -= 0.01 * (entry[1] % 3)
    answers.write_text(json.dumps(saved))
    assert run("verify", *through, "--against", answers).status == 1


@pytest.mark.parametrize("setup", ["operators"], indirect=True)
def test_a_command_finds_both_servers_through_the_router(pair):
    for mode in ("baseline", "on"):
        result_of("mode", pair.router.url, mode)
        found = {server["url"]: server["mode"] for server in result_of("status", pair.router.url)["servers"]}
        assert found == {pair.prefill.url: mode, pair.decode.url: mode}


def test_each_server_counts_its_own_tokens_in_every_layer(pair, oracle):
    (prompt,) = random_prompts([37], seed=200)
    for server in (pair.prefill, pair.decode):
        server.post("/start_expert_distribution_record")
    tokens = generate(pair.router, prompt, 12)["output_ids"]
    prefill = oracle.counts(prompt)
    # The overlap scheduler has begun a step for the last token before it sees that the request has ended.
    for server, expected in ((pair.prefill, prefill), (pair.decode, oracle.counts(prompt + tokens) - prefill)):
        server.post("/dump_expert_distribution_record")
        recorded = torch.load(max(server.folder.glob("*.pt")), weights_only=True)["logical_count"]
        assert recorded.sum(dim=0).tolist() == expected.tolist()


def test_a_prefix_that_the_prefill_server_has_cached_is_sent_too(pair, oracle):
    prefix, *tails = random_prompts([259, *range(1, 13)], seed=3)
    # A request goes to either replica, by chance.
    replies = (oracle.check(pair.router, [prefix + tail], 3)[0] for tail in tails)
    assert any(reply["meta_info"]["cached_tokens"] >= 256 for reply in replies)


def test_a_request_retracted_on_the_decode_server_is_prefilled_again(pair, oracle):
    (prompt,) = random_prompts([317], seed=4)
    events = faults.stream(pair.router, prompt, 80)
    next(itertools.islice(events, 2, None))
    pair.decode.post("/pause_generation", mode="retract")
    pair.decode.post("/continue_generation")
    *_, reply = events
    assert reply["meta_info"]["num_retractions"] == 1
    oracle.check_replies([prompt], [reply], 80)


def test_the_servers_are_in_a_network_of_their_own(pair):
    if not pair.isolated:
        pytest.skip("This user may not make a network namespace")
    for server in (pair.prefill, pair.decode, pair.router):
        for process in server.processes():
            assert not os.path.samefile(f"/proc/{process.pid}/ns/net", "/proc/self/ns/net")


def test_the_decode_server_outlives_a_prefill_server_that_is_killed_during_a_transfer(pair, oracle):
    running, doomed = random_prompts([21, 901], seed=5)
    events = faults.stream(pair.router, running, 100)
    next(events)
    # The first of the prompt's four chunks arrives.
    faults.arm(pair.prefill, faults.TRANSFER, calls=1)
    with ThreadPoolExecutor() as pool:
        failing = pool.submit(generate, pair.router, doomed, 4)
        *_, reply = events
    with pytest.raises(RuntimeError, match=r"generate: 50\d"):
        failing.result()
    assert "Lost connection with prefill instance" in pair.decode.log
    assert faults.victim(pair.prefill)
    faults.wait_until_ended(pair.prefill)
    oracle.check_replies([running], [reply], 100)

    assert requests.get(f"{pair.decode.url}/health_generate", timeout=120).ok
    # It flushes only once it holds no request.
    assert "flushed" in pair.decode.post("/flush_cache?timeout=120")


@pytest.mark.parametrize("config", [granite_config, deepseek_v3_config])
def test_other_kinds_of_cache_are_sent_and_survive_a_retraction_for_want_of_room(config, tmp_path):
    model = write_checkpoint(config(), tmp_path)
    flags = ("--skip-tokenizer-init", "--max-total-tokens", "256", "--disaggregation-transfer-backend", "mooncake_tcp")
    # With nothing reserved, it admits more requests than it can finish.
    with serve_pair(model, flags, (*flags, "--num-reserved-decode-tokens", "1"), env=ENV, forked=True) as running:
        replies = Oracle(model).check(running.router, random_prompts([1, 7, 33, 45]), 100)
    assert any(reply["meta_info"]["num_retractions"] for reply in replies)


def test_v3_drafts_as_it_would_on_one_server_with_moonep_on_prefill_and_balanced_on_decode(tmp_path):
    model, steps = write_nextn_checkpoint(tmp_path), 2
    flags, oracle = (
        (*OURS, "--speculative-algorithm", "NEXTN", "--speculative-num-steps", str(steps)),
        DraftOracle(model),
    )
    with serve_pair(model, (*flags, *COPY_EAGERLY), (*flags, *BALANCED), env=ENV, forked=True) as running:
        serve_through_slots(running.prefill, oracle, running.router)
        for seed in itertools.count():
            prompts = random_prompts([1, 7, 33, 301], seed=seed)
            replies = oracle.check(running.router, prompts, 24)
            # The draft's cache and first guess come from the prefill server. Wrong ones would take more passes.
            for prompt, reply in zip(prompts, replies, strict=True):
                passes = len(list(oracle.chains(prompt, reply["output_ids"], steps)))
                assert reply["meta_info"]["spec_verify_ct"] == passes < 23
            if min(rebalances(running.prefill), rebalances(running.decode)) >= 2:
                break
            assert seed < 30
        assert running.decode.state()["decode_table"]["plans"] > 0
