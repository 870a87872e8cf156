"""The real Granite, in our model file, under each backend. Each server is started once, for all its tests."""

import re

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from devtools.server import DP_ATTENTION, GRANITE, serve
from support.oracle import COPY_EAGERLY, REBALANCE_OFTEN, Oracle, rebalances, recorded_counts

pytestmark = pytest.mark.slow

BACKENDS = {
    "none": ("--tp", "2", "--ep-size", "2"),
    "deepep": (*DP_ATTENTION, "--moe-a2a-backend", "deepep"),
    "moonep": (*DP_ATTENTION, *COPY_EAGERLY),
}
TEXTS = (
    "The",
    "def fibonacci(n):\n    if n < 2:",
    "A shop sells pens at 3 dollars each. Mia buys 7 and pays with a 50 dollar note, so her change is",
)


@pytest.fixture(scope="module")
def granite():
    return snapshot_download(GRANITE)


@pytest.fixture(scope="module")
def oracle(granite):
    return Oracle(granite)


@pytest.fixture(scope="module")
def prompts(granite):
    return AutoTokenizer.from_pretrained(granite)(list(TEXTS))["input_ids"]


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def server(granite, backend):
    # The README's command starts as a user's does.
    with serve(granite, (*BACKENDS[backend], *REBALANCE_OFTEN), forked=backend != "moonep") as running:
        yield running


def test_greedy_tokens_equal_transformers_across_rebalances(server, backend, oracle, prompts):
    before = rebalances(server)
    oracle.check(server, prompts, 12)
    assert rebalances(server) - before >= 2 * 2
    if backend == "moonep":
        totals = server.moonep_totals()
        assert totals["copies"] > 0
        assert totals["prefetched_routes"] > 0
        assert totals["peak_as_computed"] < totals["peak_as_routed"]


def test_the_recorder_counts_transformers_own_routes(server, oracle, prompts):
    assert torch.equal(recorded_counts(server, prompts[-1]), oracle.counts(prompts[-1]))


def test_the_server_says_what_runs(server, backend):
    info = server.get("/server_info")
    assert info["moe_a2a_backend"] == info["internal_states"][0]["moe_a2a_backend"] == backend
    assert (info["dtype"], info["attention_backend"]) == ("float32", "portable")
    assert "kernels for torch.bfloat16 weights" in server.log
    assert ("over torch.distributed" in server.log) == (backend != "none")
    if backend == "moonep":
        assert info["moonep_copy_cost"] == 0
        assert "MoonEP plans prefill on the host, so CUDA graphs are disabled" in server.log
        assert re.search(
            r"2 prefetch slots in each of 24 layers take 144.0 MiB.*KV Cache is allocated", server.log, re.S
        )


def test_an_openai_request_is_answered(server):
    messages = [
        {"role": "system", "content": "Answer in one word."},
        {"role": "user", "content": "What is the capital of France?"},
    ]
    reply = server.post("/v1/chat/completions", model=GRANITE, messages=messages, temperature=0, max_tokens=3)
    assert "Paris" in reply["choices"][0]["message"]["content"]
