"""`simulate`."""

import json

import numpy as np
import pytest
import torch
from sglang.srt.eplb.eplb_algorithms import deepseek

from sglang_ep import plan_placement
from sglang_ep.planning.cost.timings import GPUS, POWERS, Experts, Link, Timings, to_json
from sglang_ep.planning.dispatch.plain import static_rank_loads
from sglang_ep.planning.loads import balancedness, rank_loads
from sglang_ep.planning.placement.simple import eplb_rule
from support.command import result_of, run

RNG = np.random.default_rng(0)
SHARES = RNG.dirichlet(np.ones(16), 3)
LAYOUT = ("--ranks", 4, "--redundant", 4)
# On this GPU a route takes 0.1 us, and all else but copies and plans nothing.
ROUTES_ONLY = ("--gpu", "routes.json")
NO_OVERLAP = (*ROUTES_ONLY, "--no-batch-overlap")
# Three MoE layers of 16 experts of 2 GB, so that few replicas fill a GPU. A token's cache is 4 x 2 x 4 x 128 bytes.
LARGE_MODEL = {
    "num_hidden_layers": 4,
    "first_k_dense_replace": 1,
    "hidden_size": 10_000,
    "moe_intermediate_size": 66_667,
    "num_experts": 16,
    "num_experts_per_tok": 8,
    "num_attention_heads": 2,
    "head_dim": 128,
    "vocab_size": 100,
    "quantization_config": {"quant_method": "fp8"},
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(LARGE_MODEL))
    free = {phase: {1: Link(0, 0)} for phase in POWERS}
    for name, experts in {
        "routes": dict.fromkeys(POWERS, Experts(0, 0, 0.1)),
        "no_links": GPUS["h100"].experts,
    }.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(to_json(Timings(name, 85.5, 0, experts, free))))
    np.save("load.npy", RNG.multinomial(10**5, SHARES))


def simulated(counts, *options):
    np.save("counts.npy", counts)
    result = result_of("simulate", "counts.npy", *options, "--all")
    # Each method's first row has the replicas that were asked for, or the usual number.
    return {row["method"]: row for row in reversed(result["layouts"][0]["sweep"])}, result


@pytest.mark.parametrize(("ranks", "nodes", "groups"), [(8, 1, None), (72, 1, None), (8, 2, 8), (8, 4, 4)])
def test_the_eplb_rule_is_sglangs(ranks, nodes, groups):
    load = np.random.default_rng(ranks).lognormal(8, 1, (6, 64)).astype(np.float32)
    theirs = deepseek.rebalance_experts(torch.tensor(load), 72, groups or 1, nodes, ranks, bool(groups))[0].numpy()
    assert np.array_equal(eplb_rule(load, ranks=ranks, redundant=8, nodes=nodes, groups=groups), theirs)


@pytest.mark.parametrize("plan", ["ahead", "exact"])
def test_steps_are_scored_one_by_one(plan):
    turning = [[[10**4, 0]], [[0, 10**4]]] * 10
    methods, result = simulated(turning, "--ranks", 2, "--redundant", 0, "--moonep-plan", plan, *NO_OVERLAP)
    assert methods["none"]["balancedness"] == methods["incremental"]["balancedness"] == 0.5
    assert methods["moonep"]["balancedness"] > 0.999
    assert methods["moonep_rule"]["balancedness"] == 1
    # Our slots keep their experts. The rule halves 10,000 routes, and in each step plans for 200 us and copies for 100.
    assert (methods["moonep"]["copies_per_step"], methods["moonep_rule"]["copies_per_step"]) == (0, 1)
    assert (methods["none"]["estimated_ms_per_step"], methods["moonep_rule"]["estimated_ms_per_step"]) == pytest.approx(
        (1, 0.8), rel=1e-3
    )
    assert methods["moonep"]["extra_gb_per_rank"] == pytest.approx(2 * 0.044 + 2.8 * (plan == "ahead"), rel=0.001)
    advice = result["layouts"][0]["advice"]
    assert "--moe-a2a-backend moonep" in advice["flags"]
    assert "batch overlap" in advice["rules_out"]
    assert "--deepep-mode" not in advice["flags"]


def test_small_steps_are_decodes_and_get_its_table():
    steps = RNG.multinomial(256, np.full(16, 1 / 16), (80, 3))
    layout = ("--ranks", 4, "--redundant", 8, "--gpu", "no_links.json")
    methods, result = simulated(steps, *layout)
    # Split evenly, all 6 of a rank's slots are read. The table reads each expert once, which is 4.
    assert methods["balanced"]["estimated_ms_per_step"] < 0.75 * methods["incremental"]["estimated_ms_per_step"]
    assert methods["balanced"]["copies_per_step"] == 0
    assert result["layouts"][0]["advice"]["worth_it"] is False, "the experts in order are read once too"

    hot = RNG.multinomial(10**5, SHARES, (80, 3))
    hot[::2] = hot[::2, :, ::-1]
    exact = ("--ranks", 4, "--redundant", 0, *NO_OVERLAP, "--phase", "decode", "--moonep-plan", "exact")
    advice = simulated(hot, *exact)[1]["layouts"][0]["advice"]
    assert advice["flags"].endswith("--deepep-mode normal")
    assert "CUDA graphs" in advice["rules_out"]


def test_placements_are_scored_on_traffic_that_they_have_not_seen():
    first, second = RNG.multinomial(10**5, SHARES, (8, 3)), RNG.multinomial(10**5, SHARES[:, ::-1], (8, 3))
    methods, result = simulated(np.concatenate((first, second)), *LAYOUT, *ROUTES_ONLY)
    assert (result["held_out"], result["only_totals"]) == (True, False)
    stale = balancedness(rank_loads(second, plan_placement(first, ranks=4, redundant=4), 4))
    assert methods["incremental"]["balancedness"] == pytest.approx(stale, abs=1e-3)
    assert stale < min(0.9, methods["balanced"]["balancedness"])
    assert 0 < methods["incremental"]["moves_per_rebalance"] < methods["eplb"]["moves_per_rebalance"]
    np.save("second.npy", second)
    assert simulated(first, "--score", "second.npy", *LAYOUT, *ROUTES_ONLY)[0] == methods


def test_the_output_says_what_it_rests_on():
    options = "--ranks", "4,6", "--redundant", 4, "--phase", "prefill", "--all"
    out = run("simulate", "load.npy", *options, *ROUTES_ONLY).out
    for statement in (
        "only totals",
        "no held-out data",
        "estimates",
        "v3 on routes",
        "rounded up to 8",
        "attention as it was timed",
    ):
        assert statement in out
    assert out.index("  --tp-size 4") < out.index("  --tp-size 6") < out.index("Setting")
    np.save("even.npy", np.ones((3, 16)))
    assert run("simulate", "even.npy", "--phase", "prefill", *ROUTES_ONLY).out.split("\n")[0].endswith("not worth it.")


def test_tokens_are_cut_into_steps_and_long_loads_sampled():
    np.savez("tokens.npz", topk_ids=RNG.integers(0, 16, (2000, 3, 2)), num_experts=16)
    result = result_of(
        "simulate", "tokens.npz", "--ranks", 2, "--step-tokens", 5, "--max-steps", 40, "--dense-layers", 1
    )
    assert (result["held_out"], result["layouts"][0]["steps_scored"]) == (True, 40)
    assert "40 of 100 steps are scored" in " ".join(result["notes"])


@pytest.mark.parametrize("load", ["load.npy", "tokens.npz"])
def test_step_tokens_are_a_ranks_even_if_the_file_has_fewer(load):
    np.savez("tokens.npz", topk_ids=RNG.integers(0, 16, (2000, 3, 8)), num_experts=16)
    result = result_of("simulate", load, "--ranks", "2,4", "--redundant", 0, "--step-tokens", 2048, *ROUTES_ONLY)
    assert [(layout["tokens_per_rank"], layout["phase"]) for layout in result["layouts"]] == [(2048, "prefill")] * 2
    # Three layers of 8 routes a token, at 0.1 us.
    assert [layout["even_ms_per_step"] for layout in result["layouts"]] == pytest.approx([3 * 2048 * 8 * 1e-4] * 2)


def test_the_headline_is_the_gain_over_sglangs_best_setting_with_its_real_dispatch():
    methods, result = simulated(RNG.multinomial(10**5, SHARES), "--ranks", 4, "--phase", "prefill", "--moe-share", 0.5)
    (layout,), load = result["layouts"], np.load("counts.npy")
    static = balancedness(static_rank_loads(load, eplb_rule(load, ranks=4, redundant=4), 4, 1))
    assert methods["eplb"]["balancedness"] == pytest.approx(static, abs=0.005)
    assert {row["redundant"] for row in layout["sweep"] if row["method"] == "eplb"} == {0, 4, 8, 12, 16}
    theirs, rest = layout["advice"]["baseline"]["estimated_ms_per_step"], methods["eplb"]["estimated_ms_per_step"]
    best, time = layout["advice"]["setting"], layout["advice"]["setting"]["estimated_ms_per_step"]
    assert best["speed_up_over_eplb"] == pytest.approx(theirs / time)
    assert best["end_to_end_over_eplb"] == pytest.approx((theirs + rest) / (time + rest))
    assert layout["advice"]["within_error"] == (best["speed_up_over_eplb"] < 1 + result["model_error"])


def test_memory_is_counted_whole_and_what_does_not_fit_is_never_recommended():
    options = ("--model", "config.json", "--phase", "prefill")
    two, four = result_of("simulate", "load.npy", *options, "--ranks", "2,4", "--mem-fraction", 0.54)["layouts"]
    assert (two["advice"]["fits"], two["advice"]["flags"]) == (False, None)
    rows = {(row["method"], row["redundant"], row["prefetch_slots"]): row for row in four["sweep"]}
    expected = {"weights": 24, "replicas": 6, "slots": 0, "staging": 10, "transport": 2.8}
    assert rows["balanced", 4, 0]["memory_gb"] == pytest.approx(expected, abs=0.1)
    assert rows["balanced", 4, 0]["kv_tokens_per_rank"] == pytest.approx((46.17 - 42.8) * 1e9 / 4096, rel=0.02)
    assert rows["incremental_moonep", 4, 2]["fits"] is False
    assert four["advice"]["setting"]["fits"]
    assert four["advice"]["setting"]["extra_gb_per_rank"] < 46.17 - 24


@pytest.mark.parametrize(
    ("options", "phases"),
    [
        ((), ["prefill", "decode"]),
        (("--phase", "decode"), ["decode"]),
        (("--step-tokens", 64), ["decode"]),
        (("--step-tokens", 512), ["prefill", "decode"]),
        (("--step-tokens", 4096), ["prefill"]),
    ],
)
def test_a_phase_is_never_guessed(options, phases):
    result = result_of("simulate", "load.npy", *LAYOUT, "--prefetch-slots", 0, *ROUTES_ONLY, *options)
    assert [layout["phase"] for layout in result["layouts"]] == phases


def test_moonep_pays_for_the_overlap_that_it_rules_out():
    options = ("--ranks", 16, "--ranks-per-node", 4, "--phase", "prefill", "--batch-overlap", "--max-layers", 1)
    methods, result = simulated(RNG.multinomial(10**5, RNG.dirichlet(np.full(64, 3), 3)), *options)
    assert methods["moonep"]["estimated_ms_with_overlap"] == methods["moonep"]["estimated_ms_per_step"]
    assert methods["balanced"]["estimated_ms_with_overlap"] < 0.6 * methods["balanced"]["estimated_ms_per_step"]
    assert "moonep" not in result["layouts"][0]["advice"]["flags"]


def test_a_long_load_is_rebalanced_on_the_way():
    first, second = RNG.multinomial(10**5, SHARES, (40, 3)), RNG.multinomial(10**5, SHARES[:, ::-1], (40, 3))
    steps = np.concatenate((first, second))
    never, often = (simulated(steps, *LAYOUT, *ROUTES_ONLY, "--rebalance-interval", n)[0] for n in (1000, 10))
    for method in ("eplb", "incremental"):
        assert often[method]["balancedness"] > never[method]["balancedness"] + 0.05
