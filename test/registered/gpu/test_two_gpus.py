"""The dispatcher over NCCL, the layer on SGLang's real kernels, and a server. These need Hopper or later."""

import pytest
import torch

from devtools.ranks import run_ranks
from devtools.server import DP_ATTENTION, serve
from support import device_cases
from support.checkpoints import RELEASED_V3_KEYS, deepseek_v3_config, random_prompts, write_checkpoint
from support.oracle import COPY_EAGERLY, REBALANCE_OFTEN, SMALL_MODEL, Oracle, rebalances
from support.stock_block import HASHED, SCORED, Block, on_two_ranks

pytestmark = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")

BALANCED = ("--moe-a2a-backend", "deepep", "--ep-dispatch-algorithm", "balanced")
NORMAL, NCCL = ("--deepep-mode", "normal"), ("--ep-transport", "torch")


def test_the_dispatcher_over_nccl():
    device_cases.check(run_ranks(2, device_cases.run_all, "cuda", gpus=True))


def serve_block(runner, low_latency, block):
    from sglang.srt.layers.moe.utils import MoeRunnerBackend
    from sglang.srt.runtime_context import get_flags

    get_flags().moe.runner_backend = MoeRunnerBackend(runner)
    return Block(**block, device="cuda").serve(decode=low_latency, reload=runner != "humming")


@pytest.mark.parametrize("layer", [HASHED, SCORED], ids=["hashed", "scored"])
@pytest.mark.parametrize(
    ("form", "runner", "flags"),
    [
        ("fp8", "deep_gemm", ()),
        ("fp8", "deep_gemm", NCCL),
        ("fp8", "triton", NORMAL),
        ("bf16", "triton", NCCL),
        ("fp4", "humming", ()),
    ],
)
def test_sglangs_v4_block_equals_the_dense_result(tmp_path, layer, form, runner, flags):
    block = {"layer": layer, "form": form}
    for result in on_two_ranks(tmp_path, (*COPY_EAGERLY, *flags), serve_block, runner, not flags, block):
        assert result["layer"] == "DeviceMoE"
        assert all(error < (0.015 if form == "bf16" else 0.12) for error in result["errors"]), result["errors"]
        assert result["stats"].prefetched_routes > 0


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    # The sizes that SGLang's attention kernels and DeepEP are built for.
    attention = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": 256}
    # Every expert is chosen, so that BF16's rounding cannot change the routes.
    experts = {"n_routed_experts": 8, "num_experts_per_tok": 8, "n_group": 1, "topk_group": 1}
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 512, "routed_scaling_factor": 8.0}
    config = deepseek_v3_config(**RELEASED_V3_KEYS | attention | heads | experts | sizes)
    return write_checkpoint(config, tmp_path_factory.mktemp("v3"))


@pytest.mark.parametrize("files", ["sglang", "plugin"])
@pytest.mark.parametrize(
    "flags", [COPY_EAGERLY, (*COPY_EAGERLY, *NCCL), BALANCED], ids=["moonep", "moonep over NCCL", "balanced"]
)
def test_a_server_equals_transformers_while_experts_move(checkpoint, files, flags):
    eplb = (*REBALANCE_OFTEN, "--eplb-algorithm", "deepseek" if flags == BALANCED else "incremental")
    small = (*SMALL_MODEL, "--max-running-requests", "16", "--ep-model-files", files)
    with serve(checkpoint, (*DP_ATTENTION, *flags, *eplb, *small)) as server:
        Oracle(checkpoint).check(server, random_prompts([1, 7, 33, 301]), 60, tolerance=0.2)
        assert rebalances(server) or "EPLB rebalance skipped" in server.log
        state = server.get("/server_info")["internal_states"][0]
        assert state["moonep"]["mean_load"] > 0
        assert NCCL[0] in flags or state["decode_table"]["plans"] > 0
