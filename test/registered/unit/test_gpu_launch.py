"""What a launch resolves to with CUDA reported present."""

import pytest

from support.checkpoints import RELEASED_V3_KEYS, deepseek_v3_config
from support.resolved_layers import resolve_all

pytestmark = [pytest.mark.slow, pytest.mark.each_release]

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
MODELS = {
    "bf16": {},
    "clamped": {"swiglu_limit": 10.0},
    "fp8": {"quantization_config": FP8},
    "per-tensor": {"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}},
    "fp4": {"quantization_config": FP8 | {"routed_experts_quant_method": "mxfp4"}},
    "w4afp8": {"quantization_config": {"quant_method": "w4afp8"}},
}
MOONEP = "--moe-a2a-backend moonep"
BALANCED = "--moe-a2a-backend deepep --ep-dispatch-algorithm balanced --ep-num-redundant-experts 4"
NO_DEEPEP = "without-deepep"
LORA = "--enable-lora --max-lora-rank 16"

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
DECODE = "--enable-eplb --eplb-algorithm incremental --moe-a2a-backend deepep --disaggregation-mode decode"
# With no balancer: the runner and the layer.
RUNNERS = {
    f"fp4 {DECODE} --deepep-mode low_latency": ("humming", "DeepEPMoE"),
    f"bf16 {DECODE}": ("deep_gemm", "DeepEPMoE"),
    f"clamped {DECODE}": ("triton", "FusedMoE"),
    "fp4 --moe-a2a-backend deepep --ep-mode off": ("humming", "DeepEPMoE"),
    f"fp4 {INCREMENTAL} --ep-size 2 --moe-runner-backend marlin": ("marlin", "FusedMoE"),
    f"fp8 {INCREMENTAL} --ep-size 2 {LORA} --lora-target-modules o_proj down_proj": ("auto", "FusedMoE"),
}
# Whether the balancer runs, to sample tokens.
CUTS_CROSSINGS = {
    NO_REPLICAS: True,
    f"{NO_REPLICAS} --ep-crossing-cost 0": False,
    f"{NO_REPLICAS} --deepep-mode low_latency": False,
    f"{NO_REPLICAS} --enable-two-batch-overlap": True,
    f"{NO_REPLICAS} --enable-two-batch-overlap --ep-crossing-cost 0": False,
}
# Whether the requests are balanced.
REQUESTS = {
    "fp8 --attn-dp-size 2 --load-balance-method balanced": True,
    f"fp8 {BALANCED} --attn-dp-size 2 --disaggregation-mode prefill": True,
    f"fp8 {BALANCED} --attn-dp-size 2 --load-balance-method total_tokens": False,
    f"fp8 {BALANCED} --attn-dp-size 2 --pp-size 2": True,
    "fp8 --attn-dp-size 2 --ep-mode off": False,
}
REFUSED = {
    "fp8 --load-balance-method balanced": "needs DP attention",
    f"fp8 {MOONEP} --moe-runner-backend marlin --ep-transport torch": "--moe-runner-backend marlin",
    f"fp4 {MOONEP} --moe-runner-backend deep_gemm": "deep_gemm; use humming",
    f"clamped {BALANCED} --moe-runner-backend deep_gemm": "deep_gemm; use triton",
    f"fp4 {DECODE} --moe-runner-backend deep_gemm": "deep_gemm; use humming",
    f"fp4 {DECODE} --moe-runner-backend marlin": "marlin; use humming",
    f"fp4 {BALANCED} --moe-runner-backend flashinfer_mxfp4": "flashinfer_mxfp4; use humming",
    f"fp8 {DECODE} --moe-runner-backend humming": "humming; use deep_gemm or triton",
    f"w4afp8 {DECODE} --moe-runner-backend flashinfer_mxfp4": "deepep with --moe-runner-backend flashinfer_mxfp4",
    f"w4afp8 {INCREMENTAL} --ep-size 2 --moe-runner-backend marlin": "marlin only for V4's FP4 experts",
    f"fp4 {INCREMENTAL} --ep-size 2": "auto, which is triton; use flashinfer_mxfp4 or humming or marlin",
    f"fp8 {INCREMENTAL} --ep-size 2 --moe-runner-backend marlin": "marlin; use triton",
    f"fp8 {INCREMENTAL} --ep-size 2 --moe-runner-backend flashinfer_trtllm": "flashinfer_trtllm; use triton",
    f"fp4 {INCREMENTAL} --moe-a2a-backend megamoe": "which needs Blackwell",
    f"fp4 {DECODE} --speculative-algorithm NEXTN --speculative-moe-runner-backend deep_gemm": (
        "--speculative-moe-runner-backend deep_gemm; use humming"
    ),
    f"fp4 {INCREMENTAL} --enable-waterfill": "--enable-waterfill with this checkpoint's 4-bit experts",
    f"w4afp8 {INCREMENTAL} --enable-waterfill": "cut to 4 bits",
    f"fp4 {DECODE} --enforce-shared-experts-fusion": "--enforce-shared-experts-fusion with this checkpoint's 4-bit",
    f"fp8 {INCREMENTAL} --ep-size 2 {LORA} --lora-target-modules gate_proj down_proj": "LoRA on the experts",
    f"fp8 {INCREMENTAL} --ep-size 2 {LORA} --lora-target-modules all": "LoRA on the experts",
    "fp8 --enable-eplb --ep-size 2 --ep-mode off --lora-paths adapter": "LoRA on the experts",
    f"fp8 {MOONEP} --ep-transport deepep {NO_DEEPEP}": "deep_ep does not import",
    f"fp8 {BALANCED} --deepep-mode low_latency {NO_DEEPEP}": "--deepep-mode low_latency",
    f"clamped {BALANCED} --enable-single-batch-overlap": "--enable-single-batch-overlap: the experts run on the triton",
    f"fp8 {MOONEP} --moonep-plan exact --deepep-mode low_latency": "use --moonep-plan ahead",
    f"fp8 {MOONEP} --moonep-slot-memory shared --deepep-mode low_latency": "shared slots serve only prefill",
    f"fp8 {MOONEP} --moonep-slot-memory shared --disaggregation-mode decode": "serves only prefill",
    f"fp8 {MOONEP} --moonep-slot-memory shared --enable-memory-saver": "--enable-memory-saver",
    f"fp8 {BALANCED} {LORA} --lora-target-modules o_proj": "--enable-lora",
    f"fp8 {MOONEP} --ep-dispatch-algorithm lp": "--ep-dispatch-algorithm lp",
    f"fp8 {MOONEP} --ep-num-redundant-experts 240": "130 expert rows",
    f"per-tensor {INCREMENTAL} --ep-size 2 --moe-runner-backend flashinfer_trtllm": "cannot move per-tensor FP8",
    f"fp8 {MOONEP} --moonep-slot-memory shared --cuda-graph-backend-prefill full": "prefill full",
    f"fp8 {MOONEP} --moonep-plan exact --cuda-graph-backend-prefill full": "prefill full",
    f"fp8 {BALANCED} --enable-deterministic-inference": "--enable-deterministic-inference",
    f"fp8 {BALANCED} --enable-torch-compile": "not been tested with --enable-torch-compile",
    f"fp8 {INCREMENTAL} --moe-a2a-backend mooncake": "not been tested with --moe-a2a-backend mooncake",
    f"fp8 {BALANCED} --attn-dp-size 2 --enable-two-batch-overlap --enable-return-routed-experts": "one half's routes",
}

KEYS = "fp8 --api-key made-up-key --admin-api-key=made-up-admin-key"
ALLOWED = f"fp8 {INCREMENTAL} --moe-a2a-backend nixl"


@pytest.fixture(scope="module")
def resolved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("launches")
    for name, changes in MODELS.items():
        deepseek_v3_config(**RELEASED_V3_KEYS, dtype="bfloat16", **changes).save_pretrained(folder / name)

    def launch(line, plugin=True):
        model, *flags = line.replace(NO_DEEPEP, "").split()
        common = ["--model-path", str(folder / model), "--tp", "2", "--random-seed", "0", "--skip-tokenizer-init"]
        variables = {} if plugin else {"SGLANG_PLUGINS": "none"}
        return {"argv": [*common, *flags], "env": variables, "deepep": NO_DEEPEP not in line}

    lines = (*NOT_OURS, *SERVED, *RUNNERS, NOT_BALANCED, *CUTS_CROSSINGS, *REQUESTS, *REFUSED, KEYS, ALLOWED)
    launches = {line: launch(line) for line in lines}
    launches[f"allowed {ALLOWED}"] = launch(ALLOWED) | {"env": {"SGLANG_EP_ALLOW_UNTESTED": "1"}}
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


@pytest.mark.parametrize("line", RUNNERS)
def test_every_launch_of_ours_gets_a_runner_that_works(resolved, line):
    launch = resolved[line]
    assert launch.get("patched"), launch
    assert (launch["arguments"]["moe_runner_backend"], launch["layer"]) == RUNNERS[line]


def test_the_default_gives_way_to_a_flag_that_balanced_refuses(resolved):
    launch = resolved[NOT_BALANCED]
    assert [name for name, on in launch["plan"].items() if on] == ["incremental"]
    assert launch["arguments"]["ep_dispatch_algorithm"] == "static"


@pytest.mark.parametrize("line", CUTS_CROSSINGS)
def test_with_no_replicas_the_default_is_balanced_only_where_crossings_have_a_price(resolved, line):
    assert resolved[line]["plan"]["balanced"] == CUTS_CROSSINGS[line]


@pytest.mark.parametrize("line", REQUESTS)
def test_requests_are_balanced_by_name_or_beside_our_other_flags(resolved, line):
    launch = resolved[line]
    assert launch["plan"]["requests"] == (launch["arguments"]["load_balance_method"] == "balanced") == REQUESTS[line]


@pytest.mark.parametrize("line", REFUSED)
def test_what_we_cannot_serve_is_refused_by_name(resolved, line):
    assert REFUSED[line] in resolved[line]["refused"]


def test_an_untested_backend_runs_if_the_user_insists(resolved):
    assert "SGLANG_EP_ALLOW_UNTESTED=1" in resolved[ALLOWED]["refused"]
    assert resolved[f"allowed {ALLOWED}"]["plan"]["balanced"]


def test_no_key_is_shown_even_with_none_of_our_flags(resolved):
    assert not resolved[KEYS]["patched"]
    assert ("api_key" in resolved[KEYS]["shown"], "made-up" in resolved[KEYS]["shown"]) == (True, False)
