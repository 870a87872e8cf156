"""`check`, and the recipes and the manifest under it. All launches on a kind of GPU share one resolver."""

import json
import re
from contextlib import ExitStack, nullcontext
from functools import cache, partial
from operator import itemgetter
from pathlib import Path

import numpy as np
import pytest
import yaml

from sglang_ep import compat
from sglang_ep.check.command import Command
from sglang_ep.check.edits import without_us
from sglang_ep.check.released import CONFIGS
from sglang_ep.check.resolver import resolver
from sglang_ep.cli import check
from sglang_ep.planning.cost.model_shape import MODELS, from_config
from support.command import refusal, result_of, run, run_apart
from support.monitoring import DEPLOY
from support.replays import shared_replays

pytestmark = pytest.mark.slow

_DOC = (DEPLOY.parent / "docs/quickstart.md").read_text()
GROUPS = [
    item["spec"]["leaderWorkerTemplate"]
    for item in yaml.safe_load((DEPLOY / "kubernetes.yaml").read_text())["items"]
    if item["kind"] == "LeaderWorkerSet"
]
CONTAINERS = [group["workerTemplate"]["spec"]["containers"][0] for group in GROUPS]
RECIPES = [
    *re.findall(r"^((?:\w+=\w+ )?python -m sglang.launch_server .*?)```", _DOC, re.M | re.S),
    *map(yaml.dump, CONTAINERS),
]
V3 = "--model-path /models/DeepSeek-V3 --tp 32 --attn-dp-size 32 --nnodes 4 --mem-fraction-static 0.85"
DEEPEP = f"{V3} --moe-a2a-backend deepep"
INPUTS = Path(__file__).parents[2] / "inputs" / "launches"
TRTLLM = "--moe-runner-backend flashinfer_trtllm"
FLASH = "--model-path DeepSeek-V4-Flash --tp 8 --attn-dp-size 8"
OURS = {"--enable-eplb": [], "--eplb-algorithm": ["incremental"], "--ep-dispatch-algorithm": ["balanced"]}
OURS |= {"--load-balance-method": ["balanced"]}


@pytest.fixture(scope="module", autouse=True)
def _shared_replays():
    with shared_replays():
        yield


@pytest.fixture(scope="module")
def shared():
    """Resolves a launch with one process for each GPU, and remembers the reply."""
    with ExitStack() as stack:
        start, replies = cache(lambda gpu: stack.enter_context(resolver(gpu, {}))), {}

        def resolve(gpu, variables, launch):
            # The model's folder is another each time.
            _, folder, *rest = launch["argv"]
            key = json.dumps([gpu, variables, rest, Path(folder, "config.json").read_text()])
            if key not in replies:
                replies[key] = json.dumps(start(gpu)(launch | {"env": variables})).replace(folder, "FOLDER")
            return json.loads(replies[key].replace("FOLDER", folder))

        yield resolve


@pytest.fixture(autouse=True)
def _shared_resolvers(shared, monkeypatch):
    monkeypatch.setattr(check, "resolver", lambda gpu, variables: nullcontext(partial(shared, gpu, variables)))


def checked(command, *options, status=0):
    return result_of("check", *options, status=status, after=("--", command))


def added(command, result):
    before = [flag[:2] for flag in Command(command).flags]
    return dict(flag[:2] for flag in Command(result["command"]).flags if flag[:2] not in before)


def drifting_load(folder, model):
    """As skewed as V3's recorded loads, and as far apart as two of them."""
    rng = np.random.default_rng(0)
    np.save(folder / "fitted.npy", (load := rng.lognormal(9, 0.65, (model.moe_layers, model.experts))).round())
    np.save(folder / "later.npy", (load * rng.lognormal(0, 0.3, load.shape)).round())
    return "--load", folder / "fitted.npy", "--score", folder / "later.npy"


@pytest.mark.parametrize("name", CONFIGS)
def test_a_released_config_has_the_presets_sizes(name):
    assert from_config(name, CONFIGS[name]) == MODELS[name]


@pytest.mark.each_release
def test_the_common_command_is_edited_as_the_first_recipe_shows():
    model = "python -m sglang.launch_server --model-path deepseek-ai/DeepSeek-V4-Flash "
    common = model + re.search(r"^(--tp 8 --dp 8.*?)\n```", _DOC, re.M | re.S)[1]
    respelt = common.replace("--dp 8 --enable-dp-attention", "--attn-dp-size 8")
    if not compat.SHOWS_KEYS:
        assert "use --attn-dp-size" in checked(common, status=1)["refusal"]
    for command in [common] * compat.SHOWS_KEYS + [respelt]:
        result = checked(command, status=1)
        assert added(command, result) == added(respelt, {"command": RECIPES[0]})
        assert "auto, which is deep_gemm; use humming" in result["cannot_start_as_given"]
        assert [(each["flag"], each["to"]) for each in result["changed_defaults"]] == [
            ("--load-balance-method", "balanced"),
            ("--moe-runner-backend", "humming"),
        ]


@pytest.mark.each_release
@pytest.mark.parametrize("index", range(7 + 2))
def test_each_recipe_is_accepted_and_fits_with_batches_that_deepep_takes(index):
    assert len(RECIPES) == 7 + 2
    result, given = checked(RECIPES[index]), Command(RECIPES[index]).value
    assert (result["ok"], result["edited"], result["ranks"]) == (True, False, 8 * int(given("--nnodes") or 1))
    command = Command(RECIPES[index])
    assert checked(command.edited(without_us(command)).text)["cannot_start_as_given"] is None
    assert given("--moe-runner-backend")
    if result["phase"] == "prefill":
        assert int(given("--chunked-prefill-size")) == 4096 * result["ranks"]
    else:
        requests = int(given("--cuda-graph-max-bs-decode"))
        assert int(given("--max-running-requests")) == requests * result["ranks"]
        assert requests * int(given("--speculative-num-draft-tokens") or 1) <= 128


@pytest.mark.parametrize("index", range(7 + 2))
def test_each_recipe_is_within_a_hundredth_of_what_is_recommended_for_it(index, tmp_path):
    load = drifting_load(tmp_path, MODELS["v4-flash" if "V4" in RECIPES[index] else "v3"])
    (layout,) = checked(RECIPES[index], *load)["forecast"]["layouts"]
    # Where no balancing is advised, the first row is what would run.
    best, present = layout["advice"]["setting"] or layout["sweep"][0], layout["advice"]["present"]
    assert present["estimated_ms_per_step"] <= 1.01 * best["estimated_ms_per_step"], [
        (row["method"], row["redundant"], row["prefetch_slots"], row["estimated_ms_per_step"])
        for row in (present, best)
    ]


def test_the_forecast_is_for_that_very_launch(tmp_path):
    own = "--enable-eplb --ep-num-redundant-experts 32 --ep-dispatch-algorithm dynamic --enable-two-batch-overlap"
    command = f"{DEEPEP} --deepep-mode low_latency --disaggregation-mode decode --max-running-requests 2048 {own}"
    result = checked(command, *drifting_load(tmp_path, MODELS["v3"]))
    (layout,) = result["forecast"]["layouts"]
    assert [layout[key] for key in ("ranks", "nodes", "phase", "tokens_per_rank")] == [32, 4, "decode", 64]
    present = layout["advice"]["present"]
    assert [present[key] for key in ("method", "redundant", "dispatch", "hierarchical")] == [
        "eplb",
        32,
        "dynamic",
        True,
    ]
    assert result["forecast"]["batch_overlap"]
    assert not any("moonep" in row["method"] for row in layout["sweep"])
    assert Command(result["command"]).value("--ep-num-redundant-experts") == str(
        layout["advice"]["setting"]["redundant"]
    )
    np.save(tmp_path / "other.npy", np.ones((3, 256)))
    assert "has 58 MoE layers" in refusal("check", "--load", tmp_path / "other.npy", "--", command)


@pytest.mark.parametrize(
    ("flags", "more"),
    [
        ("--deepep-mode normal", {"--enable-waterfill": []}),
        ("--deepep-mode normal --disable-shared-experts-fusion", {}),
        ("--disaggregation-mode decode", {"--ep-num-redundant-experts": ["32"]}),
        (
            "--ep-num-redundant-experts 32 --deepep-mode low_latency --ep-dispatch-algorithm lp",
            {"--ep-baseline-dispatch": ["dynamic"]},
        ),
    ],
)
def test_with_no_load_the_edit_is_the_usual_one(flags, more):
    command = f"{DEEPEP} {flags}"
    assert added(command, checked(command)) == OURS | more


def test_a_dispatch_that_would_keep_the_balancer_off_is_changed():
    command = f"{DEEPEP} --disaggregation-mode decode --ep-dispatch-algorithm dynamic --enable-eplb"
    command += " --eplb-algorithm incremental --ep-num-redundant-experts 32"
    assert added(command, checked(command))["--ep-dispatch-algorithm"] == ["balanced"]


def test_a_faster_path_that_is_lost_is_named():
    over_nccl = checked(f"{DEEPEP} --disaggregation-mode decode --ep-transport torch")
    assert {"CUDA graphs in decode.", "DeepEP: tokens travel over NCCL."} <= set(over_nccl["turned_off"])


def test_an_edit_that_would_be_refused_is_not_made_and_that_is_said():
    result = checked(command := f"{DEEPEP} --ep-num-redundant-experts 32 --enable-deterministic-inference")
    assert added(command, result) == {"--load-balance-method": ["balanced"]}
    assert "would be refused" in result["notes"][0]


def test_a_load_balance_method_becomes_the_baseline_unless_it_was_chosen_beside_our_flags():
    command = f"{DEEPEP} --load-balance-method total_tokens"
    edit = added(command, checked(command))
    assert (edit["--load-balance-method"], edit["--ep-baseline-load-balance-method"]) == (
        ["balanced"],
        ["total_tokens"],
    )
    assert not checked(f"{command} --enable-eplb --eplb-algorithm incremental")["edited"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--no-such-flag", "unrecognized"), ("--enable-eplb --ep-mode off --ep-num-redundant-experts 5", "try")],
)
def test_a_launch_that_is_refused_says_why(flags, cause):
    status, out, _ = run("check", "--", f"{DEEPEP} {flags}")
    assert (status, out.startswith("Refused"), cause in out) == (1, True, True)


def test_a_launch_that_sglang_accepts_and_cannot_start_is_told_apart():
    status, out, _ = run("check", "--", f"{FLASH} --moe-a2a-backend deepep --moe-runner-backend marlin")
    assert (status, out.startswith("As given, it cannot start")) == (1, True)
    assert Command(out.partition("Run this:")[2]).value("--moe-runner-backend") == "humming"
    assert "needs Blackwell" in checked(f"{FLASH} --moe-a2a-backend megamoe", status=1)["refusal"]
    assert "has FP4 experts" in refusal("check", "--", f"SGLANG_DSV4_FP4_EXPERTS=0 {FLASH}")
    # A server finds the precision in the weights, so the variable is not needed.
    assert checked(f"{FLASH.replace('Flash', 'Flash-FP8')} --moe-a2a-backend deepep --mem-fraction-static 0.85")["ok"]


@pytest.mark.parametrize(
    "flags", ["--admin-api-kye $KEY", "--api-kye=$KEY", "--page-size 1 -api-key $KEY", "--tp $KEY"]
)
def test_a_key_from_the_environment_is_never_printed(flags, monkeypatch):
    monkeypatch.setenv("KEY", "made-up\\key secret")
    status, out, err = run("check", "--", f"{DEEPEP} {flags}")
    assert (status, "made-up" in out + err, "secret" in out + err) == (1, False, False), out


def test_a_key_from_a_config_file_is_not_printed_after_a_mistyped_flag(tmp_path):
    (tmp_path / "server.yaml").write_text("admin-api-kye: made-up\n")
    assert checked(f"{DEEPEP} --config {tmp_path / 'server.yaml'}", status=1)["refusal"].endswith(": --admin-api-kye")


def test_memory_follows_the_ranks_the_cache_and_the_variables():
    def memory(command, status=0):
        return checked(command, status=status)["memory_as_given"]

    one_node = "--model-path DeepSeek-V3 --tp 8 --ep-size 8"
    assert memory(one_node, status=1)["memory_gb"]["weights"] == pytest.approx(671 / 8, rel=0.02)
    out = run("check", "--", one_node).out
    assert ("It does not fit" in out, "Run this" in out, "--tp 8" in out) == (True, False, False)
    narrow, wide = (memory(f"{DEEPEP} {more}")["kv_tokens_per_rank"] for more in ("--kv-cache-dtype fp8_e4m3", ""))
    assert narrow == pytest.approx(2 * wide, abs=2)
    flash = f"{FLASH} --moe-a2a-backend deepep --enable-eplb --eplb-algorithm incremental"
    weights = [memory(f"SGLANG_DSV4_FP4_DEQUANT={on} {flash}")["memory_gb"]["weights"] for on in (0, 1)]
    assert weights[1] - weights[0] == pytest.approx(43 * 32 * 25.17 * 0.469 / 1e3, rel=0.01)


def test_a_script_on_standard_input_is_checked_for_its_card_and_runs_no_code_of_the_checkpoints(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["v3"] | {"auto_map": {"AutoConfig": "trap.Config"}}))
    (tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    script = (
        f"#!/bin/sh\n#{' wide' * 40}\nsglang serve {tmp_path}\t--trust-remote-code \\\n\t--tp 8 --ep-size 8 {TRTLLM}\n"
    )
    status, out, err = run_apart("check", "--gpu", "b200", input=script)
    assert (status, out.splitlines()[0].endswith("on b200."), (tmp_path / "ran").exists()) == (0, True, False)
    assert out.count("fused routing") == 1
    assert out.partition("Run this:\n")[2].startswith(script.rstrip() + " \\\n\t--enable-eplb")
    assert err.startswith("Starting SGLang as if on b200")


def pasted(name, *options, status=0):
    return checked((INPUTS / name).read_text(), *options, status=status)


@pytest.mark.parametrize("name", ["appended.sh", "branch.sh"])
def test_flags_from_a_variable_get_their_verdict(name):
    assert "--ep-num-redundant-experts 5" in pasted(name, status=1)["refusal"]


@pytest.mark.parametrize(
    ("name", "servers"),
    [
        ("array_args.sh", 1),
        ("compose.yaml", 1),
        ("last_backslash.sh", 1),
        ("pwd_path.sh", 1),
        ("leader_and_worker.yaml", 2),
    ],
)
def test_a_script_or_a_manifest_gets_a_verdict_and_keeps_all_of_its_text(name, servers):
    result, text = pasted(name), (INPUTS / name).read_text()
    assert (result["ranks"], result["command"].count("incremental")) == (16, servers)
    assert Command(result["command"]).edited(dict.fromkeys(result["changes"])).text == text
    assert result["image_needs_plugin"] == name.endswith(".yaml")
    assert ("image must have sglang-ep" in run("check", "--", text).out) == name.endswith(".yaml")


def test_the_last_flag_of_a_folded_script_is_seen():
    result = pasted("folded.yaml")
    assert "would be refused" in result["notes"][0]
    assert "--enable-deterministic-inference" in result["notes"][0]
    assert not result["edited"]


def test_plain_tp_is_said_first_to_have_nothing_to_balance(tmp_path):
    command = (INPUTS / "echo_assigns.sh").read_text()
    for options in ((), drifting_load(tmp_path, MODELS["v3"])):
        status, out, _ = run("check", "--gpu", "b200", *options, "--", command)
        assert (status, out.startswith("There is nothing to balance"), out.endswith(command)) == (0, True, True)


def test_attention_is_whole_on_each_rank_under_context_parallelism(tmp_path):
    sparse = {"index_head_dim": 128, "index_n_heads": 64, "index_topk": 2048}
    names = {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32"}
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["v3"] | sparse | names))
    memory = pasted("context_parallel.sh", "--gpu", "h200", "--model", tmp_path, status=1)["memory_as_given"]
    assert (memory["memory_gb"]["weights"], memory["fits"]) == (pytest.approx(100.6, abs=0.1), False)


def test_beside_w4afp8_experts_the_other_weights_have_8_bits():
    memory = pasted("w4afp8.sh", "--model", INPUTS / "w4afp8_config.json")["memory_as_given"]
    assert (memory["memory_gb"]["weights"], memory["fits"]) == (pytest.approx(61, rel=0.03), True)


@pytest.mark.each_release
def test_lplb_on_v4_and_lora_on_experts_that_move_are_not_accepted():
    result = pasted("lp_on_v4.sh", "--gpu", "b200", status=1)
    assert "LPLB (--ep-dispatch-algorithm lp) does not take DeepseekV4" in result["cannot_start_as_given"]
    assert result["changes"]["--ep-dispatch-algorithm"] == "balanced"
    assert "adapters in order" in pasted("lora_experts.sh", "--gpu", "b200", status=1)["refusal"]


@pytest.mark.parametrize(
    ("flags", "differences"),
    [
        ("--disaggregation-mode decode", ["Yours has 0 replicas, and the baseline has the edit's 32", "never rebal"]),
        ("--ep-num-redundant-experts 32 --deepep-mode low_latency --ep-dispatch-algorithm lp", ["LPLB", "never rebal"]),
        ("--disaggregation-mode prefill --enable-waterfill --enable-eplb", ["stops serving"]),
        ("--enable-waterfill --enable-eplb", ["Within CUDA graphs", "stops serving"]),
        ("--enable-waterfill --enable-eplb --eplb-algorithm incremental", []),
    ],
)
def test_what_a_baseline_cannot_reproduce_is_said(flags, differences):
    result = checked(f"{DEEPEP} {flags}")
    assert all(part in said for part, said in zip(differences, result["not_in_baseline"], strict=True))
    assert ("--ep-baseline-waterfill" in result["command"]) == ("waterfill" in flags and "incremental" not in flags)


def test_a_flag_that_cannot_be_taken_out_of_a_variable_is_left_to_the_user():
    command = f'OWN="--moonep-plan exact --deepep-mode normal"; sglang serve {DEEPEP} $OWN'
    status, out, _ = run("check", "--", command)
    assert (status, "Run this" in out, out.splitlines()[-1]) == (0, False, "  Remove: --moonep-plan")
    assert "  Set: --enable-eplb" in out


def test_prompts_get_a_forecast_of_the_edited_launchs_throughput():
    command = f"{FLASH} --moe-a2a-backend deepep --moe-runner-backend humming --disaggregation-mode prefill"
    command += " --load-balance-method total_tokens"
    result = checked(command, "--prompts", 3000)
    (phase,) = result["whole_step"]["phases"]
    assert itemgetter("launch", "ours")(phase["load_balance_method"]) == ("total_tokens", "balanced")
    assert any(f"{phase['over_launch']:.2f}x your launch" in str(line) for line in check.describe(result))
    assert checked(command)["whole_step"] is None
    assert "is no file" in refusal("check", "--prompts", "no.jsonl", "--", command)


def test_a_running_server_gets_the_verdict_of_its_flags(stand_in):
    flags = f"{DEEPEP} --deepep-mode normal"
    url, _ = stand_in({"launch_command": f"{flags} --api-key made-up", "api_key": "made-up"}, key="made-up")
    result = result_of("check", url, "--api-key", "made-up")
    assert (result["changes"], result["memory"]) == itemgetter("changes", "memory")(checked(flags))
    assert "made-up" not in json.dumps(result)
    assert "give its key" in refusal("check", "--api-key", "wrong", url)


def test_the_manifest_restarts_a_servers_nodes_together_and_keeps_what_they_have_made():
    for group, container in zip(GROUPS, CONTAINERS, strict=True):
        args = dict(argument.partition("=")[::2] for argument in container["args"])
        assert (group["size"], group["restartPolicy"]) == (int(args["--nnodes"]), "RecreateGroupOnPodRestart")
        assert container["securityContext"]["readOnlyRootFilesystem"]
        volumes = {volume["name"]: volume for volume in group["workerTemplate"]["spec"]["volumes"]}
        mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
        home = next(each["value"] for each in container["env"] if each["name"] == "HOME")
        assert all(
            "persistentVolumeClaim" in mounts[path] for path in (home, str(Path(args["--eplb-save-placement"]).parent))
        )
        assert all(container[f"{kind}Probe"]["timeoutSeconds"] > 20 for kind in ("startup", "readiness", "liveness"))
