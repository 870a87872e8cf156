"""What a launch resolves to with CUDA reported present."""

import functools
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, DeepseekV3Config, Qwen3MoeConfig

from support.as_if_on_cuda import resolve_all
from support.checkpoints import RELEASED_V3_KEYS, deepseek_v3_config
from support.monitoring import DEPLOY

pytestmark = [pytest.mark.slow, pytest.mark.each_release]

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
MODELS = {
    "bf16": {},
    "clamped": {"swiglu_limit": 10.0},
    "fp8": {"quantization_config": FP8},
    "per-tensor": {"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}},
    "fp4": {"quantization_config": FP8 | {"routed_experts_quant_method": "mxfp4"}},
}
MOONEP = "--moe-a2a-backend moonep"
BALANCED = "--moe-a2a-backend deepep --ep-dispatch-algorithm balanced --ep-num-redundant-experts 4"
NO_DEEPEP = "without-deepep"

NOT_OURS = ["fp8", "fp8 --moe-a2a-backend deepep --deepep-mode normal --enable-eplb --ep-num-redundant-experts 4"]
INCREMENTAL = "--enable-eplb --eplb-algorithm incremental --ep-num-redundant-experts 4"
# The mode, the runner, whose dispatcher carries the tokens, and the layer that each resolves to.
SERVED = {
    f"fp8 {MOONEP} {INCREMENTAL}": ("auto", "auto", "sglang", "DeepEPMoE"),
    f"fp8 {BALANCED} --deepep-mode low_latency": ("low_latency", "auto", "sglang", "DeepEPMoE"),
    f"fp8 {BALANCED} --attn-dp-size 2 --enable-two-batch-overlap": ("auto", "auto", "sglang", "DeepEPMoE"),
    f"fp8 {INCREMENTAL} --enable-waterfill": ("auto", "auto", "sglang", "DeepEPMoE"),
    f"fp8 {INCREMENTAL} --moe-a2a-backend megamoe": ("auto", "auto", "sglang", "FusedMoE"),
    f"fp8 {INCREMENTAL} --ep-size 2": ("auto", "auto", "sglang", "FusedMoE"),
    f"fp8 {MOONEP} --deepep-mode low_latency": ("low_latency", "auto", "sglang", "DeepEPMoE"),
    f"fp8 {MOONEP} --moonep-slot-memory shared": ("auto", "auto", "sglang", "DeepEPMoE"),
    f"fp8 {MOONEP} --deepep-mode normal": ("normal", "auto", "sglang", "DeepEPMoE"),
    f"fp8 {MOONEP} {NO_DEEPEP}": ("normal", "auto", "torch", "FusedMoE"),
    f"fp8 {MOONEP} --ep-transport torch": ("normal", "auto", "torch", "FusedMoE"),
    f"fp4 {MOONEP}": ("auto", "humming", "sglang", "DeepEPMoE"),
    f"bf16 {BALANCED}": ("auto", "deep_gemm", "sglang", "DeepEPMoE"),
    f"clamped {MOONEP}": ("normal", "triton", "sglang", "FusedMoE"),
}
NOT_BALANCED = (
    f"fp8 {INCREMENTAL} --moe-a2a-backend deepep --deepep-mode normal --expert-distribution-recorder-mode stat_approx"
)
NO_REPLICAS = "fp8 --enable-eplb --eplb-algorithm incremental --moe-a2a-backend deepep --attn-dp-size 2"
# Whether the balancer runs, to sample tokens.
CUTS_CROSSINGS = {
    NO_REPLICAS: True,
    f"{NO_REPLICAS} --ep-crossing-cost 0": False,
    f"{NO_REPLICAS} --deepep-mode low_latency": False,
    f"{NO_REPLICAS} --enable-two-batch-overlap": False,
    f"{NO_REPLICAS} --enable-two-batch-overlap --ep-crossing-cost 2": True,
}
REFUSED = {
    f"fp8 {MOONEP} --moe-runner-backend marlin --ep-transport torch": "--moe-runner-backend marlin",
    f"fp4 {MOONEP} --moe-runner-backend deep_gemm": "deep_gemm; use humming",
    f"clamped {BALANCED} --moe-runner-backend deep_gemm": "deep_gemm; use triton",
    f"fp8 {MOONEP} --ep-transport deepep {NO_DEEPEP}": "deep_ep does not import",
    f"fp8 {BALANCED} --deepep-mode low_latency {NO_DEEPEP}": "--deepep-mode low_latency",
    f"clamped {BALANCED} --enable-single-batch-overlap": "--enable-single-batch-overlap: the experts run on the triton",
    f"fp8 {MOONEP} --moonep-plan exact --deepep-mode low_latency": "use --moonep-plan ahead",
    f"fp8 {MOONEP} --moonep-slot-memory shared --deepep-mode low_latency": "shared slots serve only prefill",
    f"fp8 {MOONEP} --moonep-slot-memory shared --disaggregation-mode decode": "serves only prefill",
    f"fp8 {MOONEP} --moonep-slot-memory shared --enable-memory-saver": "--enable-memory-saver",
    f"fp8 {BALANCED} --enable-lora": "--enable-lora",
    f"fp8 {MOONEP} --ep-dispatch-algorithm lp": "--ep-dispatch-algorithm lp",
    f"fp8 {MOONEP} --ep-num-redundant-experts 240": "130 expert rows",
    f"per-tensor {INCREMENTAL} --ep-size 2 --moe-runner-backend flashinfer_trtllm": "cannot move per-tensor FP8",
}

_DOC = (DEPLOY.parent / "docs/recipes.md").read_text().replace("\\\n", "")
_SETS = [
    item for item in yaml.safe_load((DEPLOY / "kubernetes.yaml").read_text())["items"] if item["kind"] == "StatefulSet"
]
RECIPES = [
    *re.findall(r"^python -m sglang.launch_server (.*)", _DOC, re.MULTILINE),
    *(" ".join(each["spec"]["template"]["spec"]["containers"][0]["args"]).replace("=", " ") for each in _SETS),
]
RELEASED = {
    "DeepSeek-V3": DeepseekV3Config(
        **RELEASED_V3_KEYS, architectures=["DeepseekV3ForCausalLM"], num_nextn_predict_layers=1
    ),
    "Qwen3-235B-A22B-FP8": Qwen3MoeConfig(
        architectures=["Qwen3MoeForCausalLM"], num_hidden_layers=94, hidden_size=4096, moe_intermediate_size=1536,
        num_attention_heads=64, num_key_value_heads=4, head_dim=128, num_experts=128,
    ),
}  # fmt: skip


def recipe_launch(line, folder):
    for name, value in {
        r"\$NODE|\$\(NODE_RANK\)": 0,
        r"\S+:5757": "127.0.0.1:5757",
        r"\S+\.json": folder / "live.json",
    }.items():
        line = re.sub(name, str(value), line)
    _, model, *flags = line.split()
    return {"argv": ["--model-path", str(folder / Path(model).name), *flags, "--skip-tokenizer-init"]}


@functools.cache
def weight_bytes(name):
    """In FP8: of the routed experts, and of all else, with the embedding and the head in 16 bits."""
    with torch.device("meta"):
        sizes = {key: each.numel() for key, each in AutoModelForCausalLM.from_config(RELEASED[name]).named_parameters()}
    routed = sum(size for key, size in sizes.items() if ".experts." in key)
    return routed, sum(size * (1 + (".layers." not in key)) for key, size in sizes.items()) - routed


@pytest.fixture(scope="module")
def resolved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("launches")
    for name, changes in MODELS.items():
        deepseek_v3_config(**RELEASED_V3_KEYS, dtype="bfloat16", **changes).save_pretrained(folder / name)

    def launch(line, plugin=True):
        model, *flags = line.replace(NO_DEEPEP, "").split()
        common = ["--model-path", str(folder / model), "--tp", "2", "--random-seed", "0", "--skip-tokenizer-init"]
        return {"argv": [*common, *flags], "plugin": plugin, "deepep": NO_DEEPEP not in line}

    launches = {line: launch(line) for line in (*NOT_OURS, *SERVED, NOT_BALANCED, *CUTS_CROSSINGS, *REFUSED)}
    for name, config in RELEASED.items():
        type(config)(**config.to_dict() | {"dtype": "bfloat16", "quantization_config": FP8}).save_pretrained(
            folder / name
        )
    launches |= {line: recipe_launch(line, folder) for line in RECIPES}
    return resolve_all(launches | {f"plain {line}": launch(line, plugin=False) for line in NOT_OURS})


@pytest.mark.parametrize("line", NOT_OURS)
def test_with_none_of_our_flags_the_launch_is_plain_sglangs(resolved, line):
    ours, plain = resolved[line], resolved[f"plain {line}"]
    assert (ours["plugin loaded"], plain["plugin loaded"], plain["arguments"]["device"]) == (True, False, "cuda")
    assert ours["arguments"] == plain["arguments"]
    assert ours["layer"] == plain["layer"]
    assert not ours["patched"]


@pytest.mark.parametrize("line", SERVED)
def test_the_balancer_runs_in_front_of_sglangs_layer_and_decode_keeps_its_graphs_where_it_can(resolved, line):
    launch = resolved[line]
    assert launch.get("patched"), launch
    arguments, plan = launch["arguments"], launch["plan"]
    dispatcher = "torch" if plan["torch_dispatcher"] else "sglang"
    assert (arguments["deepep_mode"], arguments["moe_runner_backend"], dispatcher, launch["layer"]) == SERVED[line]
    assert plan["balanced"]
    assert (arguments["cuda_graph_config"]["decode"]["backend"] == "disabled") == (arguments["deepep_mode"] == "normal")


def test_the_default_gives_way_to_a_flag_that_balanced_refuses(resolved):
    launch = resolved[NOT_BALANCED]
    assert launch["plan"] == {"balanced": False, "moonep": False, "incremental": True, "torch_dispatcher": False}
    assert launch["arguments"]["ep_dispatch_algorithm"] == "static"


@pytest.mark.parametrize("line", CUTS_CROSSINGS)
def test_with_no_replicas_the_default_is_balanced_only_where_crossings_have_a_price(resolved, line):
    assert resolved[line]["plan"]["balanced"] == CUTS_CROSSINGS[line]


@pytest.mark.parametrize("line", REFUSED)
def test_what_we_cannot_serve_is_refused_by_name(resolved, line):
    assert REFUSED[line] in resolved[line]["refused"]


@pytest.mark.parametrize("index", range(4 + 2))
def test_each_recipe_resolves_with_batches_that_deepep_takes_and_a_model_that_fits(resolved, index):
    assert len(RECIPES) == 4 + 2
    launch = resolved[RECIPES[index]]
    assert launch.get("plan", {}).get("balanced"), launch
    args, name = SimpleNamespace(**launch["arguments"]), Path(launch["arguments"]["model_path"]).name
    assert args.tp_size == 8 * args.nnodes
    if args.moe_a2a_backend != "none" and args.deepep_mode != "normal":
        requests = args.cuda_graph_config["decode"]["max_bs"]
        assert args.max_running_requests // args.attn_dp_size == requests
        assert requests * (args.speculative_num_draft_tokens or 1) <= 128

    (routed, other), experts = weight_bytes(name), getattr(RELEASED[name], "n_routed_experts", 128)
    slots = 2 * (args.moe_a2a_backend == "moonep" and args.moonep_slot_memory == "per-layer")
    rows = (experts + args.ep_num_redundant_experts) / args.ep_size + slots
    # A twentieth more for a draft layer, the staging memory and the scales.
    weights = 1.05 * (routed * rows / experts + other * args.attn_dp_size / args.tp_size)
    assert args.mem_fraction_static * 79.6 * 2**30 - weights > 4e9


def test_the_kubernetes_example_has_a_pod_for_each_node_and_can_write_only_to_its_volumes():
    for each in _SETS:
        (container,) = each["spec"]["template"]["spec"]["containers"]
        args = dict(argument.partition("=")[::2] for argument in container["args"])
        assert each["spec"]["replicas"] == int(args["--nnodes"])
        assert container["securityContext"]["readOnlyRootFilesystem"]
        mounts = {mount["mountPath"]: mount["name"] for mount in container["volumeMounts"]}
        claim = mounts[str(Path(args["--eplb-save-placement"]).parent)]
        assert claim == each["spec"]["volumeClaimTemplates"][0]["metadata"]["name"]
