"""Every way of planning and storing MoonEP's slots, in a server with late copies: V3 with its draft, and V4."""

import re

import pytest
import torch

from devtools.server import DP_ATTENTION, READY, serve, start
from support.checkpoints import DEEPSEEK_CONFIGS, random_prompts, write_checkpoint
from support.nextn import write_nextn_checkpoint
from support.oracle import COPY_EAGERLY, REBALANCE_OFTEN, SMALL_MODEL, Oracle, rebalances, serve_through_slots
from support.slot_faults import delay_copies, leave_a_tensor_behind

pytestmark = pytest.mark.slow

FLAGS = (*DP_ATTENTION, *COPY_EAGERLY, *SMALL_MODEL, *REBALANCE_OFTEN, "--eplb-algorithm", "incremental")
FAMILIES = {"v3": ("--speculative-algorithm", "NEXTN", "--speculative-num-steps", "2"), "v4": ()}
ON_EACH_RELEASE = [("v3", "ahead", "per-layer"), ("v4", "ahead", "shared")]
# With those, every pair of family, plan and memory.
OTHERS = [("v3", "exact", "shared"), ("v4", "exact", "per-layer")]


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """For each family, the one that is launched and the one that is loaded later."""
    folder, v4 = tmp_path_factory.mktemp, DEEPSEEK_CONFIGS["v4"]
    return {
        "v3": [write_nextn_checkpoint(folder("v3"), seed=seed) for seed in (0, 1)],
        # The second does not fit the first's dtype, so loading it replaces the experts' tensors.
        "v4": [write_checkpoint(v4(), folder("v4")), write_checkpoint(v4(), folder("v4"), seed=1, dtype=torch.float32)],
    }


def pages(server):
    """The mappings of shared pages in all its processes, by their use."""
    paths = [part.path for process in server.processes() for part in process.memory_maps(grouped=False)]
    return {use: sum(f"sglang-ep-{use}" in path for path in paths) for use in ("slots", "experts")}


def serve_a_while(server, oracle):
    for seed in range(3):
        oracle.check(server, random_prompts([150, 90], seed=seed), 1)
    serve_through_slots(server, oracle)
    oracle.check(server, random_prompts([1, 7, 33], seed=20), 24)


@pytest.mark.parametrize(
    ("family", "plan", "memory"),
    [*(pytest.param(*case, marks=pytest.mark.each_release) for case in ON_EACH_RELEASE), *OTHERS],
)
def test_tokens_equal_transformers_through_rebalances_and_a_reload(checkpoints, family, plan, memory):
    first, second = checkpoints[family]
    # With the replicas alone, two ranks would need no slots.
    flags = (*FLAGS, *FAMILIES[family], "--ep-num-redundant-experts", "0", "--eplb-move-cost", "0")
    flags += ("--moonep-plan", plan, "--moonep-slot-memory", memory)
    with serve(first, flags, forked=True, prepare=delay_copies) as server:
        assert re.search(r"MiB on each rank.*(KV Cache is allocated|Memory pool end).*check passed", server.log, re.S)
        serve_a_while(server, Oracle(first))
        mapped = pages(server)
        assert server.post("/update_weights_from_disk", model_path=str(second))["success"]
        serve_a_while(server, Oracle(second))
        assert rebalances(server) >= 2
        assert (server.moonep_totals()["slot_hits"] > 0) == (memory == "per-layer")
        assert (mapped["slots"] > 0, mapped["experts"] > 0) == (
            memory == "shared",
            memory == "shared" or plan == "exact",
        )
        assert pages(server) == mapped, "the update has left pages behind, or new tensors unshared"


def test_a_launch_that_would_move_experts_wrongly_stops_unless_its_check_is_skipped(checkpoints):
    model = checkpoints["v4"][0]
    with start(["--model-path", str(model), *FLAGS], forked=True, prepare=leave_a_tensor_behind) as server:
        server.process.join(300)
        assert server.process.exitcode not in (None, 0)
        assert READY not in server.log
        assert re.search(r"check failed \w+ a rebalance, with .*deepep.* in layer \d, .*: w2_weight\. ", server.log)
    with serve(model, (*FLAGS, "--ep-skip-startup-check"), forked=True, prepare=leave_a_tensor_behind) as server:
        assert "start-up check" not in server.log
