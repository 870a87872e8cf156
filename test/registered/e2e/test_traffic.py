"""Servers that plan by their sampled tokens, choose replicas together, and fill up the ranks with the shared expert."""

import io
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import requests
import torch

from devtools.server import ADMIN_KEY, DP_ATTENTION, serve
from sglang_ep.config import LOAD_ROUTE
from sglang_ep.formats.load import read_trace
from support.checkpoints import DEEPSEEK_CONFIGS, RELEASED_V3_KEYS, random_prompts, write_checkpoint
from support.command import result_of, run
from support.faults import schedulers_stopped
from support.oracle import COPY_EAGERLY, INCREMENTAL, SMALL_MODEL, Oracle, generate, metrics
from support.overlap import log_overlapped_steps

pytestmark = pytest.mark.slow

STOCK = ("--ep-model-files", "sglang")
THREE_RANKS = ("--tp", "3", "--attn-dp-size", "3", "--moe-dense-tp-size", "1", "--enable-dp-lm-head")
SETUPS = {
    "v4, moonep": ("v4", (*DP_ATTENTION, *COPY_EAGERLY)),
    "SGLang's v3, two-batch overlap": ("v3", (*DP_ATTENTION, *STOCK, "--enable-two-batch-overlap")),
    "v2, three ranks": ("v2", (*THREE_RANKS, "--ep-num-redundant-experts", "5")),
    "SGLang's v2, shared attention": ("v2", ("--tp", "2", "--moe-dense-tp-size", "1", *STOCK)),
}
# As DeepSeek's released configs have them. SGLang's file has no bias in attention.
STOCK_KEYS = {"v2": {"moe_layer_freq": 1, "scoring_func": "softmax", "attention_bias": False}, "v3": RELEASED_V3_KEYS}


@pytest.fixture(scope="module", params=[pytest.param(name, marks=[pytest.mark.each_release]) for name in SETUPS])
def setup(request):
    return request.param


@pytest.fixture(scope="module")
def checkpoint(setup, tmp_path_factory):
    family = SETUPS[setup][0]
    return write_checkpoint(DEEPSEEK_CONFIGS[family](**STOCK_KEYS.get(family, {})), tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server(setup, checkpoint):
    flags = (*INCREMENTAL, *SETUPS[setup][1], "--enable-waterfill", "--enable-metrics", *SMALL_MODEL)
    # SGLang takes embeddings only without it.
    flags += ("--disable-radix-cache",)
    with serve(checkpoint, flags, forked=True, prepare=log_overlapped_steps) as running:
        yield running


def few_words(seed):
    """A model that is random chooses the same experts together only for the same word."""
    return [[2 + token % 6 for token in prompt] for prompt in random_prompts([250, 240, 90], seed=seed)]


def test_tokens_equal_transformers_while_the_crossings_are_cut(server, setup, checkpoint):
    oracle = Oracle(checkpoint)
    for seed in range(30):
        oracle.check(server, few_words(seed), 3)
        if "crossings are an estimated" in server.log:
            break
    else:
        pytest.fail("No rebalance was planned by time")
    oracle.check(server, [*few_words(30), *random_prompts([1, 7, 301])], 16)
    exported, status = metrics(server), result_of("status", server.url)
    crossings = status["crossings"]["prefill"]
    assert all(0 < own <= status["options"]["ep_size"] - 1 for own in crossings.values())
    # A crossing costs a route here, and is paid where that takes more off the busiest rank.
    routes = oracle.model.config.num_experts_per_tok + oracle.model.config.n_shared_experts
    times = {stage: routes / status["balancedness"]["prefill"][stage] + own for stage, own in crossings.items()}
    assert times["computed"] < times["baseline"]
    assert exported["crossings_per_token:prefill:computed"] == pytest.approx(crossings["computed"])
    assert (status["options"]["enable_waterfill"], status["options"]["ep_crossing_cost"]) == (True, 1)
    assert "Crossings a token" in run("status", server.url).out
    if "two-batch" in setup:
        assert all(f"A {mode} step runs in halves" in server.log for mode in ("EXTEND", "DECODE"))


def greedy_after(model, embeddings, new_tokens):
    """transformers' tokens, and their log-probabilities."""
    tokens, logprobs = [], []
    for _ in range(new_tokens):
        given = torch.cat([embeddings, model.get_input_embeddings()(torch.tensor(tokens, dtype=torch.long))])
        best = model(inputs_embeds=given[None]).logits[0, -1].log_softmax(dim=0).max(dim=0)
        tokens, logprobs = [*tokens, int(best.indices)], [*logprobs, float(best.values)]
    return tokens, logprobs


def test_embeddings_are_answered_as_transformers_does_unless_a_layer_routes_by_token(server, setup, checkpoint):
    oracle, random = Oracle(checkpoint), torch.Generator().manual_seed(0)
    width, scale = oracle.model.config.hidden_size, oracle.model.get_input_embeddings().weight.std()
    prompts = [torch.randn(length, width, generator=random) * scale for length in (9, 40, 1)]

    def ask(rows, **options):
        sampling = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}
        return server.post("/generate", input_embeds=rows, sampling_params=sampling, return_logprob=True, **options)

    if "v4" in setup:
        for request in (lambda: ask(prompts[0].tolist()), lambda: oracle.check_override(server)):
            with pytest.raises(RuntimeError, match=r"400 .*hash layers route by token id"):
                request()
        return
    for bad in ([[0.5] * (width - 1)], [[0.5] * width, [0.5]], [[1e300] * width]):
        with pytest.raises(RuntimeError, match=f"400 .*must be {width} finite numbers"):
            ask(bad)
    with pytest.raises(RuntimeError, match=r"400 .*session"):
        ask(prompts[0].tolist(), session_params={"id": "any"})
    # The schedulers then find embeddings and tokens waiting, and prefill them in one batch.
    with ThreadPoolExecutor() as pool, schedulers_stopped(server, seconds=1):
        of_tokens = pool.submit(oracle.check, server, random_prompts([12, 30, 5], seed=7), 4)
        of_embeddings = pool.submit(ask, [prompt.tolist() for prompt in prompts])
    of_tokens.result()
    for prompt, reply in zip([*prompts, prompts[0]], [*of_embeddings.result(), ask(prompts[0].tolist())], strict=True):
        tokens, logprobs = greedy_after(oracle.model, prompt, 4)
        assert reply["output_ids"] == tokens
        assert [each[0] for each in reply["meta_info"]["output_token_logprobs"]] == pytest.approx(logprobs, abs=1e-4)
    oracle.check_override(server)


def test_record_saves_real_tokens_in_no_order_and_only_for_the_admin(server, checkpoint, tmp_path):
    def fetch():
        reply = requests.post(server.url + LOAD_ROUTE, headers=server.headers(LOAD_ROUTE), timeout=60)
        return np.load(io.BytesIO(reply.content))["token_sample"]

    # In a mode that is off, no rebalance restarts the sample.
    result_of("mode", server.url, "off", "--admin-api-key", ADMIN_KEY)
    server.post("/start_expert_distribution_record")
    generate(server, few_words(40), 2)
    sample, top_k = fetch(), Oracle(checkpoint).model.config.num_experts_per_tok
    for layer in sample.swapaxes(0, 1)[1:]:
        tokens = layer[layer[:, 0] >= 0]
        assert len(tokens) > 500
        assert (np.diff(tokens, axis=1) > 0).all(), "a token has an expert twice, or in the router's order"
        assert tokens.shape[1] == top_k
        assert np.array_equal(np.lexsort(tokens.T), np.arange(len(tokens)))
    assert requests.post(server.url + LOAD_ROUTE, timeout=60).status_code in (401, 403)
    assert "sample" not in str(server.get("/server_info")["internal_states"][0].keys())
    assert ADMIN_KEY not in requests.get(f"{server.url}/server_info", timeout=60).text + server.log


@pytest.mark.parametrize("setup", list(SETUPS)[-1:], indirect=True)
def test_a_recorded_file_has_the_sample_and_is_its_owners_alone(server, tmp_path):
    with ThreadPoolExecutor() as pool:
        output = tmp_path / "load.npz"
        recording = pool.submit(
            result_of, "record", server.url, "--seconds", 1, "-o", output, "--admin-api-key", ADMIN_KEY
        )
        while not recording.done():
            generate(server, few_words(50), 1)
    assert "sample of" in " ".join(recording.result()["notes"])
    assert (stat.S_IMODE(output.stat().st_mode), read_trace(output).sample.shape[1:]) == (0o600, (4, 3))
    assert not result_of("plan", output, "--ranks", 2)["crossings_guessed"]


@pytest.mark.parametrize("setup", list(SETUPS)[-1:], indirect=True)
def test_status_says_that_the_shadow_leaves_the_crossings_out(server):
    result_of("mode", server.url, "shadow")
    generate(server, few_words(60), 2)
    assert "may be given up for fewer crossings" in run("status", server.url).out
