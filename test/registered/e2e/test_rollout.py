"""A rollout on one cluster: baseline, verify, on, and back off. The tests of each server follow one another."""

import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import numpy as np
import pytest
import requests

from devtools.server import ADMIN_KEY, DP_ATTENTION, serve
from sglang_ep import read_load
from sglang_ep.balancing.windows import PLANS
from sglang_ep.cli import record
from support import monitoring
from support.checkpoints import deepseek_v3_config, random_prompts, write_checkpoint
from support.command import refusal, result_of, run, run_apart
from support.oracle import (
    COPY_EAGERLY,
    INCREMENTAL,
    REBALANCE_OFTEN,
    SMALL_MODEL,
    Oracle,
    generate,
    metrics,
    rebalances,
    serve_through_slots,
)

pytestmark = pytest.mark.slow

KEY = ("--api-key", "made-up")
RESUME = ("--eplb-save-placement", "placement.json", "--init-expert-location", "./placement.json")
IN_ORDER = [[*range(16), 0, 1, 2, 3]] * 4
WITHOUT_TORCH = "import sys; sys.modules.update(torch=None, sglang=None)"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint(deepseek_v3_config(), tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def oracle(checkpoint):
    return Oracle(checkpoint)


def status(server):
    return result_of("status", server.url, *KEY)


def set_mode(server, mode):
    return result_of("mode", server.url, mode, *KEY)


def serve_some(server, oracle, seed):
    oracle.check(server, random_prompts([150, 90], seed=seed), 12)


def balancedness_of_some(server, oracle, seed):
    before = server.state()["balance"]["prefill"]
    serve_some(server, oracle, seed)
    after = server.state()["balance"]["prefill"]
    return (after["mean_load"] - before["mean_load"]) / (after["peak_as_computed"] - before["peak_as_computed"])


def saved(server):
    time.sleep(0.3)
    return json.loads((server.folder / "placement.json").read_text())["physical_to_logical_map"]


def work_done(server):
    """What only `on` adds to."""
    state, exported = server.state(), metrics(server)
    evened = sum(phase["peak_as_routed"] - phase["peak_as_computed"] for phase in state["balance"].values())
    return (
        evened,
        state["moonep"]["copies"],
        state["moonep"]["prefetched_routes"],
        exported["moves_total"],
        saved(server),
    )


class TestEverythingOn:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, checkpoint):
        flags = (*DP_ATTENTION, *COPY_EAGERLY, *INCREMENTAL, *RESUME, *KEY, *SMALL_MODEL, "--enable-metrics")
        # With this, a change of mode reaches the ranks at different steps.
        flags += ("--enable-dp-attention-local-control-broadcast", "--ep-mode", "baseline")
        # The balancer then gives up no balance for fewer tokens on the links.
        flags += ("--ep-crossing-cost", "0")
        with serve(checkpoint, flags, forked=True) as running:
            yield running

    def test_a_first_boot_starts_without_its_file_and_says_so(self, server):
        assert "placement.json does not exist yet, so this first boot starts with the experts in order" in server.log
        # The baseline may have rebalanced during the warm-up, though never the dense layer.
        assert (saved(server)[0], np.shape(saved(server))) == (IN_ORDER[0], np.shape(IN_ORDER))

    def test_the_baseline_serves_as_sglang_would(self, server, oracle):
        for seed in range(4):
            serve_some(server, oracle, seed)
        assert (work_done(server)[:3], saved(server)[0]) == ((0, 0, 0), IN_ORDER[0])
        now, exported = status(server), metrics(server)
        assert (now["mode"], now["mode_since_step"], now["last_rebalance"]["by_sglang"]) == ("baseline", 0, True)
        assert now["steps"] < 100
        for phase, values in now["balancedness"].items():
            assert 0.5 < values["routed"] == values["computed"] == exported[f"phase_balancedness:{phase}:routed"] < 1

    def test_on_helps_and_answers_as_before(self, server, oracle, tmp_path):
        answers = tmp_path / "answers.json"
        result_of("verify", server.url, "--save", answers, "--new-tokens", 4, *KEY)
        assert set_mode(server, "on")["previous"] == "baseline"
        # A placement here is planned from five small steps, and a poor one serves until the slots have made up for it.
        # So it is the typical prefill that is nearly even, and not their mean.
        prefills = []
        for seed in itertools.count(10):
            prefills.append(balancedness_of_some(server, oracle, seed))
            if seed > 21 and all(work_done(server)) and rebalances(server) and np.median(prefills) > 0.99:
                break
            assert seed < 40, prefills
        now, info = status(server), server.get("/server_info")
        prefill = now["balancedness"]["prefill"]
        assert prefill["baseline"] < 0.99
        assert 1 - prefill["computed"] < 0.3 * (1 - prefill["baseline"])
        assert (info["ep_mode"], info["sglang_ep"]["mode"], info["sglang_ep"]["version"]) == (
            "on",
            "on",
            version("sglang-ep"),
        )
        # The replicas of the moment may even out its prompts with no prefetch slot, and `verify` then says so.
        for attempt in itertools.count():
            verified = result_of("verify", server.url, "--against", answers, *KEY)
            assert verified["same_tokens"] == 16
            if not verified["not_used"]:
                break
            assert (verified["not_used"], attempt < 10) == (["prefetch slot"], True)
            server.post("/flush_cache?timeout=30")
            serve_through_slots(server, oracle)

    def test_status_has_the_options_in_effect_the_memory_and_the_last_rebalance(self, server):
        now, expert = status(server), 3 * 64 * 64 * 2
        assert now["memory_bytes"]["replicas"] == now["memory_bytes"]["slots"] == 3 * 2 * expert
        assert now["memory_bytes"]["staging"] >= 10 * expert
        assert now["last_rebalance"]["after"] >= now["last_rebalance"]["before"]
        assert abs(now["last_rebalance"]["time"] - time.time()) < 600
        wanted = {"ep_transport": "torch", "ep_model_files": "plugin", "moe_a2a_backend": "moonep", "eplb_move_cost": 0}
        assert now["options"].items() >= wanted.items()
        assert all(word in run("status", server.url, *KEY).out for word in ("Mode: on", "MiB of prefetch", "moves"))
        exported = metrics(server)
        # An alert cannot see the first increase of a series that did not exist before.
        assert {f"late_jobs_total:{job}" for job in PLANS} <= exported.keys()
        assert 0 < now["audit"]["experts"] <= exported["audited_total:experts"]
        assert 0 < now["audit"]["routes"] <= exported["audited_total:routes"]
        assert "routes checked, none wrong" in run("status", server.url, *KEY).out

    def test_the_dashboard_and_the_alerts_name_only_what_a_server_exports(self, server):
        exported = monitoring.exported_series(requests.get(f"{server.url}/metrics", timeout=60).text)
        selectors = monitoring.selectors()
        assert len(selectors) > 10
        assert [wanted for wanted in selectors if not any(wanted.items() <= each.items() for each in exported)] == []

    def test_all_ranks_switch_at_one_step_under_load_and_no_token_changes(self, server, oracle):
        prompts = random_prompts([40, 9, 70], seed=50)
        with ThreadPoolExecutor() as pool:
            replies, switches = pool.submit(generate, server, prompts, 100), set()
            for mode in itertools.cycle(("off", "on", "baseline", "on")):
                set_mode(server, mode)
                time.sleep(0.1)
                states = server.get("/server_info")["internal_states"]
                if replies.done():
                    break
                switches.add(tuple(state["sglang_ep"]["mode_since_step"] for state in states))
        taken = [steps for steps in switches if None not in steps]
        assert len(taken) >= 2
        assert all(first == second for first, second in taken)
        oracle.check_replies(prompts, replies.result(), 100)

    def test_off_stops_all_of_it_and_keeps_the_placement(self, server, oracle):
        set_mode(server, "off")
        serve_some(server, oracle, 60)
        before = work_done(server)
        for seed in range(61, 64):
            serve_some(server, oracle, seed)
        assert work_done(server) == before
        assert before[-1] != IN_ORDER
        assert [metrics(server)[f"mode:{mode}"] for mode in ("off", "baseline", "on")] == [1, 0, 0]

    def test_the_control_routes_need_the_admin_key_and_a_known_mode(self, server, monkeypatch):
        for value in (1, 4, -1, 0.5):
            assert server.post("/set_internal_state", server_args={"ep_mode": value}) == [False, False]
        monkeypatch.delenv("SGLANG_ADMIN_API_KEY")
        assert "--admin-api-key" in refusal("mode", server.url, "on", *KEY)
        for headers in ({}, {"Authorization": f"Bearer {KEY[1]}"}):
            assert requests.post(f"{server.url}/ep/dump_load", headers=headers, timeout=60).status_code == 401
        assert run("mode", server.url, *KEY).out == "off\n"
        assert ADMIN_KEY not in run("status", server.url, *KEY, "--json").out


class TestOnlyMeasured:
    @pytest.fixture(scope="class", params=["SGLang's EPLB", "static placement"])
    @classmethod
    def server(cls, checkpoint, request):
        flags = (*DP_ATTENTION, "--moe-a2a-backend", "deepep", *REBALANCE_OFTEN)
        flags = ("--tp", "2", "--ep-size", "2") if request.param == "static placement" else flags
        measured = ("--enable-expert-distribution-metrics", "--enable-metrics")
        with serve(checkpoint, (*flags, *measured, *SMALL_MODEL), forked=True) as running:
            yield running

    def test_both_phases_are_measured_within_the_first_steps(self, server, oracle):
        (prompt,) = random_prompts([60])
        before = server.state()["balance"]["prefill"]
        oracle.check(server, [prompt], 12)
        after, exported = server.state()["balance"]["prefill"], metrics(server)
        recent = server.get("/server_info")["sglang_ep"]["balancedness"]
        for phase, stage in itertools.product(("prefill", "decode"), ("routed", "computed")):
            assert exported[f"phase_balancedness:{phase}:{stage}"] == recent[phase]["routed"] < 1
        assert after["mean_load"] - before["mean_load"] == oracle.counts(prompt).sum() / 2
        if not rebalances(server):
            by_rank = oracle.counts(prompt).view(4, 2, 8).sum(dim=2)
            assert after["peak_as_computed"] - before["peak_as_computed"] == by_rank.amax(dim=1).sum()

    def test_a_step_that_ends_in_a_rebalance_is_measured_like_any_other(self, server):
        before = rebalances(server)
        for token in range(2, 12):
            peak = server.state()["balance"]["prefill"]["peak_as_routed"]
            generate(server, [[token]], 1)
            # Of a token's three routes in each of three layers, two or three are on one rank.
            assert 6 <= server.state()["balance"]["prefill"]["peak_as_routed"] - peak <= 9
        assert (rebalances(server) > before) == server.get("/server_info")["enable_eplb"]

    def test_record_needs_neither_torch_nor_the_servers_disk(self, server, oracle, tmp_path, monkeypatch):
        (prompt,) = random_prompts([45], seed=1)
        monkeypatch.setattr(record, "_wait", lambda _: generate(server, [prompt], 1))
        monkeypatch.setattr(record, "Dumps", None)
        result_of("record", server.url, "-o", tmp_path / "load.json")
        assert np.array_equal(read_load(tmp_path / "load.json")[0], oracle.counts(prompt))

        with ThreadPoolExecutor() as pool:
            recording = pool.submit(
                run_apart, "record", server.url, "--seconds", 1, prelude=WITHOUT_TORCH, cwd=tmp_path
            )
            while not recording.done():
                generate(server, [prompt], 2)
        assert recording.result().status == 0, recording.result()
        assert read_load(tmp_path / "load.npz").shape[1:] == (4, 16)

    @pytest.mark.parametrize("server", ["SGLang's EPLB"], indirect=True)
    def test_off_holds_sglangs_eplb_still(self, server, oracle):
        set_mode(server, "off")
        before = rebalances(server)
        serve_some(server, oracle, 2)
        assert rebalances(server) == before
        set_mode(server, "on")
        serve_some(server, oracle, 3)
        assert rebalances(server) > before
