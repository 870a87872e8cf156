"""Small DeepSeek V2, V3 and V4 in our model files, against transformers."""

import json
import re

import pytest
import torch

from devtools.server import DP_ATTENTION, serve
from support import formats
from support.checkpoints import DEEPSEEK_CONFIGS, random_prompts, write_checkpoint
from support.oracle import (
    COPY_EAGERLY,
    REBALANCE_OFTEN,
    SMALL_MODEL,
    Oracle,
    generate_with_retraction,
    rebalances,
    recorded_steps,
    reset_and_reload,
    serve_through_slots,
)

pytestmark = pytest.mark.slow

RECORD = ("--expert-distribution-recorder-mode", "stat")
LAYOUTS = {
    "one rank": RECORD,
    "tp 2": ("--tp", "2", *RECORD),
    "moonep": (*DP_ATTENTION, *COPY_EAGERLY, *REBALANCE_OFTEN),
}
# A chunk is whole pages, and V4's page is 256 tokens. SGLang divides the size among the replicas.
CHUNK = {"v2": 101, "v3": 101, "v4": 256}
PROMPT_LENGTHS = [1, 7, 33, 127, 301, 643]


@pytest.fixture(scope="module", params=DEEPSEEK_CONFIGS)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def checkpoint(family, tmp_path_factory):
    return write_checkpoint(DEEPSEEK_CONFIGS[family](), tmp_path_factory.mktemp(family), max_shard_size="400KB")


@pytest.fixture(scope="module")
def oracle(checkpoint):
    return Oracle(checkpoint)


@pytest.fixture(scope="module", params=LAYOUTS)
def layout(request):
    return request.param


@pytest.fixture(scope="module")
def server(family, checkpoint, layout):
    chunk = CHUNK[family] * (2 if layout == "moonep" else 1)
    flags = (*LAYOUTS[layout], *SMALL_MODEL, "--chunked-prefill-size", str(chunk), "--enable-return-routed-experts")
    with serve(checkpoint, flags, env={"SGLANG_LOG_EXPERT_LOCATION_METADATA": "1"}, forked=True) as running:
        yield running


def test_greedy_tokens_equal_transformers(server, layout, oracle):
    before = rebalances(server)
    oracle.check(server, random_prompts(PROMPT_LENGTHS), 20)
    if layout == "moonep":
        assert rebalances(server) - before >= 4 * 2
        serve_through_slots(server, oracle)
        moved = {int(layer) for layer in re.findall(r"layer=(\d+): changed=", server.log)}
        assert moved >= {layer for layer, counts in enumerate(oracle.counts([2])) if counts.any()}


def test_a_prefix_hit(server, oracle):
    prefix, *tails = random_prompts([259, 3, 6, 130], seed=1)
    # Requests go to the replicas in turn, so the third finds its prefix.
    replies = [oracle.check(server, [prefix + tail], 4)[0] for tail in tails]
    assert replies[-1]["meta_info"]["cached_tokens"] >= 256


def test_a_retracted_request(server, oracle):
    (prompt,) = random_prompts([317], seed=4)
    reply = generate_with_retraction(server, prompt, 80)
    assert reply["meta_info"]["num_retractions"] == 1
    oracle.check_replies([prompt], [reply], 80)


def test_the_recorder_has_each_layers_routes_in_prefill_and_in_decode(server, oracle):
    (prompt,) = random_prompts([37], seed=2)
    steps, tokens = recorded_steps(server, prompt, 2)
    prefill = oracle.counts(prompt)
    assert steps.tolist() == [prefill.tolist(), (oracle.counts(prompt + tokens[:1]) - prefill).tolist()]


def test_the_routes_that_are_returned_are_transformers(server, oracle):
    oracle.check_routes(server, random_prompts([5, 130], seed=6), 12)


def test_an_update_lands_by_the_live_placement_and_a_bad_one_changes_nothing(server, family, checkpoint, tmp_path):
    prompts = random_prompts([60, 9], seed=3)
    # In float32, which the bfloat16 weights that are there now cannot hold.
    other = write_checkpoint(DEEPSEEK_CONFIGS[family](), tmp_path / "other", seed=1, dtype=torch.float32)
    tensors, config = formats.read(write_checkpoint(DEEPSEEK_CONFIGS[family](), tmp_path / "bad", seed=2))
    last = max(name for name in tensors if ".experts.9." in name)
    bad = formats.write(tmp_path / "bad", tensors | {last: tensors[last][1:]}, config)
    try:
        reset_and_reload(server, other)
        with pytest.raises(RuntimeError, match=re.escape(json.dumps(f"{last} in {bad}/model.safetensors")[1:-1])):
            server.post("/update_weights_from_disk", model_path=str(bad))
        server.post("/flush_cache?timeout=30")
        Oracle(other).check(server, prompts, 8)
    finally:
        server.post("/update_weights_from_disk", model_path=str(checkpoint))
