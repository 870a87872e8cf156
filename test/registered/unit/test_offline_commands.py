"""`plan`, and what the commands that read a load have in common."""

import json
import os
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from sglang_ep import plan_placement, read_load
from sglang_ep.planning.loads import arrivals, balancedness, rank_loads
from support.command import EXAMPLE, refusal, result_of, run_apart

INPUTS = Path(__file__).parents[2] / "inputs"
RNG = np.random.default_rng(0)
SHARES = RNG.dirichlet(np.ones(16), 3)
# Two dense layers first.
LOAD = np.pad(RNG.multinomial(10**5, SHARES), ((2, 0), (0, 0)))
LAYOUT = ("--ranks", 4, "--redundant", 4)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "load.json").write_text(json.dumps({"logical_count": LOAD.tolist()}))
    return tmp_path


def written(name):
    with open(name) as file:
        return yaml.safe_load(file)


def test_a_plan_is_the_planners_and_its_figures_are_the_files(folder):
    result = result_of("plan", "load.json", *LAYOUT, "-o", "a plan.json")
    placement = plan_placement(LOAD, ranks=4, redundant=4)
    assert written("a plan.json") == {"physical_to_logical_map": placement.tolist()}
    assert result["balancedness_before"] == pytest.approx(balancedness(LOAD.reshape(5, 4, 4).sum(axis=2)))
    assert result["balancedness_after"] == pytest.approx(balancedness(rank_loads(LOAD, placement, 4)))
    assert shlex.split(result["flags"])[-4:] == [
        "--ep-num-redundant-experts",
        "4",
        "--init-expert-location",
        str(folder / "a plan.json"),
    ]


def test_each_engine_gets_its_own_layer_numbers():
    rows = plan_placement(LOAD, ranks=4, redundant=4)[2:]
    # As vllm-ascend dumps it.
    torch.save(torch.tensor(LOAD[2:]), "bare.pt")
    for load in (["load.json"], ["bare.pt", "--dense-layers", 2]):
        result_of("plan", *load, *LAYOUT, "--format", "tensorrt-llm", "-o", "t.yaml")
        assignments = {2: rows[0].tolist(), 3: rows[1].tolist(), 4: rows[2].tolist()}
        assert written("t.yaml") == {
            "num_slots": 20,
            "layer_updates_per_iter": 0,
            "initial_global_assignments": assignments,
        }
        result_of("plan", *load, *LAYOUT, "--format", "vllm-ascend", "-o", "a.json")
        assert written("a.json")["moe_layer_count"] == 3
        last = written("a.json")["layer_list"][2]
        assert (last["layer_id"], last["device_count"]) == (2, 4)
        assert last["device_list"][1] == {"device_id": 1, "device_expert": rows[2, 5:10].tolist()}
    for current in ("t.yaml", "a.json"):
        assert result_of("plan", "load.json", "--ranks", 4, "--from", current)["moves"] == 0
    assert "--dense-layers" in refusal("plan", "bare.pt", "--ranks", 4, "--from", "t.yaml")
    assert "for 4 ranks, not 2" in refusal("plan", "load.json", "--ranks", 2, "--from", "a.json")


def test_a_layer_that_the_recorder_has_missed_is_not_dense():
    # V4's first three layers route by hash, and some engines do not count them.
    np.save("v4.npy", np.pad(RNG.integers(1, 99, (40, 256)), ((3, 0), (0, 0))))
    options = "v4.npy", "--ranks", 8, "--format", "vllm-ascend"
    result = result_of("plan", *options, "--model", "v4-flash", "-o", "a.json")
    layers = [[own["device_expert"] for own in layer["device_list"]] for layer in written("a.json")["layer_list"]]
    assert [np.array_equal(np.ravel(layer), np.arange(256)) for layer in layers] == [True] * 3 + [False] * 40
    assert json.loads(shlex.split(result["flags"])[-1]) == {
        "eplb_config": {"expert_map_path": os.path.abspath("a.json")}
    }
    assert result_of("plan", *options, "--from", "a.json")["moves"] == 0


def test_a_row_for_mtp_is_kept_for_the_engines_that_need_it():
    options = INPUTS / "two_layers.json", "--ranks", 2, "--from", INPUTS / "mtp_row.yaml"
    result_of("plan", *options, "--format", "tensorrt-llm", "-o", "t.yaml")
    given, kept = (written(path)["initial_global_assignments"] for path in (INPUTS / "mtp_row.yaml", "t.yaml"))
    assert (list(kept), kept[2]) == ([0, 1, 2], given[2])


def test_a_mask_given_as_a_load_is_pointed_out(folder):
    (folder / "mask.json").write_text("[[1, 1, 0, 0, 1, 0, 0, 1], [0, 1, 1, 0, 0, 1, 0, 1]]")
    assert "looks like a placement" in result_of("plan", "mask.json", "--ranks", 2)["notes"][0]


def test_moves_are_limited_and_groups_kept():
    result_of("plan", "load.json", *LAYOUT, "--nodes", 2, "--groups", 4, "-o", "p.json")
    before = np.array(written("p.json")["physical_to_logical_map"])
    assert all(len(set(node)) == 2 for node in (before // 4).reshape(10, -1).tolist())
    np.save("drifted.npy", LOAD[:, ::-1])
    result = result_of("plan", "drifted.npy", "--ranks", 4, "--from", "p.json", "--max-moves", 3, "-o", "p.json")
    assert 0 < result["moves"] == arrivals(before, written("p.json")["physical_to_logical_map"], 4).sum() <= 3
    assert result["balancedness_after"] > result["balancedness_before"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("plan cut.json --ranks 4 -o out.json", "cut.json: it is truncated"),
        ("plan gone.json --ranks 4 -o out.json", "gone.json: No such file"),
        ("plan load.json --ranks 4 --redundant 3 -o out.json", "try --redundant 0 or 4"),
        ("plan load.json --ranks 4 --nodes 3 -o out.json", "--nodes 3"),
        ("plan load.json --ranks 4 --max-moves 3 -o out.json", "needs --from"),
        ("plan load.json --ranks 4 --from load.json -o out.json", "load.json: it is not a placement"),
        ("plan load.json --ranks 0 -o out.json", "--ranks"),
        ("plan load.json --ranks 4 -o load.json", "would be overwritten"),
        ("plan load.json --ranks 4 -o out.txt", "must end in .json or .pt"),
        ("plan load.json --ranks 4 -o gone/out.json", "not a folder"),
        ("plan load.json --ranks 4 --dense-layers 3", "starts with 2 dense layers"),
        ("report load.json --placement cut.json -o out.json", "cut.json: it is truncated"),
        ("report load.json -o .", "not a regular file"),
        ("report load.json --placement plan.json -o out.json", "does not say how many ranks it is for: give --ranks"),
        ("simulate load.json --ranks 2048", "more than any deployment of 16 experts has"),
        ("simulate load.json --redundant 4000", "more than any deployment of 16 experts has"),
        ("simulate load.json --preset v3-h100", "v3 has 58 MoE layers of 256 experts, and load.json has 3 of 16"),
        ("simulate load.json --model v5", "none of v3"),
        ("simulate load.json --model load.json", "no size under `num_hidden_layers`"),
        ("simulate load.json --gpu load.json", "not a file of `sglang-ep fit-costs`"),
        ("fit-costs load.json", "load.json: "),
        ("simulate load.json --ranks 4,x", "--ranks"),
        ("simulate load.json --copy-us nan", "--copy-us"),
        (f"simulate load.json --score {shlex.quote(str(EXAMPLE))}", "granite.npz: it does not fit"),
    ],
)
def test_bad_input_is_one_line_and_touches_nothing(folder, arguments, cause):
    (folder / "cut.json").write_text((folder / "load.json").read_text()[:-20])
    (folder / "out.json").write_text("kept")
    (folder / "plan.json").write_text(json.dumps([list(range(16))] * 5))
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert cause in refusal(*shlex.split(arguments))
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_the_examples_run_without_sglang_or_torch(folder):
    prelude = f"""
import sys
sys.modules.update(sglang=None, torch=None)
from sglang_ep.cli.main import main
main(["plan", {str(EXAMPLE)!r}, "--ranks", "4", "--redundant", "4", "-o", "placement.json"])
main(["simulate", {str(EXAMPLE)!r}, "--ranks", "2", "--preset", "granite-cpu", "--max-steps", "8"])
main(["report", {str(EXAMPLE)!r}, "--ranks", "4", "--placement", "placement.json"])
"""
    (folder / "dump.pt").write_bytes(b"\x80\x02")
    status, out, err = run_apart("plan", "dump.pt", "--ranks", 2, prelude=prelude, env=os.environ | {"LC_ALL": "C"})
    assert "Wrote report.html" in out
    assert (status, "needs PyTorch" in err.splitlines()[-1]) == (2, True)
    # Each of Granite's tokens takes 8 routes in each of 24 layers.
    assert not (read_load(EXAMPLE).sum(axis=2) % 8).any()


def test_compiling_is_announced_only_when_it_happens(capsys):
    from numba import njit

    from sglang_ep.cli.compile import announcing_compilation

    function = njit(lambda: 1)
    for expected in (1, 0):
        with announcing_compilation():
            function()
        assert capsys.readouterr().err.count("Compiling") == expected
