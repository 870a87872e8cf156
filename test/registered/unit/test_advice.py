"""What `simulate` recommends, against what, and how it says so."""

import json
from pathlib import Path

import numpy as np
import pytest
from transformers import DeepseekV3Config

from sglang_ep.planning.cost.model_shape import from_config
from sglang_ep.simulator.crossings import filled
from support.command import result_of, run
from support.replays import shared_replays

INPUTS = Path(__file__).parents[2] / "inputs"
FP8 = {"quantization_config": {"quant_method": "fp8"}}


@pytest.fixture(scope="module", autouse=True)
def _shared_replays():
    with shared_replays():
        yield


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    """Has a V3 of two layers and 64 experts."""
    monkeypatch.chdir(tmp_path)
    small = DeepseekV3Config(num_hidden_layers=2, first_k_dense_replace=0, n_routed_experts=64)
    Path("config.json").write_text(json.dumps(small.to_dict() | FP8))


def drifting(seed, skew=0.7, drift=0.3):
    rng = np.random.default_rng(seed)
    np.save("fitted.npy", (load := rng.lognormal(9, skew, (2, 64))).round())
    np.save("later.npy", (load * rng.lognormal(0, drift, load.shape)).round())
    return "fitted.npy", "--score", "later.npy", "--model", "config.json", "--max-layers", 1


def layout_of(*options):
    return result_of("simulate", *options)["layouts"][0]


def by_the_rule(rows, time):
    """These loads have no tokens, so prefill's transfers are a guess, and only the counts may justify memory."""
    if rows[0]["crossings_per_token"] is not None:
        most, _ = fastest_with_least_memory(rows, "estimated_ms_by_counts")
        rows = [row for row in rows if row["extra_gb_per_rank"] <= most + 1e-6]
    return fastest_with_least_memory(rows, time)


def fastest_with_least_memory(rows, time):
    fastest = min(row[time] for row in rows)
    return min((row["extra_gb_per_rank"], row[time]) for row in rows if row[time] <= 1.01 * fastest)


def test_the_baseline_is_chosen_among_all_that_plain_sglang_offers():
    layout = layout_of(*drifting(0), "--ranks", 16, "--phase", "prefill")
    theirs = [row for row in layout["sweep"] if row["method"] == "eplb" and row["redundant"] == 16]
    assert len({(row["hierarchical"], row["dispatch"], row["waterfill"]) for row in theirs}) == 2 * 3 * 2
    flat = {(row["dispatch"], row["waterfill"]): row for row in theirs if not row["hierarchical"]}
    assert flat["lp", False]["balancedness"] > flat["dynamic", False]["balancedness"]
    assert flat["dynamic", True]["balancedness"] > flat["dynamic", False]["balancedness"]
    # SGLang's Waterfill sends the shared expert to a rank that the token may not visit.
    assert flat["dynamic", True]["crossings_per_token"] > flat["dynamic", False]["crossings_per_token"]
    grouped = next(row for row in theirs if row["hierarchical"] and not row["waterfill"])
    assert grouped["crossings_per_token"] < flat["static", False]["crossings_per_token"]


def test_what_sglang_does_not_offer_is_no_baseline():
    rows = layout_of(*drifting(0), "--ranks", 6, "--phase", "prefill", "--redundant", 2)["sweep"]
    assert {row["plain"] for row in rows if row["waterfill"]} == {False}
    Path("config.json").write_text(json.dumps(json.loads(Path("config.json").read_text()) | {"expert_dtype": "fp4"}))
    rows = layout_of(*drifting(0), "--ranks", 4, "--phase", "prefill", "--redundant", 4)["sweep"]
    assert not any(row["waterfill"] for row in rows), "the shared expert would be cut to 4 bits"


@pytest.mark.parametrize("seed", range(8))
def test_one_rule_chooses_both_sides_and_no_ratio_is_impossible(seed):
    rng = np.random.default_rng(seed)
    overlap = [[], ["--batch-overlap"], ["--no-batch-overlap"]][seed % 3]
    sizes = "--ranks", rng.choice([4, 8, 16, 32, 72]), "--phase", ["decode", "prefill"][seed // 6]
    layout = layout_of(*drifting(seed, rng.uniform(0.4, 1.5), rng.uniform(0, 1)), *sizes, *overlap)
    advice, time = layout["advice"], "estimated_ms_with_overlap" if seed % 3 == 1 else "estimated_ms_per_step"
    rows, best, baseline = [row for row in layout["sweep"] if row["candidate"]], advice["setting"], advice["baseline"]
    if best:
        assert (best["extra_gb_per_rank"], best[time]) == pytest.approx(by_the_rule(rows, time))
        assert not [
            row for row in rows if row[time] < best[time] and row["extra_gb_per_rank"] <= best["extra_gb_per_rank"]
        ]
    if best != baseline:
        theirs = by_the_rule([row for row in rows if row["plain"]], time)
        assert (baseline["extra_gb_per_rank"], baseline[time]) == pytest.approx(theirs)
    assert (advice.get("overlap_forgone") or 0) <= 2
    for row in layout["sweep"]:
        assert 1 <= row["estimated_ms_per_step"] / row["estimated_ms_with_overlap"] <= 2
        assert 0 < row["balancedness"] <= 1 + 1e-9
        assert abs(np.log(row["end_to_end_over_eplb"])) <= abs(np.log(row["speed_up_over_eplb"])) + 1e-9


def test_moonep_is_not_advised_where_the_overlap_that_it_rules_out_would_be_faster():
    options = *drifting(1, 1.2, 1.2), "--ranks", 16, "--phase", "decode", "--step-tokens", 512
    assert layout_of(*options, "--no-batch-overlap")["advice"]["setting"]["dispatch"] == "moonep"
    advice = layout_of(*options)["advice"]
    assert (advice["setting"]["dispatch"] == "moonep", advice["moonep_forgone"] > 1.01) == (False, True)
    assert "give --no-batch-overlap" in run("simulate", *options).out


def test_where_plain_sglang_is_as_good_that_is_said():
    options = *drifting(2, 1, 0), "--ranks", 8, "--phase", "decode", "--redundant", 0, "--prefetch-slots", 0
    out = run("simulate", *options).out
    assert "plain SGLang is as good" in out.split("\n\n")[0]


def test_the_answer_comes_first_and_the_rest_is_short():
    options = *drifting(3), "--ranks", 32, "--phase", "prefill", "--no-batch-overlap"
    lines, whole = (run("simulate", *options, *more).out.splitlines() for more in ((), ["--all"]))
    assert [line.split()[0] for line in lines[:5]] == ["32", "Add", "--tp-size", "Gain:", "Cost:"]
    assert "traffic that was not fitted" in lines[3]
    assert sum(line.startswith("Note:") for line in lines) == 3 < sum(line.startswith("Note:") for line in whole)
    assert max(len(line) for line in whole if line.startswith(" ") and "--" not in line) <= 100
    assert ["MoonEP's rule" in "".join(each) for each in (lines, whole)] == [False, True]
    assert len(lines) < 30


def test_the_reports_lead_is_the_gain_over_plain_sglang():
    lines = run("report", *drifting(3), "--ranks", 8, "--phase", "prefill").out.splitlines()
    assert (lines[0].startswith("8 ranks, prefill: "), "traffic that was not fitted" in lines[1]) == (True, True)
    page = Path("report.html").read_text()
    assert page.index("Gain: ") < page.index("Balancedness before")


def test_transfers_that_are_a_guess_spend_no_memory():
    layout = layout_of(*drifting(0), "--ranks", 16, "--phase", "prefill", "--prefetch-slots", 0)
    fastest, best = min(layout["sweep"], key=lambda row: row["estimated_ms_per_step"]), layout["advice"]["setting"]
    assert fastest["estimated_ms_per_step"] < 0.95 * best["estimated_ms_per_step"]
    assert fastest["redundant"] > best["redundant"]


def test_a_report_draws_the_placement_that_it_recommends_and_plan_writes_it():
    # Replicas cut the transfers, since each token takes its 8 experts from one of 16 sets of 12.
    rng, options = np.random.default_rng(0), ("tokens.npz", "--ranks", 4)
    sets = np.stack([rng.permutation(32)[:12] for _ in range(16)])[rng.integers(16, size=(4000, 1))]
    np.savez("tokens.npz", topk_ids=rng.permuted(sets, axis=2)[..., :8], num_experts=32)
    result = result_of("report", *options, "--phase", "prefill")
    best = result["comparison"]["layouts"][0]["advice"]["setting"]
    assert (result["redundant"], result["dispatch"]) == (best["redundant"], "balanced")
    assert (result["redundant"] > 0, result["crossings_after"] < result["crossings_before"]) == (True, True)
    planned = result_of("plan", *options, "--redundant", best["redundant"])
    assert all(planned[key] == result[key] for key in ("balancedness_after", "crossings_after"))


def test_the_shared_expert_levels_the_ranks_as_far_as_it_reaches():
    assert filled(np.array([84.0, 80, 76]), 8).tolist() == pytest.approx([80, 80, 80])
    assert filled(np.array([120.0, 60, 60]), 8).tolist() == pytest.approx([110, 65, 65])


@pytest.mark.parametrize(
    "keys",
    [
        {"full_attention_interval": 4},
        {"layer_types": ["linear_attention"] * 36 + ["full_attention"] * 12},
        {"linear_attn_config": {"full_attn_layers": list(range(12))}},
        {"hybrid_override_pattern": "MEM*" * 12},
        {"attn_type_list": [0, 0, 0, 1] * 12},
    ],
)
def test_only_a_layer_with_full_attention_has_a_cache(keys):
    config = json.loads((INPUTS / "hybrid_config.json").read_text()) | {"full_attention_interval": None}
    assert from_config("", config).kv_bytes == 4 * from_config("", config | keys).kv_bytes == 48 * 2 * 2 * 2 * 256
