"""The rest of a step, the prompts that `--prompts` takes, and the forecast of tokens a second."""

import gzip
import json
import threading
from dataclasses import replace
from http.server import HTTPServer

import numpy as np
import pytest
from prometheus_client import CollectorRegistry, Histogram, MetricsHandler

from sglang_ep.check.released import CONFIGS
from sglang_ep.cli.simulate import whole_step_lines
from sglang_ep.planning.cost.attention import SIZES, attention_of
from sglang_ep.planning.cost.model import sglang_stall_seconds
from sglang_ep.planning.cost.model_shape import MODELS
from sglang_ep.requests.cost import first_guess
from sglang_ep.simulator.errors import InputError
from sglang_ep.simulator.hardware import Hardware
from sglang_ep.simulator.prompts import Prompt, Prompts, open_prompts
from sglang_ep.simulator.settings import Setting
from sglang_ep.simulator.whole_step import Contender, WholeStep
from support.command import refusal, result_of

# From aiconfigurator's tables: the requests, each one's context and new tokens, and a layer's microseconds on an H100.
# V4's are the mean over its kinds of layer, with the hyper-connections.
MEASURED = {
    ("v3", "prefill"): [(1, 0, 4096, 2488), (16, 0, 256, 1777), (1, 0, 16384, 20739)],
    ("v3", "decode"): [(128, 1024, 1, 209), (8, 16384, 1, 180)],
    ("v4-flash", "prefill"): [(1, 0, 4096, 2528), (1, 131072, 4096, 4811), (8, 8192, 512, 2728)],
    ("v4-flash", "decode"): [(128, 2048, 1, 192), (32, 8192, 1, 196)],
}
LINES = '{"input_length": 900, "output_length": 7, "hash_ids": [3, 4]}\n{"input_length": 20}\n'
PLAIN = Contender("follow_bootstrap_room", Setting("none", 0), 10**6)


@pytest.mark.parametrize(("model", "phase"), MEASURED)
def test_attention_takes_what_was_measured(model, phase):
    attention, (requests, context, tokens, time) = (
        attention_of(MODELS[model], SIZES[model], phase),
        np.transpose(MEASURED[model, phase]),
    )
    assert attention.of_batch(requests * attention.of_request(context, tokens), context) == pytest.approx(
        time, rel=0.15
    )


@pytest.mark.parametrize("model", CONFIGS)
def test_a_presets_sizes_are_those_of_its_config(model):
    assert SIZES[model] == pytest.approx(np.divide(first_guess(CONFIGS[model])[1:3], MODELS[model].layers), rel=0.005)


def test_sglangs_stall_has_the_copies_over_the_slowest_link():
    # Of a rank's 9 experts in each of 58 layers, three quarters come from other nodes, at 40 GB/s.
    assert sglang_stall_seconds(MODELS["v3"], 32, 4, 32) > 58 * 9 * 0.75 * 0.044 / 40
    weightless = replace(MODELS["v3"], width=0)
    assert sglang_stall_seconds(weightless, 8, 1, 0) < sglang_stall_seconds(MODELS["v3"], 8, 1, 0) < 1


@pytest.mark.parametrize(
    "content",
    [
        LINES.encode(),
        gzip.compress(LINES.encode(), mtime=0),
        *(f"{LINES}\n".replace("\n", "\r\n").encode(each) for each in ("utf-8-sig", "utf-16")),
    ],
    ids=["plain", "gzipped", "Windows", "UTF-16"],
)
def test_a_trace_is_read_however_it_was_saved(tmp_path, content):
    (tmp_path / "trace").write_bytes(content)
    assert open_prompts(str(tmp_path / "trace")).requests == [Prompt(900, [3, 4], 7), Prompt(20, [])]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (LINES.encode() + b'{"length": 5}', "line 3 is not"),
        (b'{"input_length": 1e99}', "line 1 is not"),
        (b'{"input_length": NaN}', "line 1 is not"),
        (b'{"input_length": 5, "hash_ids": "abc"}', "line 1 is not"),
        (gzip.compress(LINES.encode(), mtime=0)[:-12], "truncated"),
    ],
)
def test_a_bad_trace_is_refused_by_its_cause(tmp_path, content, cause):
    np.save(tmp_path / "load.npy", np.ones((3, 16)))
    (tmp_path / "trace").write_bytes(content)
    assert cause in refusal("simulate", tmp_path / "load.npy", "--prompts", tmp_path / "trace")


def test_a_typical_length_is_the_median():
    assert np.median([each.length for each in open_prompts("8,000").requests]) == pytest.approx(8000, rel=0.05)
    for given in ("0", "8k"):
        with pytest.raises(InputError, match=f"--prompts {given} is no"):
            open_prompts(given)


def test_a_servers_lengths_are_drawn_from_its_histograms():
    registry = CollectorRegistry()
    with HTTPServer(("127.0.0.1", 0), MetricsHandler.factory(registry)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with pytest.raises(InputError, match="--enable-metrics"):
            open_prompts(url := f"http://127.0.0.1:{server.server_port}")
        for name, lengths in (("prompt", (700, 700, 700, 50_000)), ("generation", (50,))):
            buckets = 100, 500, 1000, 40_000, 60_000, 1_100_000
            histogram = Histogram(f"sglang:{name}_tokens_histogram", "", ["model"], buckets=buckets, registry=registry)
            for number, length in enumerate(lengths):
                histogram.labels(number % 2).observe(length)
        lengths, outputs = np.transpose([(each.length, each.output) for each in open_prompts(url).requests])
        server.shutdown()
    short, long = (lengths > 500) & (lengths <= 1000), (lengths > 40_000) & (lengths <= 60_000)
    assert ((short | long).all(), outputs.max()) == (True, 100)
    assert long.mean() == pytest.approx(0.25, abs=0.03)


def forecast(phase, batch, lengths, launch=PLAIN, ours=PLAIN):
    prompts = Prompts([Prompt(length, [], 40) for length in lengths], "")
    return WholeStep(Hardware.of("v3", "h100"), phase, 8, 1, 8, batch).compare(prompts, launch, PLAIN, ours)


def test_even_prompts_are_served_as_fast_as_the_measured_parts_add_up_to():
    # Attention and the MoE part as measured, and the shared expert and the dense MLPs as one and eight more routes.
    seconds = (61 * 2488 + 58 * 4378 + (58 + 3 * 9) * 4096 * 0.0756) / 1e6
    speeds = forecast("prefill", 4096, [4096] * 400)["tokens_per_second"]
    assert speeds["best"] == pytest.approx(8 * 4096 / seconds, rel=0.05)


@pytest.mark.parametrize(("phase", "batch"), [("prefill", 4096), ("decode", 32)])
def test_the_requests_and_the_experts_gains_come_together(phase, batch):
    lengths = np.random.default_rng(0).lognormal(8.5, 1.2, 400).clip(1, 10**5).astype(int).tolist()
    launch = PLAIN._replace(moe=1.3)
    requests, both = (
        forecast(phase, batch, lengths, launch, launch._replace(method="balanced", moe=moe)) for moe in (1.3, 1)
    )
    assert 1.01 < requests["over_launch"] < both["over_launch"] < 1.3 * requests["over_launch"]
    assert 0.99 < both["over_best"] < both["over_launch"]


def test_sglangs_stall_counts_against_the_launch_that_has_it():
    result = forecast("decode", 32, [1000] * 10, PLAIN._replace(interval=100))
    stalled = result["launch_stall_seconds_an_hour"] / 3600
    assert (result["over_launch"], stalled > 0.01) == (pytest.approx(1 / (1 - stalled)), True)


def test_simulate_forecasts_with_the_setting_that_it_recommends(tmp_path):
    config = CONFIGS["v3"] | {"num_hidden_layers": 2, "first_k_dense_replace": 0, "n_routed_experts": 64}
    (tmp_path / "config.json").write_text(json.dumps(config))
    np.save(tmp_path / "load.npy", np.tile(np.arange(1, 65) ** 2, (2, 1)))
    options = tmp_path / "load.npy", "--ranks", 4, "--phase", "decode", "--redundant", 0, "--prompts", 2000
    assert "give --gpu and --model" in refusal("simulate", *options)
    options += "--model", tmp_path, "--step-tokens", 512, "--prefetch-slots", 0
    result = result_of("simulate", *options)
    (whole,), best = result["whole_step"]["phases"], result["layouts"][0]["advice"]["setting"]
    assert 1.1 < whole["over_launch"] < best["estimated_speed_up"]
    text = " ".join(whole_step_lines(result["whole_step"]))
    assert (f"{whole['over_launch']:.2f}x SGLang's default" in text, "does not fit" in text) == (True, False)
    assert "does not fit" in " ".join(whole_step_lines(result["whole_step"] | {"longest_prompt": 10**9}))
