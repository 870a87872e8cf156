"""`record` and `verify` against stand-ins for the servers that cannot run here: plain SGLang, and noisy GPUs."""

from pathlib import Path

import numpy as np
import pytest
import torch

from sglang_ep import read_load
from sglang_ep.formats import load
from support.command import refusal, result_of, run

STEPS = torch.arange(1, 25).reshape(3, 2, 4)


@pytest.fixture
def recording(stand_in, tmp_path):
    def start(key=None, **info):
        def on_post(route, _):
            if route == "dump":
                torch.save({"logical_count": STEPS}, tmp_path / "expert_distribution_recorder_2.pt")

        torch.save({"logical_count": 2 * STEPS}, tmp_path / "expert_distribution_recorder_3.pt")
        url, posted = stand_in({"expert_distribution_recorder_mode": "stat"} | info, on_post, key)
        return ("record", url, "--seconds", 0.01, "--dump-dir", tmp_path, "-o", tmp_path / "load.json"), posted

    return start


@pytest.mark.parametrize(
    ("info", "routes"),
    [
        ({}, "start stop dump"),
        ({"expert_balancedness_report_mode": "server_log"}, "start dump"),
        (
            {
                "enable_eplb": True,
                "eplb_algorithm": "incremental",
                "internal_states": [{"expert_distribution_recorder_dir": "."}],
            },
            "start dump",
        ),
    ],
)
def test_the_recorder_is_left_as_it_was_found(recording, tmp_path, info, routes):
    arguments, posted = recording(**info, expert_distribution_recorder_buffer_size=3)
    assert "ring is full" in result_of(*arguments)["notes"][-1]
    assert posted == routes.split()
    assert np.array_equal(read_load(tmp_path / "load.json"), STEPS)


@pytest.mark.parametrize(("stages", "nodes"), [(1, 4), (2, 2)])
def test_a_recording_has_the_nodes_that_the_experts_span(recording, tmp_path, stages, nodes):
    result_of(*recording(ep_size=16, nnodes=4, pp_size=stages)[0])
    launch = load.read_trace(tmp_path / "load.json").launch
    assert (launch.ranks, launch.nodes) == (16, nodes)


def test_plain_sglangs_eplb_is_reset_only_on_request_and_never_stopped(recording):
    arguments, posted = recording(enable_eplb=True)
    assert "--allow-reset" in refusal(*arguments)
    assert posted == []
    result_of(*arguments, "--allow-reset")
    assert posted == ["start", "dump"]


def test_a_dump_on_another_host(recording, tmp_path, monkeypatch):
    monkeypatch.setattr(load, "_WAIT_SECONDS", 0)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    line = refusal(*recording()[0], "--dump-dir", elsewhere)
    assert "copy it here" in line
    assert not (tmp_path / "load.json").exists()


def test_a_key_is_asked_for_and_sent(recording, monkeypatch):
    monkeypatch.delenv("SGLANG_ADMIN_API_KEY")
    arguments, _ = recording(key="made-up")
    assert "--api-key" in refusal(*arguments)
    assert result_of(*arguments, "--api-key", "made-up")["load"]["steps"] == 3


def model(noise=0.0, fault=0.0, faulty_prompts=16, runner_up=1.0, tips=False):
    """noise: fresh in every pass. fault: the same in every pass. tips: it answers with another token."""
    rng = np.random.default_rng([int(fault == 0), int(noise * 1e6)])

    def reply(index, prompt, count):
        tokens = prompt + [7 + tips] * count
        highest = -1 - np.array([0, runner_up, 2, 3, 4]) + rng.normal(0, noise, (len(tokens), 5))
        highest += fault if index < faulty_prompts else 0
        chosen = [[row[0], token] for row, token in zip(highest.tolist(), tokens, strict=True)]
        top = [[[value, 7 + place] for place, value in enumerate(row)] for row in highest.tolist()]
        parts = {"input": slice(len(prompt)), "output": slice(len(prompt), None)}
        return {
            "meta_info": {
                f"{side}_{name}_logprobs": rows[part]
                for side, part in parts.items()
                for name, rows in (("token", chosen), ("top", top))
            }
        }

    return lambda _, body: [
        reply(*prompt, body["sampling_params"]["max_new_tokens"]) for prompt in enumerate(body["input_ids"])
    ]


@pytest.mark.parametrize(
    ("dtype", "first", "second", "status"),
    [
        ("bfloat16", {"noise": 0.1}, {"noise": 0.11}, 0),
        ("bfloat16", {"noise": 0.1}, {"noise": 0.1, "fault": 0.5}, 1),
        ("bfloat16", {"noise": 0.03}, {"noise": 0.03, "fault": 0.05}, 1),
        ("bfloat16", {"noise": 0.01}, {"noise": 0.5}, 1),
        ("float32", {}, {"fault": 0.001}, 1),
        ("float32", {}, {"fault": 0.001, "faulty_prompts": 8}, 1),
        ("float32", {}, {"fault": 0.001, "faulty_prompts": 1}, 0),
        ("float32", {}, {"fault": np.nan}, 1),
        ("float32", {"runner_up": 1e-6}, {"runner_up": 1e-6, "tips": True}, 0),
        ("float32", {}, {"tips": True}, 1),
    ],
)
def test_noise_is_told_from_a_fault(stand_in, dtype, first, second, status):
    urls = [stand_in({"dtype": dtype, "skip_tokenizer_init": True}, model(**kind))[0] for kind in (first, second)]
    assert result_of("verify", *urls, status=status)["ok"] == (status == 0)


@pytest.mark.parametrize(("second", "status"), [({"noise": 0.11}, 0), ({"noise": 0.1, "fault": 0.5}, 1)])
def test_noise_is_told_from_a_fault_with_what_a_router_passes_on(stand_in, tmp_path, second, status):
    def behind_a_router(**kind):
        answer = model(**kind)

        def route(request, body):
            (reply,) = answer(request, body | {"input_ids": [body["input_ids"]]})
            return {"meta_info": reply["meta_info"] | {"input_top_logprobs": []}}

        info = {"dtype": "bfloat16", "skip_tokenizer_init": True, "disaggregation_mode": "decode"}
        return stand_in(info, lambda *_: [])[0], "--router", stand_in({}, route)[0]

    result_of("verify", *behind_a_router(noise=0.1), "--save", file := tmp_path / "answers.json")
    assert result_of("verify", *behind_a_router(**second), "--against", file, status=status)["ok"] == (status == 0)


def test_a_server_that_cannot_be_compared_is_no_pass(stand_in):
    url, _ = stand_in({}, lambda *_: [])
    assert "lack the log-probabilities" in refusal("verify", url, url)


def test_saved_answers_stand_in_for_the_first_server(stand_in, tmp_path):
    def start(started, **kind):
        info = {"dtype": "float32", "skip_tokenizer_init": True, "startup_time": {"load": started}, "api_key": "secret"}
        return stand_in(info, model(**kind))[0]

    url, file = start(1.5), tmp_path / "answers.json"
    assert result_of("verify", url, "--save", file, "--new-tokens", 5)["prompts"] == 16
    assert "secret" not in file.read_text()
    first, again = file.read_text(), result_of("verify", url, "--save", file, "--new-tokens", 5)
    assert Path(again["kept"]).read_text() == first
    assert "has not been restarted" in result_of("verify", url, "--against", file)["notes"][-1]
    file.write_text(file.read_text(), encoding="utf-16")
    restarted = result_of("verify", start(1.6), "--against", file)
    assert (restarted["notes"], restarted["same_server"], restarted["positions"]) == ([], False, 16 * (48 + 5 - 1))
    assert "met no replica and no prefetch slot and no moved expert" in run("verify", url, "--against", file).out
    assert result_of("verify", start(1.7, fault=0.001), "--against", file, status=1)["verdict"] == "wrong"

    assert "leave them out" in refusal("verify", url, "--against", file, "--new-tokens", 9)
    for arguments in ((url,), (url, url, "--save", file)):
        assert "give two URLs, or one" in refusal("verify", *arguments)
    file.write_bytes(file.read_bytes()[:5000])
    assert "not a whole file" in refusal("verify", url, "--against", file)


@pytest.mark.parametrize(("info", "name"), [({}, "127.0.0.1"), ({"startup_time": {"load": 1.5}}, "localhost")])
def test_one_server_twice_is_called_that(stand_in, info, name):
    url, _ = stand_in({"skip_tokenizer_init": True} | info, model())
    status, out, _ = run("verify", url, url.replace("127.0.0.1", name) + "/v1")
    assert (status, "the same server" in out, "PASS" in out) == (0, True, False)


@pytest.mark.parametrize("command", ["status", "mode"])
def test_plain_sglang_has_no_mode(stand_in, command):
    assert "plain SGLang" in refusal(command, stand_in({"internal_states": [{}]})[0])
