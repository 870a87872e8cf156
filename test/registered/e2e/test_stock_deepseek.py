"""A small DeepSeek-V3 in SGLang's own model file, which is the one that GPU users run, with our MoE layer."""

import json

import pytest
import torch

from devtools.server import DP_ATTENTION, serve
from support import formats
from support.checkpoints import RELEASED_V3_KEYS, deepseek_v3_config, random_prompts, write_checkpoint
from support.oracle import (
    COPY_EAGERLY,
    REBALANCE_OFTEN,
    SMALL_MODEL,
    Oracle,
    rebalances,
    recorded_counts,
    reset_and_reload,
    serve_through_slots,
)

pytestmark = pytest.mark.slow

# Each layer differs, and has an expert three times on one rank.
PLACEMENT = [[layer, layer, layer, *range(15, -1, -1), 9] for layer in range(4)]

BACKENDS = {
    "none": (*DP_ATTENTION, "--ep-size", "2"),
    "deepep": ("--tp", "2", "--moe-a2a-backend", "deepep", "--moe-dense-tp-size", "1"),
    "moonep": (*DP_ATTENTION, *COPY_EAGERLY),
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint(deepseek_v3_config(**RELEASED_V3_KEYS), tmp_path_factory.mktemp("v3"))


@pytest.fixture(scope="module")
def oracle(checkpoint):
    return Oracle(checkpoint)


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def server(checkpoint, backend, tmp_path_factory):
    placement = tmp_path_factory.mktemp("placement") / "placement.json"
    placement.write_text(json.dumps({"physical_to_logical_map": PLACEMENT}))
    flags = (
        "--ep-model-files",
        "sglang",
        "--chunked-prefill-size",
        "128",
        "--init-expert-location",
        str(placement),
    )
    with serve(checkpoint, (*flags, *BACKENDS[backend], *REBALANCE_OFTEN, *SMALL_MODEL), forked=True) as running:
        yield running


def test_greedy_tokens_equal_transformers_across_rebalances(server, backend, oracle):
    before = rebalances(server)
    oracle.check(server, random_prompts([1, 7, 33, 150, 301]), 24)
    assert rebalances(server) - before >= 4 * 2
    if backend == "moonep":
        serve_through_slots(server, oracle)
        assert server.moonep_totals()["copies"] > 0
        assert server.get("/server_info")["internal_states"][0]["decode_table"]["plans"] > 0


def test_a_lone_request_and_a_prefix_hit(server, oracle):
    prefix, tail = random_prompts([90, 11], seed=1)
    # Requests go to the replicas in turn, so the third finds its prefix.
    replies = [oracle.check(server, [prefix + tail[:length]], 6)[0] for length in (0, 5, 11)]
    assert replies[-1]["meta_info"]["cached_tokens"] >= len(prefix)


@pytest.mark.parametrize("length", [1, 37])
def test_the_recorder_counts_transformers_own_routes(server, oracle, length):
    (prompt,) = random_prompts([length], seed=2)
    assert torch.equal(recorded_counts(server, prompt), oracle.counts(prompt))


def test_reloaded_weights_land_by_the_live_placement(server, oracle, checkpoint, tmp_path):
    prompts = random_prompts([60, 9], seed=3)
    oracle.check(server, prompts, 8)
    other = write_checkpoint(deepseek_v3_config(**RELEASED_V3_KEYS), tmp_path, seed=1)
    try:
        reset_and_reload(server, other)
        Oracle(other).check(server, prompts, 8)
    finally:
        server.post("/update_weights_from_disk", model_path=str(checkpoint))


@pytest.mark.parametrize("fault", ["truncated", "a shard missing", "misshapen"])
def test_a_bad_checkpoint_is_refused_and_the_old_one_serves(server, oracle, tmp_path, fault):
    bad = write_checkpoint(deepseek_v3_config(**RELEASED_V3_KEYS), tmp_path / "bad", seed=2, max_shard_size="400KB")
    shard = max(bad.glob("*.safetensors"))
    if fault == "misshapen":
        tensors, config = formats.read(
            write_checkpoint(deepseek_v3_config(**RELEASED_V3_KEYS), tmp_path / "one", seed=2)
        )
        bad = formats.write(tmp_path / "one", tensors | {"model.norm.weight": tensors["model.norm.weight"][1:]}, config)
    elif fault == "truncated":
        shard.write_bytes(shard.read_bytes()[:-100])
    else:
        shard.unlink()
    with pytest.raises(RuntimeError, match="400 .*" + ("Rolling back" if fault == "misshapen" else shard.name)):
        server.post("/update_weights_from_disk", model_path=str(bad))
    server.post("/flush_cache?timeout=30")
    oracle.check(server, random_prompts([20, 9], seed=4), 4)
