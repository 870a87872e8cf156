"""The baseline, the timers and the trial, on a small V4 whose routes are known. Its second rank is slow."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

from devtools.server import ADMIN_KEY, DP_ATTENTION, serve
from devtools.traffic import in_the_background
from sglang_ep.cli import trial
from sglang_ep.formats.load import read_trace
from sglang_ep.planning.dispatch.plain import static_targets
from support.command import refusal, result_of, run
from support.oracle import SMALL_MODEL, Oracle, generate, metrics
from support.replaying import prompts_of, skewed_routes, slow_down, write_replaying_model

pytestmark = pytest.mark.slow

ROUTES, INTERVAL = skewed_routes(layers=2), 12
COMMON = ("--enable-eplb", "--ep-num-redundant-experts", "4", "--eplb-rebalance-num-iterations", str(INTERVAL))
COMMON += ("--eplb-save-placement", "live.json", "--disable-radix-cache", "--enable-metrics", *SMALL_MODEL)
DEEPEP, OURS = (*DP_ATTENTION, "--moe-a2a-backend", "deepep"), ("--eplb-algorithm", "incremental")
SLOWER, KEYS = partial(slow_down, 1, 3), {"api_key": None, "admin_api_key": ADMIN_KEY}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_replaying_model(ROUTES, tmp_path_factory.mktemp("model"), 64, 64)


@pytest.fixture(scope="module")
def oracle(checkpoint):
    return Oracle(checkpoint)


def status(server):
    return server.get("/server_info")["sglang_ep"]


def placement(server):
    time.sleep(0.3)
    return np.array(json.loads((server.folder / "live.json").read_text())["physical_to_logical_map"])


def repeat(server, prompt, steps):
    """The same prompt, from the first rank. Returns the last step's mean and busiest load, and the baseline's."""
    for _ in range(steps - 1):
        generate(server, [prompt], 1, routed_dp_rank=0)
    before = server.state()["balance"]["prefill"]
    generate(server, [prompt], 1, routed_dp_rank=0)
    after = server.state()["balance"]["prefill"]
    return [after[name] - before[name] for name in ("mean_load", "peak_as_computed", "peak_as_baseline")]


def as_sglang(prompt):
    """What a step of that prompt would be under SGLang's own plan for it, counted from the routes."""
    from sglang.srt.eplb.eplb_algorithms import deepseek

    counts = np.stack([np.bincount(own.ravel(), minlength=16) for own in ROUTES[prompt].swapaxes(0, 1)])
    planned = deepseek.rebalance_experts(torch.from_numpy(counts), 20, 1, 1, 2, False)[0].numpy()
    loads = [np.bincount(static_targets(row, 2, 1)[0] // 10, own) for row, own in zip(planned, counts, strict=True)]
    return counts.sum() / 2, np.max(loads, axis=1).sum()


def mixed_traffic(server):
    def request(seed):
        prompts = prompts_of([30 + seed % 5 * 20, 60], seed)
        return prompts, generate(server, prompts, 4)

    return in_the_background(request)


def wait_until(test, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := test()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return found


def tried(server, *options, pairs=5):
    """Run the command, and end its trial after so many pairs of blocks, however slow the host is."""
    number = (status(server)["trial"] or {}).get("number")
    with ThreadPoolExecutor() as pool:
        trying = pool.submit(result_of, "trial", server.url, *options)
        wait_until(
            lambda: (now := status(server)["trial"]) and now["number"] != number and now.get("pairs", 0) >= pairs
        )
        server.post("/set_internal_state", server_args={"ep_trial": 0})
    return trying.result()


def test_the_meter_counts_sglangs_own_eplb_from_its_routes_in_every_step(checkpoint):
    (prompt,) = prompts_of([200], 0)
    with serve(checkpoint, (*DEEPEP, *COMMON, "--enable-expert-distribution-metrics"), forked=True) as server:
        repeat(server, prompt, 2 * INTERVAL + 2)
        mean, peak = as_sglang(prompt)
        # One of these ends in a rebalance, which clears the recorder's counts.
        assert [repeat(server, prompt, 1) for _ in range(INTERVAL + 2)] == [[mean, peak, peak]] * (INTERVAL + 2)


@pytest.mark.each_release
class TestWithAllToAll:
    """These follow one another."""

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, checkpoint):
        flags = (*DEEPEP, *COMMON, *OURS, "--ep-mode", "baseline", "--enable-dp-attention-local-control-broadcast")
        # Blocks are then short. test_balanced_requests.py has a trial that switches the requests too.
        flags += ("--load-balance-method", "round_robin")
        with serve(checkpoint, flags, forked=True, prepare=SLOWER) as running:
            yield running

    def test_an_idle_server_is_told_how_to_get_load_and_is_left_as_it_was(self, server, monkeypatch):
        monkeypatch.setattr(trial, "_IDLE", 0.5)
        assert f"-m sglang.benchmark.serving --backend sglang --base-url {server.url} " in refusal("trial", server.url)
        assert (status(server)["mode"], status(server)["trial"]["running"]) == ("baseline", False)

    def test_the_baseline_serves_as_sglangs_eplb_does_and_on_is_compared_with_that(self, server):
        (prompt,) = prompts_of([200], 0)
        mean, peak = as_sglang(prompt)
        assert repeat(server, prompt, 4 * INTERVAL) == [mean, peak, peak]
        result_of("mode", server.url, "on")
        _, served, baseline = repeat(server, prompt, 2 * INTERVAL)
        assert served != baseline == peak
        assert status(server)["balancedness"]["prefill"]["baseline"] == pytest.approx(mean / peak)
        result_of("mode", server.url, "baseline")
        assert repeat(server, prompt, 2 * INTERVAL) == [mean, peak, peak]
        assert "SGLang's EPLB, with deepseek" in run("status", server.url).out

    def test_a_trial_gives_each_phase_an_interval_and_no_token_changes(self, server, oracle, tmp_path):
        with mixed_traffic(server) as served:
            wait_until(lambda: status(server)["costs"]["slowness"][1] > 1)
            result = tried(server, "--keep-faster", "-o", page := tmp_path / "trial.html")
        for phase in ("prefill", "decode"):
            assert result[phase]["low"] < result[phase]["speed_up"] < result[phase]["high"]
            assert result[phase]["steps"] >= 16
            assert metrics(server)[f"trial:speed_up:{phase}"] == result[phase]["speed_up"]
        assert (result["previous"], result["mode"]) == ("baseline", result["faster"] or "baseline")
        assert status(server)["mode"] == result["mode"]
        for name in ("decode_tokens_per_second", "first_token_mean_ms", "between_tokens_mean_ms"):
            for side in ("baseline", "on", "ratio"):
                assert 0 < result["clients"][name][side]["low"] < result["clients"][name][side]["high"]
        # On so noisy a host, the few steps between the blocks may show no cost. unit/test_trial.py has its value.
        assert (result["trial_cost"]["moves"] > 0, 0 <= result["trial_cost"]["share"] < 1) == (True, True)
        assert bool(result["next_step"]) != bool(result["faster"])
        assert page.read_text().count("data:image/svg+xml") == 2
        shown = (result["date"], result["sglang"], "--eplb-algorithm incremental", "Time to first token, mean")
        assert all(text in page.read_text() for text in shown)
        wait_until(lambda: generate(server, [[5]], 1) and "trial found {" in server.log)
        for prompts, replies in served[-60::3]:
            oracle.check_replies(prompts, replies, 4)

    def test_status_and_the_metrics_divide_the_time_and_name_the_slow_rank(self, server):
        with mixed_traffic(server):
            wait_until(lambda: all(parts and parts["steps"] >= 8 for parts in status(server)["time"].values()))
        now, exported, text = status(server), metrics(server), run("status", server.url).out
        for phase, parts in now["time"].items():
            shares = {part: exported[f"step_share:{part}:{phase}"] for part in ("compute", "waiting", "links", "other")}
            assert shares.items() <= parts.items()
            assert (sum(shares.values()), min(shares.values()) > 0) == (pytest.approx(1), True)
        assert now["costs"]["slowness"] == [1, exported["rank_slowness:1"]]
        assert all(words in text for words in ("rank 1 is slow", "Waiting for the busiest rank", "Last trial: Decode"))

    def test_record_saves_the_costs(self, server, tmp_path):
        with mixed_traffic(server):
            result_of("record", server.url, "--seconds", 1, "-o", tmp_path / "load.npz")
        assert read_trace(tmp_path / "load.npz").costs.slowness[1] > 1.5

    def test_the_server_goes_back_by_itself_when_the_command_is_killed(self, server, oracle):
        result_of("mode", server.url, "on")
        with mixed_traffic(server) as served:
            command = subprocess.Popen([sys.executable, "-m", "sglang_ep.cli", "trial", server.url, "--seconds", "8"])
            wait_until(lambda: status(server)["trial"]["running"] and status(server)["trial"]["serving"])
            command.kill()
            command.wait()
            assert "a trial is running there" in refusal("trial", server.url)
            assert metrics(server)["mode:on"] == 0
            wait_until(lambda: metrics(server)["mode:on"] and not status(server)["moving"])
        assert (status(server)["mode"], status(server)["trial"]["serving"]) == ("on", None)
        for prompts, replies in served[-30::3]:
            oracle.check_replies(prompts, replies, 4)
        oracle.check(server, prompts_of([150, 20], 1), 8)

    def test_off_ends_a_trial_and_no_expert_moves_after_it(self, server):
        number = status(server)["trial"]["number"]
        with mixed_traffic(server) as served, ThreadPoolExecutor() as pool:
            trying = pool.submit(trial.run, urls=[server.url], seconds=600, keep_faster=True, output=None, **KEYS)
            wait_until(lambda: (now := status(server)["trial"])["number"] > number and now.get("pairs"))
            server.post("/set_internal_state", server_args={"ep_mode": 0})
            assert "set to off meanwhile" in trying.result()["notes"][0]
            wait_until(lambda: metrics(server)["mode:off"])
            before, count = placement(server), len(served)
            wait_until(lambda: len(served) > count + INTERVAL)
        assert (placement(server) == before).all()
        assert status(server)["mode"] == "off"

    @pytest.mark.parametrize("seconds", [-1, 1e9])
    def test_the_server_refuses_a_trial_without_end(self, server, seconds):
        assert server.post("/set_internal_state", server_args={"ep_trial": seconds}) == [False, False]


def test_with_no_all_to_all_every_rank_takes_up_the_same_figures_and_the_same_side(checkpoint, oracle):
    flags = ("--tp", "2", "--ep-size", "2", *COMMON, *OURS, "--ep-baseline-algorithm", "deepseek_vec")
    with serve(checkpoint, flags, forked=True, prepare=SLOWER) as server:
        with mixed_traffic(server) as served:
            wait_until(lambda: status(server)["costs"]["slowness"][1] > 1)
            # Ranks that chose differently would lose a route, or compute it twice.
            result = tried(server, pairs=2)
        assert "deepseek_vec and dynamic dispatch" in result["baseline"]
        assert metrics(server)["skipped_rebalances_total:failed"] == 0
        for prompts, replies in served[::6]:
            oracle.check_replies(prompts, replies, 4)
        repeat(server, prompt := prompts_of([200], 0)[0], 4 * INTERVAL)
        mean, peak, _ = repeat(server, prompt, 1)
        assert peak > 1.15 * mean, "the quick rank has no more routes than the slow one"


ENGINE = """
import json, sys
import sglang, sglang_ep

if __name__ == "__main__":
    keys = {"api_key": "secret-one", "admin_api_key": "secret-two"}
    with sglang.Engine(model_path=sys.argv[1], skip_tokenizer_init=True, max_total_tokens=4096, log_level="info",
                       ep_dispatch_algorithm="balanced", **keys) as engine:
        modes = [sglang_ep.engine_status(engine)["mode"]]
        sglang_ep.set_engine_mode(engine, "baseline")
        engine.generate(input_ids=[5, 6, 7], sampling_params={"max_new_tokens": 8, "ignore_eos": True})
        status = sglang_ep.engine_status(engine)
        print(engine.get_server_info())
        print(json.dumps([*modes, status["mode"], status["mode_since_step"], status["time"]["decode"]["steps"] > 0]))
"""


def test_an_engine_has_a_status_and_a_mode_and_shows_no_key(checkpoint, tmp_path):
    (script := tmp_path / "engine_user.py").write_text(ENGINE)
    done = subprocess.run([sys.executable, script, checkpoint], capture_output=True, text=True, timeout=600)
    assert '["on", "baseline", 0, true]' in done.stdout, done.stdout[-2000:] + done.stderr[-4000:]
    assert "secret-" not in done.stdout + done.stderr
