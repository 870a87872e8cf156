"""`record`, `verify` and `doctor` on real servers, and a planned placement at launch."""

import json
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch
from sglang.srt.environ import third_party_cache_defaults

from devtools.forks import CONTEXT
from devtools.server import DP_ATTENTION, serve
from sglang_ep import read_load
from sglang_ep.cli import record
from sglang_ep.formats.load import read_trace
from sglang_ep.patches import series
from support.checkpoints import deepseek_v3_config, random_model, random_prompts, write_checkpoint
from support.command import refusal, result_of, run, run_apart
from support.oracle import COPY_EAGERLY, SMALL_MODEL, Oracle, generate, rebalances

pytestmark = pytest.mark.slow

INTERVAL = 20
LOAD = [[0] * 16] + [[90, 80] + [5] * 14] * 3


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint(deepseek_v3_config(), tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    """Planned by the command, and then saved again as a Windows editor would."""
    folder = tmp_path_factory.mktemp("plan")
    np.save(folder / "load.npy", LOAD)
    result = result_of("plan", folder / "load.npy", "--ranks", 2, "--redundant", 4, "-o", folder / "plan.json")
    (folder / "PLAN.JSON").write_text((folder / "plan.json").read_text(), encoding="utf-16")
    return result["flags"].replace("plan.json", "PLAN.JSON").split(), json.loads((folder / "plan.json").read_text())


@pytest.fixture(scope="module")
def plain(checkpoint):
    with serve(checkpoint, SMALL_MODEL, forked=True) as server:
        yield server


@pytest.fixture(scope="module")
def balanced(checkpoint, planned):
    """Under SGLang's own algorithm, which shares the recorder."""
    eplb = ("--enable-eplb", "--eplb-rebalance-num-iterations", str(INTERVAL), "--eplb-save-placement", "live.json")
    with serve(checkpoint, (*planned[0], *DP_ATTENTION[2:], *COPY_EAGERLY, *eplb, *SMALL_MODEL), forked=True) as server:
        yield server


def live_placement(server):
    time.sleep(0.5)
    return json.loads((server.folder / "live.json").read_text())


def test_a_server_starts_from_the_plan_however_it_was_saved(balanced, planned):
    assert live_placement(balanced) == planned[1]


def test_a_recording_has_every_step_across_rebalances(balanced, checkpoint, tmp_path, monkeypatch):
    (prompt,), replies = random_prompts([45], seed=1), []
    monkeypatch.setattr(record, "_wait", lambda _: replies.extend(generate(balanced, [prompt], 2 * INTERVAL + 5)))
    before = rebalances(balanced)
    result = result_of("record", balanced.url, "-o", tmp_path / "load.pt")
    assert rebalances(balanced) >= before + 4
    steps = read_load(tmp_path / "load.pt")
    assert not list(balanced.folder.glob("*.pt")), "a dump is left on the server"
    assert len(steps) == result["load"]["steps"] == 2 * INTERVAL + 5
    launch = read_trace(tmp_path / "load.pt").launch
    assert launch == (checkpoint.name, json.loads((checkpoint / "config.json").read_text()), None, True, 2, 1, 1)
    assert np.array_equal(steps[0], Oracle(checkpoint).counts(prompt))
    assert np.array_equal(steps.sum(axis=0), Oracle(checkpoint).counts(prompt + replies[0]["output_ids"][:-1]))


def test_a_recording_takes_nothing_from_eplb_and_does_not_blind_it(balanced, tmp_path):
    def eplbs_counts():
        balanced.post("/dump_expert_distribution_record")
        return torch.load(max(balanced.folder.glob("*.pt")), weights_only=True)["logical_count"].sum()

    # From just after a rebalance, so that no other comes in between.
    before = rebalances(balanced)
    while rebalances(balanced) == before:
        generate(balanced, random_prompts([2]), 1)
    generate(balanced, random_prompts([10], seed=3), 1)
    gathered = eplbs_counts()
    assert gathered >= 10 * 3 * 3

    (output := tmp_path / "load.json").write_text("kept")
    assert "Record while the server has requests" in refusal("record", balanced.url, "--seconds", 0.1, "-o", output)
    assert output.read_text() == "kept"
    assert eplbs_counts() == gathered
    generate(balanced, random_prompts([7], seed=4), 1)
    assert eplbs_counts() == gathered + 7 * 3 * 3


def test_a_recorder_that_is_off_is_left_alone(plain, tmp_path):
    assert "--expert-distribution-recorder-mode stat" in refusal("record", plain.url, "-o", tmp_path / "load.pt")
    assert generate(plain, random_prompts([3]), 1)


def test_verify_passes_rounding_and_fails_two_swapped_experts(plain, balanced, tmp_path):
    arguments = ("verify", plain.url, balanced.url, "--new-tokens", 8)
    rounding = result_of(*arguments)
    assert 0 < rounding["median_difference"] < rounding["tolerance"] / 10

    # In the last layer only, where the fault reaches no other token.
    model = random_model(deepseek_v3_config())
    for weights in model.model.layers[-1].mlp.experts.parameters():
        weights.data[[3, 12]] = weights.data[[12, 3]]
    model.to(torch.bfloat16).save_pretrained(tmp_path)
    assert balanced.post("/update_weights_from_disk", model_path=str(tmp_path))["success"]
    status, out, _ = run(*arguments)
    assert status == 1
    assert "FAIL" in out


@pytest.mark.each_release
def test_doctor_tries_every_patch_and_names_one_that_fails():
    without_a_target = "import sglang.srt.layers.rotary_embedding.factory as factory; del factory.get_rope_cpu"
    with ProcessPoolExecutor(1, CONTEXT, exec, (without_a_target, {})) as process:
        status, out, _ = process.submit(run, "doctor", "--json").result()
    result = json.loads(out)
    states = {patch["name"]: patch["state"] for patch in result["patches"]}
    assert status == 1
    assert "get_rope_cpu" in states.pop("cpu.layers")
    assert set(states.values()) == {"applies"}
    assert states.keys() >= {*series.ENTRY, *series.ANY_HOST, *series.BALANCER, *series.OUR_MODEL_FILES}
    assert len(result["problems"]) == 1
    assert "CPU platform" in result["platform"]
    assert result["transports"]["gloo"] == "found"


def test_doctor_names_a_cache_folder_that_sglang_cannot_make_as_the_one_cause(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    for name in third_party_cache_defaults():
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("SGLANG_CACHE_DIR", str(tmp_path / "file/cache"))
    (problem,) = json.loads(run_apart("doctor", "--json").out)["problems"]
    assert "set SGLANG_CACHE_DIR" in problem
