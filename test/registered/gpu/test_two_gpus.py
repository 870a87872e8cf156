"""SGLang's MoE block on its real kernels, over DeepEP and NCCL, and a server. These need Hopper or later."""

import pytest
import torch

from devtools.server import DP_ATTENTION, serve
from support.checkpoints import RELEASED_V3_KEYS, deepseek_v3_config, random_prompts, write_checkpoint
from support.oracle import COPY_EAGERLY, EXACT, REBALANCE_OFTEN, SHARED, SMALL_MODEL, Oracle, rebalances
from support.stock_block import BALANCED, HASHED, SCORED, Block, Model, check, on_two_ranks

pytestmark = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")

NORMAL, NCCL = ("--deepep-mode", "normal"), ("--ep-transport", "torch")


def serve_block(model, reload):
    with model.scope():
        return Block(model, device="cuda").serve(reload)


@pytest.mark.parametrize(
    "balancer",
    [BALANCED, COPY_EAGERLY, (*COPY_EAGERLY, *SHARED), (*COPY_EAGERLY, *EXACT)],
    ids=["balanced", "ahead", "shared", "exact"],
)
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
def test_sglangs_v4_block_equals_the_dense_result(tmp_path, balancer, layer, form, runner, flags):
    flags = (*balancer, *flags, "--moe-runner-backend", runner)
    for served in on_two_ranks(tmp_path, flags, serve_block, Model(form, layer=layer), runner != "humming"):
        check(served, 0.015 if form == "bf16" else 0.12, moonep=balancer != BALANCED)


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
        assert state["balance"]["prefill"]["mean_load"] > 0
        assert NCCL[0] in flags or state["decode_table"]["plans"] > 0
