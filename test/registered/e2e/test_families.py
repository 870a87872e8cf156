"""Other MoE families, in SGLang's own model files."""

import pytest

from devtools.server import DP_ATTENTION, serve
from support.checkpoints import OTHER_CONFIGS, random_prompts, write_checkpoint
from support.minimax import minimax_norm_in_torch
from support.oracle import COPY_EAGERLY, INCREMENTAL, REBALANCE_OFTEN, SMALL_MODEL, Oracle, metrics, serve_through_slots

pytestmark = pytest.mark.slow

SETUPS = {
    "incremental": ("--tp", "2", "--ep-size", "2", *INCREMENTAL),
    # Under SGLang's own EPLB, which asks the model file for its experts' weights. The last three do not list them.
    "moonep": (*DP_ATTENTION, *COPY_EAGERLY, *REBALANCE_OFTEN),
}
CASES = [
    *((family, setup) for family in ("qwen3", "kimi-k2") for setup in SETUPS),
    *((family, "moonep") for family in ("qwen2", "glm4", "minimax")),
]


@pytest.mark.parametrize(("family", "setup"), CASES)
def test_tokens_equal_transformers_while_experts_move(family, setup, tmp_path):
    model = write_checkpoint(OTHER_CONFIGS[family](), tmp_path)
    flags, oracle = (*SETUPS[setup], *SMALL_MODEL, "--ep-model-files", "sglang", "--enable-metrics"), Oracle(model)
    with serve(model, flags, forked=True, prepare=minimax_norm_in_torch if family == "minimax" else None) as server:
        for seed in range(10):
            oracle.check(server, random_prompts([1, 7, 33, 150], seed=seed), 16)
            if (exported := metrics(server))["rebalances_total"] >= 2:
                break
        assert exported["moves_total"] >= exported["rebalances_total"] >= 2
        assert server.get("/server_info")["sglang_ep"]["options"]["ep_dispatch_algorithm"] == "balanced"
        if setup == "moonep":
            serve_through_slots(server, oracle)
        else:
            assert exported["phase_balancedness:prefill:computed"] > exported["phase_balancedness:prefill:routed"]
