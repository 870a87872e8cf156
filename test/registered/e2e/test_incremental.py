"""Incremental EPLB and balanced dispatch in a server, with our model files and with SGLang's."""

import functools
import json
import re
import time

import numpy as np
import pytest
import torch

from devtools.server import DP_ATTENTION, serve
from support import journal
from support.checkpoints import DEEPSEEK_CONFIGS, RELEASED_V3_KEYS, random_prompts, write_checkpoint
from support.oracle import (
    COPY_EAGERLY,
    INCREMENTAL,
    KEEP_MOVING,
    REBALANCE_OFTEN,
    SMALL_MODEL,
    Oracle,
    generate,
    metrics,
    serve_through_slots,
)
from support.overlap import log_overlapped_steps

pytestmark = pytest.mark.slow

BALANCED = ("--moe-a2a-backend", "deepep", "--ep-dispatch-algorithm", "balanced")
STOCK = ("--ep-model-files", "sglang")
# The first two count routes in the balancer and in the recorder. The first four have each family, file and backend.
SETUPS = {
    "v4, balanced": ("v4", (*DP_ATTENTION, *BALANCED, "--deepep-mode", "normal")),
    "v2, static": ("v2", ("--tp", "4", "--attn-dp-size", "2", *BALANCED[:-1], "static")),
    "v3 fused, moonep": ("v3", (*DP_ATTENTION, *COPY_EAGERLY, "--enforce-shared-experts-fusion")),
    "SGLang's v3, DP attention, no all-to-all, balanced by default": ("v3", (*DP_ATTENTION, "--ep-size", "2", *STOCK)),
    "SGLang's v3, balanced, two-batch overlap": (
        "v3",
        (*DP_ATTENTION, *BALANCED, *STOCK, "--enable-two-batch-overlap", "--ep-transport", "torch"),
    ),
    "v3, no all-to-all, balanced by default": ("v3", ("--tp", "2", "--ep-size", "2")),
}
REBALANCED = re.compile(r"EPLB rebalance end: .* (\d+) moves")


def config_of(family):
    return DEEPSEEK_CONFIGS[family](**RELEASED_V3_KEYS if family == "v3" else {})


@pytest.fixture(scope="module", params=SETUPS)
def setup(request):
    return request.param


@pytest.fixture(scope="module")
def checkpoint(setup, tmp_path_factory):
    return write_checkpoint(config_of(SETUPS[setup][0]), tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def oracle(checkpoint):
    return Oracle(checkpoint)


@pytest.fixture(scope="module")
def server(setup, checkpoint):
    observed = ("--enable-metrics", "--enable-expert-distribution-metrics", "--eplb-save-placement", "placement.json")
    flags = (*SETUPS[setup][1], *INCREMENTAL, *KEEP_MOVING, *observed, *SMALL_MODEL)
    flags += ("--enable-return-routed-experts",) * ("two-batch" not in setup)
    with serve(
        checkpoint, flags, forked=True, prepare=functools.partial(journal.keep_journal, log_overlapped_steps)
    ) as running:
        yield running


def test_greedy_tokens_equal_transformers_while_experts_move(server, setup, oracle):
    for seed in range(10, 14):
        oracle.check(server, random_prompts([200], seed=seed), 1)
    if "moonep" in setup:
        serve_through_slots(server, oracle)
    oracle.check(server, random_prompts([1, 7, 33, 301]), 60)
    logged, exported = [int(moves) for moves in REBALANCED.findall(server.log)], metrics(server)
    assert len(logged) == exported["rebalances_total"] >= 2
    assert exported["moves_total"] >= sum(logged) > 0
    assert exported["planner_seconds_sum:placement"] > 0
    assert [0.25 < value <= 1 for name, value in exported.items() if "balancedness" in name] == [True] * 2 * 3
    gains = {
        phase: exported[f"phase_balancedness:{phase}:computed"] - exported[f"phase_balancedness:{phase}:routed"]
        for phase in ("prefill", "decode")
    }
    assert gains == {"prefill": 0, "decode": 0} if "static" in setup else gains["prefill"] > 0
    assert (exported["prefetch_copies_total"] > 0) == (exported["prefetch_slot_hits_total"] > 0) == ("moonep" in setup)
    assert (exported["planner_seconds_sum:slots"] > 0) == ("moonep" in setup)
    state = server.get("/server_info")["internal_states"][0]
    assert ("decode_table" in state) == (exported["planner_seconds_sum:table"] > 0) == ("static" not in setup)
    assert state["balance"]["decode"]["steps"] >= 28
    if "static" not in setup:
        assert state["decode_table"]["steps"] >= 59
        assert state["decode_table"]["plans"] >= 3
    if "two-batch" in setup:
        assert all(f"A {mode} step runs in halves" in server.log for mode in ("EXTEND", "DECODE"))
    assert not server.get("/server_info")["disable_overlap_schedule"]
    assert "[Expert Balancedness]" in server.log
    assert re.search(r"MiB reserved on each rank.*(KV Cache is allocated|Memory pool end)", server.log, re.S)
    if "balanced" in setup:
        assert server.get("/server_info")["ep_dispatch_algorithm"] == "balanced"


def test_counts_and_returned_routes_stay_right_during_a_migration(server, setup, oracle):
    if "two-batch" not in setup:
        oracle.check_routes(server, random_prompts([6, 31], seed=5), 12)
    (prompt,) = random_prompts([45], seed=1)
    server.post("/flush_cache?timeout=30")
    server.post("/start_expert_distribution_record")
    before = metrics(server)["moves_total"]
    (reply,) = generate(server, [prompt], 60)
    server.post("/dump_expert_distribution_record")
    assert metrics(server)["moves_total"] > before
    recorded = torch.load(max(server.folder.glob("*.pt")), weights_only=True)["logical_count"].sum(dim=0)
    assert torch.equal(recorded, oracle.counts(prompt + reply["output_ids"][:-1]))


# pytest groups tests by a parameter's position, so these share the first setups' servers.
@pytest.mark.parametrize("setup", list(SETUPS)[:2], indirect=True)
def test_stopping_the_recorder_does_not_blind_the_rebalancer(server, oracle):
    server.post("/stop_expert_distribution_record")
    server.post("/dump_expert_distribution_record")
    before = metrics(server)
    oracle.check(server, random_prompts([50, 51], seed=2), 80)
    after = metrics(server)
    assert after["rebalances_total"] >= before["rebalances_total"] + 2
    assert after["skipped_rebalances_total:no_load"] == 0
    server.post("/dump_expert_distribution_record")
    assert not torch.load(max(server.folder.glob("*.pt")), weights_only=True)["logical_count"].any()


@pytest.mark.parametrize("setup", list(SETUPS)[:4], indirect=True)
def test_an_update_in_the_middle_of_a_migration_lands_whole(server, setup, checkpoint, tmp_path):
    other = write_checkpoint(config_of(SETUPS[setup][0]), tmp_path, seed=1)
    oracles = {folder: Oracle(folder) for folder in (other, checkpoint)}
    # Each update comes a few steps after the last, and so they fall on every stage of a rebalance.
    for seed, folder in enumerate([other, checkpoint] * 4):
        assert server.post("/update_weights_from_disk", model_path=str(folder))["success"]
        oracles[folder].check(server, random_prompts([40], seed=seed), 4)


def test_a_replay_of_the_servers_counts_decides_the_same_at_every_step(server):
    def agrees(decisions):
        each = zip(steps, decisions, strict=True)
        return [all(all(map(np.array_equal, rank["decided"], ours)) for rank in ranks) for ranks, ours in each]

    steps = journal.read_journals(server)
    held, turns = (np.array(states) for states in zip(*(ranks[0]["decided"] for ranks in steps), strict=True))
    placed = 20 // held.shape[2]
    changes = [np.diff(states, axis=0).any() for states in (held[..., :placed], held[..., placed:], turns)]
    assert changes == [True, held.shape[3] > placed, True]
    assert agrees(journal.replayed(steps)) == [True] * len(steps)
    assert not all(agrees(journal.replayed(steps, delay=1))), "a replay that lags by a step would pass too"


def test_a_saved_placement_restarts_a_server_and_a_load_starts_one(tmp_path):
    checkpoint, saved = write_checkpoint(config_of("v3"), tmp_path / "model"), tmp_path / "placement.json"
    load = json.dumps({"logical_count": [[0] * 16] + [[90, 80] + [5] * 14] * 3})
    flags = (*DP_ATTENTION, "--moe-a2a-backend", "deepep", *SMALL_MODEL, "--eplb-save-placement", str(saved))

    def read():
        time.sleep(0.5)
        return np.array(json.loads(saved.read_text())["physical_to_logical_map"])

    # At the default cost, the few routes of one request repay no move.
    first = (*flags, *REBALANCE_OFTEN, "--eplb-algorithm", "incremental", "--init-expert-location", load)
    with serve(checkpoint, first, forked=True) as server:
        Oracle(checkpoint).check(server, random_prompts([3]), 16)
        assert "EPLB rebalance skipped: the gain will not repay the moves" in server.log
        planned = read()
    assert planned[0].tolist() == [*range(16), 0, 1, 2, 3]
    assert all({0, 1} <= set(rank) for rank in planned[1:].reshape(6, -1).tolist())

    # SGLang's own algorithm is saved and counted too.
    second = (*flags, *REBALANCE_OFTEN[:-1], "30", "--enable-metrics", "--init-expert-location", str(saved))
    with serve(checkpoint, second, forked=True) as server:
        assert np.array_equal(read(), planned)
        Oracle(checkpoint).check(server, random_prompts([30]), 30)
        assert not np.array_equal(read(), planned)
        assert metrics(server)["moves_total"] > 0
