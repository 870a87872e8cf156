"""`plan`, `simulate` and `report`."""

import json
import os
import shlex

import numpy as np
import pytest
import torch
import yaml
from sglang.srt.eplb.eplb_algorithms import deepseek

from sglang_ep import plan_placement, read_load
from sglang_ep.planning.eplb_rule import eplb_rule
from sglang_ep.planning.metrics import arrivals, balancedness, rank_loads
from support.command import EXAMPLE, refusal, result_of, run, run_apart

RNG = np.random.default_rng(0)
SHARES = RNG.dirichlet(np.ones(16), 3)
# Two dense layers first.
LOAD = np.pad(RNG.multinomial(10**5, SHARES), ((2, 0), (0, 0)))
LAYOUT = ("--ranks", 4, "--redundant", 4)
ROUTES_ONLY = ("--read-us", 0, "--plan-us", 0, "--layer-us", 0)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "load.json").write_text(json.dumps({"logical_count": LOAD.tolist()}))
    return tmp_path


def written(name):
    with open(name) as file:
        return yaml.safe_load(file)


def simulated(counts, *options):
    np.save("counts.npy", counts)
    result = result_of("simulate", "counts.npy", *options)
    return {row["method"]: row for row in result["layouts"][0]["methods"]}, result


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
        ("simulate load.json --ranks 4,x", "--ranks"),
        ("simulate load.json --copy-us nan", "--copy-us"),
        (f"simulate load.json --score {shlex.quote(str(EXAMPLE))}", "granite.npz: it does not fit"),
    ],
)
def test_bad_input_is_one_line_and_touches_nothing(folder, arguments, cause):
    (folder / "cut.json").write_text((folder / "load.json").read_text()[:-20])
    (folder / "out.json").write_text("kept")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert cause in refusal(*shlex.split(arguments))
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize(("ranks", "nodes", "groups"), [(8, 1, None), (72, 1, None), (8, 2, 8), (8, 4, 4)])
def test_the_eplb_rule_is_sglangs(ranks, nodes, groups):
    load = np.random.default_rng(ranks).lognormal(8, 1, (6, 64)).astype(np.float32)
    theirs = deepseek.rebalance_experts(torch.tensor(load), 72, groups or 1, nodes, ranks, bool(groups))[0].numpy()
    assert np.array_equal(eplb_rule(load, ranks=ranks, redundant=8, nodes=nodes, groups=groups), theirs)


def test_steps_are_scored_one_by_one():
    methods, result = simulated([[[10**4, 0]], [[0, 10**4]]] * 10, "--ranks", 2, "--redundant", 0, *ROUTES_ONLY)
    assert methods["none"]["balancedness"] == methods["incremental"]["balancedness"] == 0.5
    assert methods["moonep"]["balancedness"] == methods["moonep_rule"]["balancedness"] == 1
    # Our slots keep their experts. The rule copies one in each step, at 100 us, and halves 10,000 routes of 0.1 us.
    assert (methods["moonep"]["copies_per_step"], methods["moonep_rule"]["copies_per_step"]) == (0, 1)
    assert (methods["none"]["estimated_ms_per_step"], methods["moonep_rule"]["estimated_ms_per_step"]) == (1, 0.6)
    assert methods["moonep"]["extra_gb_per_rank"] == pytest.approx(2 * 0.044)
    advice = result["layouts"][0]["advice"]
    assert "--moe-a2a-backend moonep" in advice["flags"]
    assert "batch overlap" in advice["rules_out"]
    assert "table" not in methods
    assert "--deepep-mode" not in advice["flags"]


def test_small_steps_are_decodes_and_get_its_table():
    steps = RNG.multinomial(256, np.full(16, 1 / 16), (80, 3))
    layout = ("--ranks", 4, "--redundant", 8, "--layer-us", 0)
    methods, result = simulated(steps, *layout)
    # Split evenly, all 6 of a rank's slots are read. The table reads each expert once, which is 4.
    assert methods["table"]["estimated_ms_per_step"] < 0.75 * methods["incremental"]["estimated_ms_per_step"]
    assert methods["table"]["copies_per_step"] == 0
    assert result["layouts"][0]["advice"]["worth_it"] is False, "the experts in order are read once too"

    hot = RNG.multinomial(4096, SHARES, (80, 3))
    advice = simulated(np.concatenate((hot[:40], hot[40:, :, ::-1])), *LAYOUT, *ROUTES_ONLY, "--copy-us", 1)[1][
        "layouts"
    ][0]["advice"]
    assert advice["flags"].endswith("--deepep-mode normal")
    assert "CUDA graphs" in advice["rules_out"]


def test_placements_are_scored_on_traffic_that_they_have_not_seen():
    first, second = RNG.multinomial(10**5, SHARES, (8, 3)), RNG.multinomial(10**5, SHARES[:, ::-1], (8, 3))
    methods, result = simulated(np.concatenate((first, second)), *LAYOUT, *ROUTES_ONLY)
    assert (result["held_out"], result["only_totals"]) == (True, False)
    stale = balancedness(rank_loads(second, plan_placement(first, ranks=4, redundant=4), 4))
    assert methods["incremental"]["balancedness"] == pytest.approx(stale, abs=1e-4)
    assert stale < min(0.9, methods["balanced"]["balancedness"])
    assert 0 < methods["incremental"]["moves_per_rebalance"] < methods["eplb"]["moves_per_rebalance"]
    np.save("second.npy", second)
    assert simulated(first, "--score", "second.npy", *LAYOUT, *ROUTES_ONLY)[0] == methods


def test_the_output_says_what_it_rests_on_and_ends_with_its_advice():
    out = run("simulate", "load.json", "--ranks", "4,6", "--redundant", 4).out
    for statement in ("only totals", "no held-out data", "estimates", "--route-us 0.1", "rounded up to 8"):
        assert statement in out
    assert out.splitlines()[-1].startswith("  --tp-size 6")
    np.save("even.npy", np.ones((3, 16)))
    assert run("simulate", "even.npy").out.endswith("not worth it.\n")


def test_tokens_are_cut_into_steps_and_long_loads_sampled():
    np.savez("tokens.npz", topk_ids=RNG.integers(0, 16, (2000, 3, 2)), num_experts=16)
    result = result_of("simulate", "tokens.npz", "--step-tokens", 10, "--max-steps", 40, "--dense-layers", 1)
    assert (result["held_out"], result["layouts"][0]["steps_scored"]) == (True, 40)
    assert "the other 100" in " ".join(result["notes"])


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

    from sglang_ep.cli.terminal import announcing_compilation

    function = njit(lambda: 1)
    for expected in (1, 0):
        with announcing_compilation():
            function()
        assert capsys.readouterr().err.count("Compiling") == expected
