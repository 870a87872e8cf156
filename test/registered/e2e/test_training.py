"""What an RL trainer does to a server: it reads the routes, pauses it under load, and replaces its weights."""

import base64
import json
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from devtools.server import DP_ATTENTION, serve
from support.checkpoints import RELEASED_V3_KEYS, deepseek_v3_config, granite_config, random_prompts, write_checkpoint
from support.faults import hear_late_on_one_rank
from support.oracle import COPY_EAGERLY, INCREMENTAL, KEEP_MOVING, SMALL_MODEL, Oracle, generate, serve_through_slots

pytestmark = [pytest.mark.slow, pytest.mark.each_release]


def test_a_pause_and_an_update_reach_all_ranks_between_the_same_steps(tmp_path):
    config = deepseek_v3_config(**RELEASED_V3_KEYS)
    models = [write_checkpoint(config, tmp_path / str(seed), seed=seed) for seed in range(2)]
    flags = (*DP_ATTENTION, "--moe-a2a-backend", "deepep", *INCREMENTAL, *KEEP_MOVING, *SMALL_MODEL)
    flags += ("--enable-dp-attention-local-control-broadcast", "--eplb-rebalance-num-iterations", "2")
    with ThreadPoolExecutor() as pool, serve(models[0], flags, forked=True, prepare=hear_late_on_one_rank) as server:
        for model in (*models[::-1], models[1]):
            steps, running = server.state()["sglang_ep"]["steps"], pool.submit(generate, server, [[3], [4]], 1000)
            while server.state()["sglang_ep"]["steps"] < steps + 8:
                assert not running.done(), running.result()
                time.sleep(0.05)
            server.post("/pause_generation", mode="in_place")
            update = pool.submit(server.post, "/update_weights_from_disk", model_path=str(model), flush_cache=False)
            assert update.result(timeout=60)["success"]
            assert len({state["sglang_ep"]["steps"] for state in server.get("/server_info")["internal_states"]}) == 1
            server.post("/continue_generation")
            server.post("/abort_request", abort_all=True)
            running.result(timeout=60)
            server.post("/flush_cache?timeout=30")
            Oracle(model).check(server, random_prompts([40, 41]), 4)


def test_weights_written_directly_leave_no_stale_slot(tmp_path):
    checkpoint, tensors = write_checkpoint(granite_config(), tmp_path, dtype=torch.float32), [[], []]
    oracle = Oracle(checkpoint)
    with serve(checkpoint, (*DP_ATTENTION, *COPY_EAGERLY, *SMALL_MODEL), forked=True) as server:
        serve_through_slots(server, oracle)
        for index, layer in enumerate(oracle.model.model.layers):
            down = layer.block_sparse_moe.experts.down_proj
            down.copy_(down.flip(0))
            for own, rows in zip(tensors, down.chunk(2), strict=True):
                own.append((f"model.layers.{index}.mlp.experts.w2_weight", rows.clone()))
        payloads = [base64.b64encode(pickle.dumps(own)).decode() for own in tensors]
        server.post("/begin_weight_update")
        server.post("/update_weights_from_tensor", serialized_named_tensors=payloads, load_format="direct")
        server.post("/end_weight_update")
        serve_through_slots(server, oracle)


def test_a_restart_with_other_replicas_starts_from_its_saved_placement_and_keeps_that(tmp_path):
    checkpoint, file = write_checkpoint(granite_config(), tmp_path / "model"), tmp_path / "live.json"
    layers, experts = granite_config().num_hidden_layers, granite_config().num_local_experts
    file.write_text(saved := json.dumps({"physical_to_logical_map": [list(range(experts))[::-1]] * layers}))
    flags = ("--tp", "2", "--ep-size", "2", "--enable-eplb", "--ep-num-redundant-experts", "2", *SMALL_MODEL)
    with serve(
        checkpoint, (*flags, "--eplb-save-placement", str(file), "--init-expert-location", str(file)), forked=True
    ) as server:
        Oracle(checkpoint).check(server, random_prompts([30]), 3)
        assert f"has {experts} slots a layer, and this launch {experts + 2}" in server.log
        with pytest.raises(RuntimeError, match="a rank's tensors are no checkpoint"):
            server.post("/send_weights_to_remote_instance", master_address="127.0.0.1", ports="")
        hidden, width = granite_config().hidden_size, granite_config().intermediate_size
        # SGLang's EPLB places these replicas.
        assert server.state()["sglang_ep"]["memory_bytes"]["replicas"] == layers * 3 * hidden * width * 2
    assert [each.read_text() for each in tmp_path.glob("live.*.json")] == [saved]
    assert (
        np.array(json.loads(file.read_text())["physical_to_logical_map"])[:, :2].tolist()
        == [[experts - 1, experts - 2]] * layers
    )
