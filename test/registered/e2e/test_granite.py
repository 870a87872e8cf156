"""The real Granite, in our model file, under each backend. Each server is started once, for all its tests."""

import json
import re
import runpy
import sys

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from devtools.server import DP_ATTENTION, GRANITE, serve
from support.oracle import COPY_EAGERLY, REBALANCE_OFTEN, Oracle, rebalances, recorded_counts

pytestmark = pytest.mark.slow

BACKENDS = {
    "moonep": (*DP_ATTENTION, *COPY_EAGERLY),
    "none": ("--tp", "2", "--ep-size", "2"),
    "deepep": (*DP_ATTENTION, "--moe-a2a-backend", "deepep"),
}
# pytest groups tests by a parameter's position, so these share the first backend's server.
on_the_first_server = pytest.mark.parametrize("backend", list(BACKENDS)[:1], indirect=True)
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
        totals, prefill = server.moonep_totals(), server.state()["balance"]["prefill"]
        assert totals["copies"] > 0
        assert totals["prefetched_routes"] > 0
        assert prefill["peak_as_computed"] < prefill["peak_as_routed"]


def test_the_recorder_counts_transformers_own_routes(server, oracle, prompts):
    assert torch.equal(recorded_counts(server, prompts[-1]), oracle.counts(prompts[-1]))


def test_the_server_says_what_runs(server, backend):
    info = server.get("/server_info")
    assert info["moe_a2a_backend"] == info["internal_states"][0]["moe_a2a_backend"] == backend
    assert (info["dtype"], info["attention_backend"]) == ("float32", "portable")
    assert "kernels for torch.bfloat16 weights" in server.log
    assert ("through shared pages" in server.log) == (backend != "none")
    if backend == "moonep":
        assert info["moonep_copy_cost"] == 0
        assert "The start-up check passed" in server.log
        assert server.log.count("in a fork of the launcher") == 4, "two ranks, the DP controller and the detokenizer"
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


@pytest.fixture
def run_client(server, tmp_path, monkeypatch, capsys):
    """Runs a module as its command would, against the server. Returns what it printed."""
    monkeypatch.chdir(tmp_path)
    # SGLang 1.0's client fails if this is empty, as the Makefile has it.
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def run(module, flags):
        address = ["--host", "127.0.0.1", "--port", server.url.rpartition(":")[2]]
        monkeypatch.setattr(sys, "argv", [module, *address, *flags.split()])
        runpy.run_module(module, run_name="__main__")
        return capsys.readouterr().out

    return run


@on_the_first_server
def test_send_one_prints_the_answer(run_client):
    assert "Four" in run_client("sglang.test.send_one", "--prompt One,Two,Three, --max-new-tokens 2")


@on_the_first_server
def test_the_serving_benchmark_completes_its_requests(run_client, tmp_path):
    lengths = "--random-input-len 8 --random-output-len 3 --random-range-ratio 1"
    run_client("sglang.benchmark.serving", f"--dataset-name random-ids --num-prompts 2 {lengths} --output-file out")
    result = json.loads((tmp_path / "out").read_text())
    assert (result["completed"], result["total_output_tokens"]) == (2, 6)


@on_the_first_server
def test_the_gsm8k_benchmark_scores_saves_and_compares(run_client, tmp_path):
    problems = [("What is 1 + 1?", 2), ("What is 2 + 3?", 5), ("What is 2 + 2?", 99)]
    lines = [json.dumps({"question": question, "answer": str(value)}) for question, value in problems]
    (tmp_path / "problems").write_text("\n".join(lines))
    earlier = [{"question": question, "text": "", "value": value, "expected": value} for question, value in problems]
    (tmp_path / "earlier").write_text("\n".join(map(json.dumps, earlier)))
    sizes = "--num-shots 1 --num-questions 3 --max-new-tokens 2 --parallel 3"
    files = "--data-path problems --save-answers now --compare-with earlier"
    printed = run_client("benchmark.gsm8k.bench_sglang", f"{sizes} {files}")
    assert [json.loads(line)["value"] for line in (tmp_path / "now").read_text().splitlines()] == [2, 5, 4]
    assert "Accuracy: 0.667\nInvalid: 0.000" in printed
    assert "3 differ in text and 1 in value: 0 became right and 1 became wrong" in printed
