"""The launch rules that take more than a line. Each gives nothing, or the rest of the refusal's sentence."""

import os
from pathlib import Path

from sglang.srt.lora.utils import get_normalized_target_modules

from sglang_ep import compat
from sglang_ep.config import TRIVIAL_LOCATION
from sglang_ep.launch.initial_location import read_initial_location
from sglang_ep.launch.rule import Launch
from sglang_ep.models.loading.formats import QUANT_METHODS
from sglang_ep.planning.cost.model_shape import expert_precision

NEXTN_TARGET = "DeepseekV3ForCausalLM"
_DEFAULT_DRAFT_STEPS = 3
# These give the experts' own projections a bias. A router's bias, as in DeepSeek-V3, is another matter.
_BIAS_KEYS = ("mlp_bias", "moe_bias", "expert_bias")
# Channel INT8 checkpoints are published with no `quantization_config`, and are launched with this name.
_UNDECLARED_QUANTISATION = "w8a8_int8"
_DIRECT_FORMATS = ("sharded_state", "presharded", "remote_instance", "ipc_cache")
_AWQ_LAYOUT = {"bits": 4, "w_bit": 4, "zero_point": True, "version": "gemm"}
# DeepEP's normal mode has a thread for each of a rank's experts, and fewer where it crosses groups of 8 ranks.
_DEEPEP_ROWS, _DEEPEP_ROWS_ACROSS_NODES, _DEEPEP_NODE_SIZE = 128, 64, 8


def placement_file(launch: Launch) -> str | None:
    if launch.config.eplb_save_placement is None:
        return None
    path = Path(launch.config.eplb_save_placement)
    if path.suffix != ".json" or path.is_dir():
        return f"cannot use --eplb-save-placement {path}: it must name a .json file, for --init-expert-location to read"
    if not (folder := path.resolve().parent).is_dir() or not os.access(folder, os.W_OK):
        return f"cannot use --eplb-save-placement {path}: {folder} is not a folder that can be written to"
    return None


def direct_load(launch: Launch) -> str | None:
    args = launch.args
    form = "ipc_cache" if args.weight_cache_mode != "off" else args.load_format
    seeds = args.remote_instance_weight_loader_start_seed_via_transfer_engine
    reorders = {
        "--init-expert-location": args.init_expert_location != TRIVIAL_LOCATION,
        "--ep-num-redundant-experts": args.ep_num_redundant_experts,
        "prefetch slots": launch.config.prefetch_slots,
        # These share the tensors of a process that is running.
        "--enable-eplb": args.enable_eplb and (seeds or form in ("remote_instance", "ipc_cache")),
    }
    # A remote folder has a checkpoint's files, whereas Redis has each rank's tensors.
    direct = form in _DIRECT_FORMATS or (form in ("auto", "remote") and args.model_path.startswith("redis://"))
    if not (direct or seeds) or not (given := [name for name in reorders if reorders[name]]):
        return None
    how = f"--load-format {form}" if direct else "--remote-instance-weight-loader-start-seed-via-transfer-engine"
    how = "--weight-cache-mode" if args.weight_cache_mode != "off" else how
    return f"cannot run {how} with {given[0]}: it copies a rank's tensors as they are, whichever experts they hold"


def lora_on_experts(launch: Launch) -> str | None:
    args = launch.args
    reorders = args.enable_eplb or args.ep_num_redundant_experts or args.init_expert_location != TRIVIAL_LOCATION
    if not (reorders and (args.enable_lora or args.lora_paths)):
        return None
    # With no targets given, SGLang takes the adapters' own. It adapts the experts only if both projections are named.
    targets = get_normalized_target_modules(args.lora_target_modules or "all")
    if not (targets & {"all", "all-linear"} or targets >= {"gate_up_proj", "down_proj"}):
        return None
    return (
        "cannot run LoRA on the experts with EPLB, a placement or replicas: SGLang keeps the experts' adapters in "
        "order, wherever the experts are. Give --lora-target-modules without gate_up_proj and down_proj"
    )


def shared_expert_precision(launch: Launch) -> str | None:
    """A fused shared expert is one more row of the routed experts' tensors, and so has their precision."""
    model, declared = launch.model_config, launch.quantisation
    only_routed = model.is_fp4_experts or model.nvfp4_moe_meta is not None or model.quantization == "w4afp8"
    only_routed |= declared.get("quant_method") == "compressed-tensors" and expert_precision({}, declared) != "fp8"
    if not (launch.fused_shared_experts and model.quantization and only_routed):
        return None
    given = "--enable-waterfill" if launch.args.enable_waterfill else "--enforce-shared-experts-fusion"
    return (
        f"cannot run {given} with this checkpoint's 4-bit experts: its shared expert would be cut to 4 bits too, "
        "and the answers would change. Drop that flag, or serve an FP8 checkpoint"
    )


def expert_bias(launch: Launch) -> str | None:
    for key in _BIAS_KEYS:
        if getattr(launch.model, key, False):
            return f"cannot run experts that have a bias, and the model's config sets `{key}`"
    if launch.model.model_type == "gpt_oss":
        return "cannot run experts that have a bias, as `model_type` gpt_oss has"
    return None


def quantisation(launch: Launch) -> str | None:
    declared, given = launch.quantisation, launch.args.quantization
    method = declared.get("quant_method")
    if declared and method not in QUANT_METHODS:
        return (
            f"cannot load `quantization_config` with `quant_method` {method}; "
            f"sglang-ep's model files load {', '.join(QUANT_METHODS)}"
        )
    if given and (given not in QUANT_METHODS or not (declared or given == _UNDECLARED_QUANTISATION)):
        return (
            f"cannot run with --quantization {given}: "
            "sglang-ep's model files load a checkpoint that is quantised already"
        )
    for key, supported in _AWQ_LAYOUT.items() if method == "awq" else ():
        if str(declared.get(key, supported)).lower() != str(supported).lower():
            return f"loads AWQ only with `{key}` {supported}, and the config has {declared[key]}"
    return None


def expert_parallel_layer(launch: Launch) -> str | None:
    asked = {
        "--moe-a2a-backend": launch.all_to_all,
        "--enable-eplb": launch.args.enable_eplb,
        "--ep-dispatch-algorithm balanced": launch.plan.balanced,
        "--ep-mode": launch.config.given("ep_mode"),
        "--ep-num-redundant-experts": launch.args.ep_num_redundant_experts,
        "--init-expert-location": launch.args.init_expert_location != TRIVIAL_LOCATION,
    }
    if launch.layout is None and (given := [name for name in asked if asked[name]]):
        return (
            f"cannot serve {given[0]} with {launch.model_class.__module__}, which has no expert-parallel layer "
            "(--ep-model-files chooses whose model file runs)"
        )
    return None


def slots_divide(launch: Launch) -> str | None:
    redundant, ranks = launch.args.ep_num_redundant_experts, launch.expert_ranks
    if not (spare := launch.slots % ranks):
        return None
    nearest = " or ".join(str(count) for count in (redundant - spare, redundant - spare + ranks) if count >= 0)
    return (
        f"needs the {launch.layout.num_logical_experts} experts plus --ep-num-redundant-experts {redundant} to divide "
        f"by the {ranks} ranks (--tp-size, --ep-size); try --ep-num-redundant-experts {nearest}"
    )


def kv_head_sizes(launch: Launch) -> tuple[int, int]:
    """Ranks may outnumber the heads, if they share them evenly."""
    heads = getattr(launch.model, "num_key_value_heads", None) or launch.model.num_attention_heads
    return launch.attention_ranks if launch.attention_ranks % heads else 1, heads


def initial_location(launch: Launch) -> None:
    """Raises by itself, since the file's reader words the cause."""
    layers, experts = launch.layout.num_layers, launch.layout.num_logical_experts
    if (given := launch.args.init_expert_location) != TRIVIAL_LOCATION:
        read_initial_location(given, launch.config, layers=layers, experts=experts, slots=launch.slots)


def deepep_rows(launch: Launch) -> str | None:
    args, ranks = launch.args, launch.expert_ranks
    rows = launch.slots // ranks + launch.config.prefetch_slots + launch.fused_shared_experts
    limit = _DEEPEP_ROWS if ranks <= _DEEPEP_NODE_SIZE else _DEEPEP_ROWS_ACROSS_NODES
    if launch.plan.torch_dispatcher or args.deepep_mode == "low_latency" or rows <= limit:
        return None
    return (
        f"would have {rows} expert rows on a rank, and DeepEP takes {limit} on {ranks} ranks: "
        "lower --moonep-prefetch-slots or --ep-num-redundant-experts, or give --ep-transport torch"
    )


def draft_steps(launch: Launch) -> int:
    steps, tokens = launch.args.speculative_num_steps, launch.args.speculative_num_draft_tokens
    return int(steps if steps is not None else _DEFAULT_DRAFT_STEPS if tokens is None else tokens - 1)


def nextn_layer(launch: Launch) -> str | None:
    args, config = launch.args, launch.model
    if launch.architecture != NEXTN_TARGET:
        return f"runs --speculative-algorithm only with {NEXTN_TARGET}, not {launch.architecture}"
    if path := args.speculative_draft_model_path:
        config = compat.find("get_config")(path, args.trust_remote_code, args.speculative_draft_model_revision)
        if config.architectures[0] not in (NEXTN_TARGET, f"{NEXTN_TARGET}NextN"):
            return f"needs a NextN layer in --speculative-draft-model-path, which holds {config.architectures[0]}"
    if not getattr(config, "num_nextn_predict_layers", 0):
        return (
            "needs a NextN layer for --speculative-algorithm, but `num_nextn_predict_layers` is 0 or missing "
            f"in the config of {path or args.model_path}"
        )
    return None
