"""What a launch resolves to with CUDA reported present."""

import json
import os
import subprocess
import sys

import pytest

from support.checkpoints import RELEASED_V3_KEYS, deepseek_v3_config

pytestmark = pytest.mark.slow

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
MODELS = {
    "bf16": {},
    "clamped": {"swiglu_limit": 10.0},
    "fp8": {"quantization_config": FP8},
    "fp4": {"quantization_config": FP8 | {"routed_experts_quant_method": "mxfp4"}},
    "awq": {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True}},
}
MOONEP = "--moe-a2a-backend moonep"
BALANCED = "--moe-a2a-backend deepep --ep-dispatch-algorithm balanced --ep-num-redundant-experts 4"
NO_DEEPEP = "without-deepep"

NOT_OURS = ["fp8", "fp8 --moe-a2a-backend deepep --deepep-mode normal --enable-eplb --ep-num-redundant-experts 4"]
# The mode and the runner that each resolves to.
SERVED = {
    f"fp8 {MOONEP} --enable-eplb --eplb-algorithm incremental": ("auto", "auto"),
    f"fp8 {BALANCED} --deepep-mode low_latency": ("low_latency", "auto"),
    f"fp8 {MOONEP} --deepep-mode normal": ("normal", "auto"),
    f"fp8 {MOONEP} {NO_DEEPEP}": ("normal", "auto"),
    f"fp8 {MOONEP} --ep-transport torch": ("normal", "auto"),
    f"fp4 {MOONEP}": ("auto", "humming"),
    f"bf16 {BALANCED}": ("auto", "deep_gemm"),
    f"clamped {MOONEP}": ("normal", "triton"),
}
REFUSED = {
    f"fp8 {BALANCED} --moe-a2a-backend megamoe": "megamoe",
    f"fp8 {MOONEP} --moe-runner-backend marlin": "--moe-runner-backend marlin",
    f"fp4 {MOONEP} --moe-runner-backend deep_gemm": "deep_gemm; use humming",
    f"awq {MOONEP}": "quantised as awq",
    f"fp8 {MOONEP} --ep-transport deepep {NO_DEEPEP}": "deep_ep does not import",
    f"fp8 {BALANCED} --deepep-mode low_latency {NO_DEEPEP}": "--deepep-mode low_latency",
    f"fp8 {MOONEP} --enable-memory-saver": "--enable-memory-saver",
    f"fp8 {MOONEP} --ep-dispatch-algorithm lp": "--ep-dispatch-algorithm lp",
    f"fp8 {MOONEP} --ep-num-redundant-experts 240": "130 expert rows",
}


@pytest.fixture(scope="module")
def resolved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("launches")
    for name, changes in MODELS.items():
        deepseek_v3_config(**RELEASED_V3_KEYS, dtype="bfloat16", **changes).save_pretrained(folder / name)

    def launch(line, plugin=True):
        model, *flags = line.replace(NO_DEEPEP, "").split()
        common = ["--model-path", str(folder / model), "--tp", "2", "--random-seed", "0", "--skip-tokenizer-init"]
        return {"argv": [*common, *flags], "plugin": plugin, "deepep": NO_DEEPEP not in line}

    launches = {line: launch(line) for line in (*NOT_OURS, *SERVED, *REFUSED)}
    file = folder / "launches.json"
    file.write_text(json.dumps(launches | {f"plain {line}": launch(line, plugin=False) for line in NOT_OURS}))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-m", "support.as_if_on_cuda", file], env=environment, check=True)
    return json.loads(file.read_text())


@pytest.mark.parametrize("line", NOT_OURS)
def test_with_none_of_our_flags_the_launch_is_plain_sglangs(resolved, line):
    ours, plain = resolved[line], resolved[f"plain {line}"]
    assert (ours["plugin loaded"], plain["plugin loaded"], plain["arguments"]["device"]) == (True, False, "cuda")
    assert ours["arguments"] == plain["arguments"]
    assert ours["layer"] == plain["layer"]
    assert not ours["patched"]


@pytest.mark.parametrize("line", SERVED)
def test_our_flags_choose_our_layer_and_keep_decodes_graphs_where_they_can(resolved, line):
    launch, (mode, runner) = resolved[line], SERVED[line]
    assert launch.get("layer") == "sglang_ep.layers.moe.gpu.layer.DeviceMoE", launch
    arguments = launch["arguments"]
    assert (arguments["deepep_mode"], arguments["moe_runner_backend"], launch["patched"]) == (mode, runner, True)
    assert (arguments["cuda_graph_config"]["decode"]["backend"] == "disabled") == (mode == "normal")


@pytest.mark.parametrize("line", REFUSED)
def test_what_we_cannot_serve_is_refused_by_name(resolved, line):
    assert REFUSED[line] in resolved[line]["refused"]
