"""`status`, `mode`, `record` and `trial` on several stand-in servers. test_disaggregation.py has a real router."""

import pytest
import torch

from devtools.ports import free_port
from sglang_ep.cli import trial
from sglang_ep.config import MODE_NUMBERS
from support.command import refusal, result_of, run

NO_STEPS = {"speed_up": None, "low": None, "high": None, "steps": 0, "seconds": 0}


def found(low, high, seconds=10):
    row = {"tokens": 100, "steps": 50, "baseline_ms": 12, "on_ms": 10}
    figures = {"speed_up": (low + high) / 2, "low": low, "high": high, "steps": 50, "seconds": seconds}
    return figures | {"sizes": [row], "history": [[4, (low + high) / 2, low, high]], "time": {"on": None}}


@pytest.fixture
def worker(stand_in, tmp_path, monkeypatch):
    """Starts one whose trial ends at once, with the figures given."""
    monkeypatch.setattr(trial, "_POLL", 0.01)

    def start(prefill=NO_STEPS, decode=NO_STEPS, faster=None, key=None, version="0.3.0", **more):
        balance = {"prefill": {"baseline": 0.91, "computed": 0.98}, "decode": {"baseline": None, "computed": None}}
        status = {"rank": 0, "replica": 0, "mode": "baseline", "mode_since_step": 0, "steps": 0, "measures": True}
        status |= {"balancedness": balance, "time": None, "trial": None, "why_no_trial": None}
        status |= {"moves": 0, "version": version}
        status["options"] = {"enable_eplb": True, "eplb_algorithm": "deepseek", "ep_dispatch_algorithm": "static"}
        status["costs"] = {"prefill_route_us": 0, "decode_route_us": 0, "crossing": 0, "move": 0, "slowness": [1, 1.3]}

        def on_post(route, body):
            if route == "dump":
                torch.save(
                    {"logical_count": torch.ones(3, 2, 4)}, tmp_path / f"expert_distribution_recorder_{id(status)}.pt"
                )
            elif route == "set" and "ep_mode" in body["server_args"]:
                status["mode"] = {own: mode for mode, own in MODE_NUMBERS.items()}[body["server_args"]["ep_mode"]]
            elif route == "set":
                status.update(steps=99, trial={"number": 1, "running": False, "prefill": prefill, "decode": decode})
                status["trial"] |= {"faster": faster, "overall": prefill}
            return [True]

        info = {"internal_states": [{"sglang_ep": status}], "expert_distribution_recorder_mode": "stat"}
        return stand_in(info | more, on_post, key)[0]

    return start


def test_a_routers_workers_are_found_each_once_and_one_that_is_down_is_named(worker, stand_in):
    first, second, down = worker(key="made-up"), worker(key="made-up"), f"http://127.0.0.1:{free_port()}"
    listed = [{"url": url} for url in (f"{first}@0", f"{first}@1", second, down)]
    router, key = (
        stand_in({"workers": listed}, key="made-up")[0],
        ("--api-key", "made-up", "--admin-api-key", "made-up"),
    )
    by_url = {each["url"]: each for each in result_of("mode", router, first, "on", *key, status=1)["servers"]}
    assert {url: each.get("mode") for url, each in by_url.items()} == {first: "on", second: "on", down: None}
    status, out, _ = run("status", router, *key[:2])
    rows = [line.split() for line in out.splitlines() if "prefill" in line]
    assert sorted(rows) == sorted([url[7:], "on", "prefill", "0.980", "0.910", "1"] for url in (first, second))
    assert (status, f"Failed: {down}: cannot connect" in out) == (1, True)
    assert "--api-key" in refusal("status", router)


def test_what_is_no_server_is_called_that(stand_in):
    assert "no workers" in refusal("status", stand_in({"workers": []})[0])
    assert "neither an SGLang server nor" in refusal("status", stand_in({"workers": 3})[0])


def test_a_misspelt_mode_is_not_taken_for_a_host(worker):
    assert "is not one of" in refusal("mode", worker(), "of")


def test_each_server_is_recorded_to_a_file_of_its_own(worker, tmp_path):
    urls, without = [worker(), worker()], worker(expert_distribution_recorder_mode=None)
    options = "--seconds", 0.01, "--dump-dir", tmp_path, "-o", tmp_path / "load.json"
    *done, failed = result_of("record", *urls, without, *options, status=1)["servers"]
    assert [each["load"]["path"] for each in done] == [
        f"{tmp_path}/load.{url[7:].replace(':', '_')}.json" for url in urls
    ]
    assert (len(list(tmp_path.glob("load.*.json"))), "recorder is off" in failed["error"]) == (2, True)


@pytest.mark.parametrize(
    ("prefill", "faster"),
    [(found(1.1, 1.2), "on"), (found(0.8, 0.9), "baseline"), (found(0.99, 1.2), None), (NO_STEPS, None)],
)
def test_the_side_that_the_server_found_faster_is_kept(worker, prefill, faster):
    result = result_of("trial", worker(prefill, faster=faster), "--keep-faster")
    assert (result["faster"], result["mode"]) == (faster, faster or "baseline")
    out = run("trial", worker(prefill, faster=faster)).out
    assert "The mode is still baseline" in out
    assert ("cannot tell yet" in out.lower()) == ("Run it again" in out) == (faster is None)


def test_a_server_whose_trial_could_keep_the_slower_side_is_not_tried(worker):
    assert "sglang-ep 0.2.0" in refusal("trial", worker(version="0.2.0"))


def test_a_fleets_trial_has_one_page_in_which_a_servers_text_stays_text(worker, tmp_path):
    urls = worker(found(1.1, 1.2), model_path="<script>"), worker(decode=found(1, 1.1)), f"127.0.0.1:{free_port()}"
    servers = result_of("trial", *urls, "-o", page := tmp_path / "trial.html", status=1)["servers"]
    assert [servers[0]["prefill"]["low"], servers[1]["decode"]["high"], servers[2]["ok"]] == [1.1, 1.1, False]
    text = page.read_text()
    assert (text.count("<img"), "&lt;script&gt;" in text, "<script" in text, "Failed:" in text) == (
        2,
        True,
        False,
        True,
    )
