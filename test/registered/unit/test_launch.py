"""SGLang's own parser and argument resolution, with the plugin loaded, and no server."""

import json
import pickle
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from sglang.srt.eplb.expert_distribution import _SelectExpertsSinglePassGatherer
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs, prepare_server_args

from sglang_ep.config import EpConfig, LaunchError, Plan
from support.checkpoints import YARN, deepseek_v2_config, deepseek_v3_config, deepseek_v4_config, granite_config
from support.command import result_of

pytestmark = pytest.mark.each_release

MOONEP = "--moe-a2a-backend moonep --tp 2"


@pytest.fixture
def resolve(tmp_path):
    load_plugins()

    def resolved(flags, *more, family=granite_config, **config):
        family(**config).save_pretrained(tmp_path)
        args = prepare_server_args(["--model-path", str(tmp_path), *flags.split(), *more])
        args.resolve_once()
        return args

    return resolved


def refusal(resolve, *args, **config):
    with pytest.raises(LaunchError) as raised:
        resolve(*args, **config)
    assert "\n" not in str(raised.value)
    return str(raised.value)


def test_the_platform_needs_no_flag(resolve):
    resolved = resolve("").resolved_dict()
    assert (resolved["device"], resolved["dtype"], resolved["attention_backend"]) == (
        "cpu",
        "float32",
        "portable",
    )
    assert not resolved["disable_overlap_schedule"]


def test_the_users_choices_win_over_the_defaults(resolve):
    resolved = resolve("--dtype bfloat16 --chunked-prefill-size 64 --max-running-requests 3").resolved_dict()
    assert (resolved["dtype"], resolved["chunked_prefill_size"], resolved["max_running_requests"]) == (
        "bfloat16",
        64,
        3,
    )


def test_a_huge_prefill_chunk_leaves_memory_for_the_cache(resolve):
    args = resolve("--chunked-prefill-size 16777216")
    assert args.resolved_dict()["mem_fraction_static"] > 0.5
    assert args.mem_fraction_static is None, "the cache would be sized as if the user had asked for that fraction"


@pytest.mark.parametrize("flags", [MOONEP, f"{MOONEP} --ep-transport torch", "--tp 2 --moe-a2a-backend deepep"])
def test_the_log_names_what_carries_the_tokens(resolve, capsys, flags):
    resolve(flags)
    assert "dispatch and combine run through shared pages" in capsys.readouterr().err


def test_our_flags_reach_a_child_process(resolve):
    args = resolve(
        f"{MOONEP} --moonep-prefetch-slots 3 --moonep-tolerance 0.1 --moonep-copy-cost 7 --deepep-mode normal"
    )
    args = pickle.loads(pickle.dumps(args))
    assert EpConfig.of(args) == EpConfig(
        "auto", 3, 0.1, 7, plan=Plan(balanced=True, moonep=True, torch_dispatcher=True)
    )
    resolved = args.resolved_dict()
    assert (resolved["moe_a2a_backend"], resolved["ep_size"], resolved["deepep_mode"]) == (
        "moonep",
        2,
        "normal",
    )
    assert {phase["backend"] for phase in resolved["cuda_graph_config"].values()} == {"disabled"}


def test_arguments_that_skip_the_parser_get_the_defaults(resolve, tmp_path):
    resolve("")
    args = ServerArgs(model_path=str(tmp_path), tp_size=2, moe_a2a_backend="moonep")
    args.resolve_once()
    assert args.resolved_dict()["moonep_prefetch_slots"] == EpConfig.moonep_prefetch_slots


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--enable-two-batch-overlap", "--enable-two-batch-overlap"),
        ("--enable-single-batch-overlap", "--enable-single-batch-overlap"),
        ("--ep-num-redundant-experts 1", "try --ep-num-redundant-experts 0 or 2"),
        ("--ep-num-redundant-experts -2", "--ep-num-redundant-experts"),
        ("--tp 3", "try --ep-num-redundant-experts 1"),
        ("--tp 3 --ep-num-redundant-experts 1", "num_attention_heads"),
        ("--tp 4 --attn-dp-size 3", "--dp-size"),
        ("--tp 4 --nnodes 3", "--nnodes to divide the 4 ranks, but it is 3; try 2 or 4"),
        ("--dp 2", "needs --attn-dp-size"),
        ("--tp 1 --enable-eplb", "--enable-eplb"),
        ("--enable-eplb --expert-distribution-recorder-mode per_token", "recorder-mode per_token"),
        ("--moonep-prefetch-slots -1", "--moonep-prefetch-slots"),
        ("--moonep-prefetch-slots 9", "--moonep-prefetch-slots"),
        ("--moonep-tolerance nan", "--moonep-tolerance"),
        ("--moonep-copy-cost -1", "--moonep-copy-cost"),
        ("--ep-dispatch-algorithm lp", "--ep-dispatch-algorithm lp"),
        ("--quantization fp8", "--quantization"),
        ("--enable-deterministic-inference", "--enable-deterministic-inference"),
        ("--pp-size 2 --expert-distribution-recorder-mode stat", "would stall the pipeline"),
        ("--load-format sharded_state", "--load-format sharded_state with prefetch slots"),
        ("--enable-memory-saver", "--enable-memory-saver"),
        ("--decode-attention-backend triton", "--decode-attention-backend"),
        ("--dcp-size 2", "--dcp-size 2"),
        ("--offload-group-size 2", "--offload-group-size 2"),
        ("--ep-model-files sglang", "sglang.srt.models.granitemoe"),
    ],
)
def test_moonep_refuses_a_flag_by_name(resolve, flags, named):
    message = refusal(resolve, f"{MOONEP} {flags}")
    assert "MoonEP" in message
    assert named in message


@pytest.mark.parametrize(("key", "value"), [("mlp_bias", True), ("moe_bias", True), ("hidden_act", "gelu")])
def test_moonep_refuses_a_config_key_by_name(resolve, key, value):
    message = refusal(resolve, MOONEP, **{key: value})
    assert "MoonEP" in message
    assert key in message


def test_other_launches_that_cannot_work_are_refused(resolve):
    assert "--moe-a2a-backend mooncake" in refusal(resolve, "--moe-a2a-backend mooncake")
    assert "--pp-size" in refusal(resolve, f"{MOONEP} --pp-size 2 --enable-eplb")
    assert "3 layers over --pp-size 4" in refusal(resolve, "--pp-size 4")
    other = json.dumps({"architectures": ["MixtralForCausalLM"]})
    assert "no model file for Mixtral" in refusal(resolve, "--ep-model-files plugin --json-model-override-args", other)


@pytest.mark.parametrize(
    ("family", "flags", "config", "named"),
    [
        (deepseek_v2_config, "", {"topk_method": "random"}, "`topk_method` to random"),
        (deepseek_v2_config, "--enforce-shared-experts-fusion", {}, "`n_shared_experts` 1"),
        (deepseek_v3_config, "", {"n_group": 3}, "`n_group`"),
        (deepseek_v3_config, "", {"rope_parameters": YARN | {"rope_type": "linear"}}, "`rope_type` to linear"),
        (deepseek_v3_config, "", {"quantization_config": {"quant_method": "mxfp8"}}, "`quant_method` mxfp8"),
        (deepseek_v3_config, "", {"quantization_config": {"quant_method": "awq", "version": "gemv"}}, "`version`"),
        (deepseek_v3_config, "--ep-model-files sglang", {"quantization_config": {"quant_method": "fp8"}}, "quantised"),
        (deepseek_v3_config, "--tp 2", {"moe_intermediate_size": 33}, "`moe_intermediate_size`"),
        (deepseek_v4_config, "--ep-model-files sglang", {}, "needs CUDA"),
        (deepseek_v3_config, "--model-impl transformers", {}, "--model-impl transformers"),
        (deepseek_v4_config, "--disable-hybrid-swa-memory", {}, "--disable-hybrid-swa-memory"),
        (deepseek_v4_config, "--tp 4", {}, "`o_groups`"),
        (deepseek_v4_config, "", {"compress_rate_hca": 64}, "heavily_compressed_attention` to 64"),
        (deepseek_v4_config, "--enable-hierarchical-cache", {}, "--enable-hierarchical-cache"),
    ],
)
def test_a_deepseek_that_our_files_cannot_run_is_refused_by_name(resolve, family, flags, config, named):
    assert named in refusal(resolve, flags, family=family, **config)


@pytest.mark.parametrize(("given", "cache"), [("auto", "auto"), ("bf16", "bfloat16")])
def test_v4_keeps_our_attention_and_a_window_that_holds_a_request(resolve, given, cache):
    flags = f"--max-total-tokens 16384 --kv-cache-dtype {given}"
    resolved = resolve(flags, family=deepseek_v4_config).resolved_dict()
    assert (resolved["attention_backend"], resolved["kv_cache_dtype"]) == ("compressed", cache)
    assert resolved["swa_full_tokens_ratio"] == 0.5


BALANCED = "--tp 2 --moe-a2a-backend deepep --ep-dispatch-algorithm balanced"
INCREMENTAL = "--tp 2 --ep-size 2 --enable-eplb --eplb-algorithm incremental"


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (f"{BALANCED} --enable-two-batch-overlap", "--enable-two-batch-overlap: try --ep-model-files sglang"),
        (f"{BALANCED} --ep-baseline-waterfill", "--ep-baseline-waterfill needs --enable-waterfill"),
        (f"{BALANCED} --enable-waterfill", "needs a shared expert for --enable-waterfill"),
        ("--tp 2 --enable-waterfill --ep-dispatch-algorithm static", "needs --ep-dispatch-algorithm balanced for"),
        (f"{BALANCED} --ep-crossing-cost -1", "--ep-crossing-cost must be finite and 0 or more"),
        (f"{BALANCED} --ep-crossing-cost nan", "--ep-crossing-cost must be finite and 0 or more"),
        (f"{BALANCED} --expert-distribution-recorder-mode stat_approx", "stat_approx"),
        (f"{INCREMENTAL} --ep-dispatch-algorithm lp", "incremental cannot run with --ep-dispatch-algorithm lp"),
        (f"{INCREMENTAL} --eplb-algorithm incremantal", "--eplb-algorithm incremantal"),
        (f"{INCREMENTAL} --eplb-max-moves-per-step 0", "--eplb-max-moves-per-step"),
        (f"{INCREMENTAL} --eplb-move-cost nan", "--eplb-move-cost"),
        (f"{INCREMENTAL} --eplb-rebalance-num-iterations 0", "--eplb-rebalance-num-iterations"),
        (f"{INCREMENTAL} --expert-distribution-recorder-mode per_token", "--expert-distribution-recorder-mode"),
        (f"{INCREMENTAL} --eplb-save-placement nowhere/placement.json", "nowhere is not a folder"),
        (f"{INCREMENTAL} --eplb-save-placement placement.txt", "must name a .json file"),
        (f"{INCREMENTAL}_hierarchical", "expert groups"),
    ],
)
def test_a_balancing_flag_that_cannot_work_is_refused_by_name(resolve, flags, named):
    assert named in refusal(resolve, flags)


@pytest.mark.parametrize(
    ("more", "algorithm"),
    [
        ("--ep-num-redundant-experts 2", "balanced"),
        ("--ep-num-redundant-experts 2 --moe-a2a-backend deepep", "balanced"),
        ("--ep-num-redundant-experts 2 --moe-a2a-backend deepep --ep-dispatch-algorithm static", "static"),
        ("--ep-num-redundant-experts 2 --moe-a2a-backend deepep --eplb-algorithm deepseek", "static"),
        ("--moe-a2a-backend deepep", "balanced"),
        ("--moe-a2a-backend deepep --ep-crossing-cost 0", "static"),
    ],
)
def test_incremental_with_replicas_or_crossings_to_cut_is_balanced_unless_the_user_chooses(resolve, more, algorithm):
    args = resolve(f"{INCREMENTAL} {more}")
    assert args.resolved_dict()["ep_dispatch_algorithm"] == algorithm
    assert EpConfig.of(args).plan.balanced == (algorithm == "balanced")


def test_an_engine_takes_our_flags_as_keywords(resolve, tmp_path):
    from sglang.srt.entrypoints.engine import Engine

    class Resolved(Exception):
        pass

    def stop(*_, server_args, **__):
        server_args.resolve_once()
        raise Resolved(server_args)

    flags = resolve(f"{MOONEP} --moonep-prefetch-slots 3 --ep-transport torch")
    keywords = {"model_path": str(tmp_path), "tp_size": 2, "moe_a2a_backend": "moonep"}
    with mock.patch.object(Engine, "_launch_subprocesses", stop), mock.patch("atexit.register"):
        with pytest.raises(Resolved) as raised:
            Engine(**keywords, moonep_prefetch_slots=3, ep_transport="torch")
        with pytest.raises(LaunchError, match="--ep-transport must be one of"):
            Engine(**keywords, ep_transport="nccl")
    assert EpConfig.of(raised.value.args[0]) == EpConfig.of(flags)


@pytest.mark.parametrize(("more", "mode"), [("", "server_log"), ("--enable-metrics", "both")])
def test_the_flag_that_sglang_dropped_turns_its_balancedness_report_on(resolve, more, mode):
    resolved = resolve(f"--enable-expert-distribution-metrics {more}").resolved_dict()
    assert (resolved["expert_balancedness_report_mode"], resolved["expert_distribution_recorder_mode"]) == (
        mode,
        "stat",
    )


def test_moonep_flags_without_moonep_get_a_warning(resolve, capsys):
    resolve("--moonep-prefetch-slots 4")
    assert "do nothing without --moe-a2a-backend moonep" in capsys.readouterr().err


IN_ORDER = [list(range(8))] * 3


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"physical_to_logical_map": IN_ORDER[:2]}, "shape is [2, 8]"),
        ({"physical_to_logical_map": [*IN_ORDER[:2], [0] * 8]}, "layer 2 has no slot for expert 1"),
        ({"physical_to_logical_map": [[8] * 8] * 3}, "from 0 to 7"),
        ({"physical_to_logical_map": IN_ORDER, "note": ""}, "no other key"),
        ({"logical_count": [[1] * 7] * 3}, "shape is [3, 7]"),
        ({"logical_count": [[-1] * 8] * 3}, "not negative"),
        ([], "neither"),
        (None, "No such file"),
    ],
)
def test_a_bad_initial_location_is_refused_with_its_cause(resolve, tmp_path, content, cause):
    path = tmp_path / "location.json"
    if content is not None:
        path.write_text(json.dumps(content))
    message = refusal(resolve, f"{MOONEP} --init-expert-location {path}")
    assert str(path) in message
    assert cause in message


def test_a_recorders_dump_is_a_good_initial_location_unless_truncated(resolve, tmp_path):
    path = tmp_path / "dump.pt"
    torch.save({"rank": 0, "logical_count": torch.ones(5, 3, 8, dtype=torch.int32)}, path)
    flags = f"{MOONEP} --init-expert-location {path}"
    assert resolve(flags).resolved_dict()["ep_dispatch_algorithm"] == "static"
    path.write_bytes(path.read_bytes()[:200])
    assert str(path) in refusal(resolve, flags)


def test_recording_with_no_layer_index_is_a_clear_error(resolve):
    resolve("")
    with pytest.raises(RuntimeError, match="no layer index"):
        _SelectExpertsSinglePassGatherer.on_select_experts(SimpleNamespace(), layer_idx=None, topk_ids=torch.ones(1, 2))


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_the_flags_that_simulate_and_plan_print_resolve(resolve, tmp_path, phase):
    np.save(load := tmp_path / "load.npy", [[900, 500, 40, 30, 20, 10, 5, 5]] * 3)
    # With steps so large that the routes, and not reading the weights, take decode's time.
    options = "--ranks", 2, "--phase", phase, "--step-tokens", 8192
    advice = result_of("simulate", load, *options)["layouts"][0]["advice"]
    planned = result_of("plan", load, "--ranks", 2, "--redundant", 2, "-o", tmp_path / "plan.json")
    for flags in (advice["flags"], planned["flags"]):
        assert resolve(flags).resolved_dict()["ep_size"] == 2


def test_it_is_said_whose_moonep_runs_if_sglang_gains_one(resolve):
    for backends, said in (([], False), ([SimpleNamespace(value="moonep")], True)):
        with mock.patch.multiple("sglang_ep.launch.resolve", MoeA2ABackend=backends, logger=mock.DEFAULT) as patched:
            resolve(MOONEP)
        assert ("a moonep of its own, and sglang-ep's runs" in str(patched["logger"].warning.mock_calls)) == said


@pytest.mark.parametrize("form", ["sharded_state", "presharded"])
def test_a_format_that_copies_a_ranks_tensors_needs_the_experts_in_order(resolve, form):
    plain = f"--tp 2 --ep-size 2 --load-format {form}"
    assert resolve(f"{plain} --enable-eplb").resolved_dict()["load_format"] == form
    for flag, value in (("--init-expert-location", "placed.json"), ("--ep-num-redundant-experts", "2")):
        assert f"{form} with {flag}" in refusal(resolve, plain, flag, value)


@pytest.mark.parametrize("dispatch", ["static", "dynamic", "balanced"])
def test_a_dispatch_that_keeps_per_batch_balancing_off_is_pointed_out(resolve, dispatch):
    ours = "--tp 2 --moe-a2a-backend deepep --enable-eplb --eplb-algorithm incremental --ep-num-redundant-experts 2"
    with mock.patch("sglang_ep.launch.resolve.logger") as logger:
        resolve(f"{ours} --ep-dispatch-algorithm {dispatch}")
    assert ("Per-batch balancing is off" in str(logger.warning.mock_calls)) == (dispatch != "balanced")
