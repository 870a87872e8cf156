"""The times and sizes that `simulate` and the server's defaults rest on."""

import json
from dataclasses import replace

import numpy as np
import pyarrow
import pytest
from pyarrow import csv, parquet
from transformers import DeepseekV3Config, DeepseekV4Config

from sglang_ep.planning.cost import timings
from sglang_ep.planning.cost.model import CostModel, gpu_costs
from sglang_ep.planning.cost.model_shape import MODELS, from_config
from sglang_ep.planning.cost.timings import GPUS, Experts, Link
from support.command import refusal, result_of

# A layer's experts and DeepEP on H100s, in microseconds, from ai-dynamo/aiconfigurator's tables.
MEASURED = {("prefill", 4096): (4378, 6159, 9141), ("decode", 128): (635, 566, 568)}


def layer_us(gpu, phase, ranks, tokens):
    costs = CostModel.of(gpu, MODELS["v3"], phase, ranks // 8)
    return costs.layer_time(np.full(ranks, 8.0 * tokens), np.full(ranks, min(256 / ranks, 8 * tokens)))


@pytest.mark.parametrize(("phase", "tokens"), MEASURED)
def test_an_even_layer_takes_what_was_measured(phase, tokens):
    predicted = [layer_us(GPUS["h100"], phase, ranks, tokens) for ranks in (8, 16, 32)]
    assert predicted == pytest.approx(MEASURED[phase, tokens], rel=0.05)


def test_a_server_weighs_a_move_between_nodes_and_a_read_by_the_same_times():
    one, four = gpu_costs(1), gpu_costs(4)
    assert one.copy == one.move == four.copy == round(44.04 / 0.44 / (0.0756 + 0.0424))
    assert four.move > 10 * one.move
    assert four.read < one.read / 2


def test_the_presets_are_what_their_configs_give():
    fp8 = {"quantization_config": {"quant_method": "fp8"}}
    assert from_config("v3", DeepseekV3Config().to_dict() | fp8) == MODELS["v3"]
    flash = from_config("v4-flash", DeepseekV4Config().to_dict() | fp8 | {"expert_dtype": "fp4"})
    # transformers does not write the released file's `compress_ratios`, from which the cache's size comes.
    assert replace(flash, kv_bytes=0) == replace(MODELS["v4-flash"], kv_bytes=0)


def test_the_fit_finds_the_constants_that_made_a_table(tmp_path, monkeypatch):
    experts = {"prefill": Experts(300, 2, 0.05, 0.004, 500), "decode": Experts(30, 9, 0.1)}
    links = {phase: {1: Link(60, 0.03), 2: Link(90, 0.2)} for phase in experts}
    for phase, kernel, carrier in (("prefill", "moe_context", "normal"), ("decode", "moe_generation", "ll")):
        rows, carried = [], []
        for ranks, tokens in ((ranks, 2**power) for ranks in (8, 16, 256) for power in range(14)):
            active = min(8 * tokens, 256 / ranks)
            time = experts[phase].time(8 * tokens, active, tokens * ranks, timings.POWERS[phase])
            row = {"op_name": kernel, "moe_ep_size": ranks, "num_tokens": tokens * ranks, "latency": time / 1e3}
            rows += [row | {"distribution": "uniform"}, row | {"distribution": "power_law", "latency": 99.0}]
            if link := links[phase].get(ranks // 8):
                parts = ("avg_t",) if carrier == "ll" else ("transmit", "notify")
                each = (link.fixed_us + link.route_us * 8 * tokens) / 2 / len(parts)
                times = {f"{side}_{part}_us": each for side in ("dispatch", "combine") for part in parts}
                carried.append({"op_name": carrier, "node_num": ranks // 8, "num_token": tokens, **times})
        parquet.write_table(
            pyarrow.Table.from_pylist([row | {"device": "X1"} for row in rows]), tmp_path / f"{phase}.parquet"
        )
        csv.write_csv(pyarrow.Table.from_pylist([row | {"device": "X1"} for row in carried]), tmp_path / f"{phase}.csv")

    assert "no table has a row of `op_name` normal" in refusal("fit-costs", tmp_path)
    result = result_of("fit-costs", tmp_path, *tmp_path.glob("*.csv"), "-o", tmp_path / "x1.json")
    fitted = timings.from_json(json.loads((tmp_path / "x1.json").read_text()))
    assert (fitted.links, result["median_error"] < 0.001) == (links, True)
    for phase in experts:
        assert fitted.experts[phase] == pytest.approx(experts[phase], rel=0.01)

    np.save(tmp_path / "even.npy", np.ones((3, 256)))
    # As in the tables, a token may choose any experts.
    monkeypatch.setitem(MODELS, "v3", replace(MODELS["v3"], groups=1, top_groups=1))
    options = ("--gpu", tmp_path / "x1.json", "--phase", "prefill", "--redundant", 0, "--prefetch-slots", 0)
    unbalanced = result_of("simulate", tmp_path / "even.npy", *options)["layouts"][0]["sweep"][0]
    assert unbalanced["estimated_ms_per_step"] == pytest.approx(
        3 * layer_us(fitted, "prefill", 8, 4096) / 1e3, rel=0.02
    )
