"""What a launch is refused for, by its flags and the model's config. docs/reference.md is made from this table."""

from sglang.srt.eplb.eplb_algorithms import EplbAlgorithm

from sglang_ep.config import BALANCED, HIERARCHICAL, INCREMENTAL_ALGORITHMS, MOONEP, WATERFILL_RANKS, LaunchError
from sglang_ep.cpu.platform import ATTENTION_BACKEND
from sglang_ep.host import ALLOW_UNTESTED, allows_untested
from sglang_ep.launch import checks, gpu
from sglang_ep.launch.disaggregation import TCP
from sglang_ep.launch.rule import (
    Launch,
    Rule,
    Scope,
    Stage,
    config_key,
    divides,
    only,
    set_to,
    switched_on,
    untested,
    when,
)
from sglang_ep.layers.compressed import HEAVY_RATIO, SPARSE_RATIO
from sglang_ep.models import MODEL_FILES, deepseek_v4
from sglang_ep.models.deepseek_config import SCORING_FUNCTIONS, TOPK_METHODS, rope_of, rope_type, routing_of

_ATTENTION_RANKS = "--tp-size over --attn-dp-size"
_ROPES = ("default", "yarn")


def _v4_rate(kind: str, rate: int) -> Rule:
    def read(x: Launch) -> object:
        return x.model.compress_rates[kind] if kind in x.model.layer_types else rate

    return config_key(f"compress_rates.{kind}", read, [rate])


def _expert_width(key: str) -> Rule:
    def sizes(x: Launch) -> tuple[int, int]:
        used = "moe_intermediate_size" if hasattr(x.model, "moe_intermediate_size") else "intermediate_size"
        return (x.args.tp_size // x.expert_ranks, getattr(x.model, key)) if key == used else (1, 1)

    return divides("--tp-size over --ep-size", f"`{key}` {{}}", sizes)


# fmt: off
BALANCER = Scope("`balanced` and `moonep`", Stage.FLAGS, lambda x: x.plan.balanced, [
    when("Accelerators other than NVIDIA's", lambda x: not (x.on_cpu or x.nvidia),
         "needs NVIDIA GPUs or the CPU platform, and this host has neither"),
    *switched_on("enable_nvidia_megakernel", "elastic_ep_backend", why="it chooses where routes go by itself"),
    *switched_on("enable_lora", "lora_paths", "enable_paged_experts", "kt_weight_path", "cpu_offload_gb",
                 why="it takes over the experts' weights"),
    *switched_on("dwdp_size", off=[1], why="it takes over the experts' weights"),
    *switched_on("offload_group_size", off=[-1], why="it takes over the experts' weights"),
    *switched_on("cuda_graph_persistence", why="a saved graph would not find the balancer's tables"),
    set_to("ep_dispatch_algorithm", "lp", why="it chooses the replicas itself"),
    set_to("moe_runner_backend", "triton_kernel", why="it routes from the logits, and takes no expert ids"),
    set_to("expert_distribution_recorder_mode", "stat_approx", why="use stat"),
])

REQUESTS = Scope("`--load-balance-method balanced`", Stage.FLAGS, lambda x: x.plan.requests, [
    when("No DP attention", lambda x: x.args.attn_dp_size == 1, "needs DP attention: give --attn-dp-size"),
    when("Separate replicas (`--dp-size`)", lambda x: x.args.dp_size > 1,
         "cannot run with separate replicas (--dp-size), which have no all-gather to tell one another their queues"),
    *switched_on("elastic_ep_backend", why="its ranks do not join by the all-gather that carries their queues"),
], who="--load-balance-method balanced")

TABLE = (
    Scope("Any launch that needs sglang-ep", Stage.FLAGS, lambda x: True, [
        only("eplb_algorithm", "auto", *INCREMENTAL_ALGORITHMS, *EplbAlgorithm.__members__),
        when("`--tp-size` below 1", lambda x: x.args.tp_size < 1, "needs --tp-size of 1 or more, got {args.tp_size}"),
        when("`--ep-num-redundant-experts` below 0", lambda x: x.args.ep_num_redundant_experts < 0,
             "needs --ep-num-redundant-experts of 0 or more, got {args.ep_num_redundant_experts}"),
        divides("--attn-dp-size (--dp-size)", "--tp-size {}", lambda x: (x.args.attn_dp_size, x.args.tp_size)),
        divides("--ep-size", "--tp-size {}", lambda x: (x.args.ep_size, x.args.tp_size)),
        divides("--nnodes", "the {} ranks", lambda x: (x.args.nnodes, x.args.tp_size * x.args.pp_size)),
        when("Separate replicas (`--dp-size`) with an all-to-all backend or `--moe-dense-tp-size`",
             lambda x: x.args.dp_size > 1 and (x.all_to_all or x.args.moe_dense_tp_size),
             "needs --attn-dp-size in place of --dp-size: SGLang cannot run separate replicas with "
             "--moe-a2a-backend or --moe-dense-tp-size"),
        Rule("A `--load-format` that copies a rank's tensors as they are, with a placement, replicas or slots; and "
             "EPLB where one server loads from another's memory", checks.direct_load),
        when("`--enable-return-routed-experts` with `--enable-two-batch-overlap`",
             lambda x: x.args.enable_return_routed_experts and x.args.enable_two_batch_overlap,
             "cannot run --enable-return-routed-experts with --enable-two-batch-overlap: "
             "SGLang writes one half's routes over the other's"),
        Rule("LoRA that may adapt the experts, with EPLB, a placement or replicas", checks.lora_on_experts),
        Rule("An `--eplb-save-placement` that is not a `.json` file that can be written", checks.placement_file),
    ]),
    Scope("`--enable-eplb`", Stage.FLAGS, lambda x: x.args.enable_eplb, [
        when("`--eplb-rebalance-num-iterations` below 1", lambda x: x.args.eplb_rebalance_num_iterations < 1,
             "needs --eplb-rebalance-num-iterations of 1 or more"),
        set_to("expert_distribution_recorder_mode", "per_pass", "per_token", why="--enable-eplb needs stat"),
        when("`--pp-size`", lambda x: x.args.pp_size > 1,
             "cannot run --enable-eplb with --pp-size: SGLang's rebalance would stall the pipeline"),
        when("Experts on one rank", lambda x: x.expert_ranks == 1,
             "needs experts on two ranks or more for --enable-eplb: "
             "raise --tp-size, and give --ep-size or --moe-a2a-backend"),
    ]),
    Scope("`incremental`", Stage.FLAGS, lambda x: x.plan.incremental, [
        set_to("ep_dispatch_algorithm", "lp", why="its solvers are built for one placement"),
        *switched_on("elastic_ep_backend"),
    ], who="--eplb-algorithm incremental"),
    Scope("`balanced` and `moonep`", Stage.FLAGS, lambda x: x.plan.balanced, [
        when("`--ep-baseline-dispatch static` with no all-to-all backend",
             lambda x: x.config.ep_baseline_dispatch == "static" and not x.all_to_all,
             "needs --moe-a2a-backend for --ep-baseline-dispatch static, as SGLang's own static dispatch does"),
    ]),
    Scope("`balanced`, `moonep` and `incremental`", Stage.FLAGS, lambda x: x.plan.experts, [
        *switched_on("enable_deterministic_inference", "rl_on_policy_target",
                     why="the rank that computes a route, and so the rounding, depends on the batch and on rebalances"),
    ]),
    Scope("`moonep`", Stage.FLAGS, lambda x: x.plan.moonep, [
        *switched_on("enable_two_batch_overlap", "enable_single_batch_overlap",
                     why="it plans and dispatches a batch as a whole"),
        *switched_on("training_free_loop", why="its slots are filled for one pass through each layer"),
    ], who="MoonEP"),
    Scope("`--moonep-plan exact`", Stage.FLAGS, lambda x: x.config.plans_batches, [
        set_to("deepep_mode", "low_latency", why="that exchanges no counts to plan from; use --moonep-plan ahead"),
    ], who="--moonep-plan exact"),
    Scope("`--moonep-slot-memory shared`", Stage.FLAGS, lambda x: x.config.shares_slots, [
        set_to("deepep_mode", "low_latency", why="shared slots serve only prefill, in normal mode"),
        when("A decode server", lambda x: x.args.disaggregation_mode == "decode" and not x.config.plans_batches,
             "serves only prefill, and so has no use with --disaggregation-mode decode"),
        *switched_on("enable_pdmux", why="only one pass at a time can use the slots"),
    ], who="--moonep-slot-memory shared"),
    Scope("Prefetch slots under `exact` or `shared`", Stage.FLAGS, lambda x: x.config.reads_peers, [
        *switched_on("enable_memory_saver",
                     why="under --moonep-plan exact and --moonep-slot-memory shared, other ranks map the experts"),
    ]),
    Scope("`moonep` with prefetch slots", Stage.FLAGS, lambda x: x.config.prefetch_slots, [
        only("startup_weight_load_mode", "serial"),
        only("weight_cache_mode", "off"),
    ]),
    BALANCER,
    REQUESTS,
    Scope("`balanced` and `moonep`", Stage.FLAGS, lambda x: x.plan.balanced and not x.on_cpu, [
        Rule("`--ep-transport deepep` without DeepEP and DeepGEMM", gpu.missing_deepep),
    ]),
    Scope("A GPU's tokens over NCCL", Stage.FLAGS, lambda x: x.plan.torch_dispatcher and not x.on_cpu, [
        only("moe_runner_backend", "auto", *gpu.STANDARD_INPUT_RUNNERS),
    ]),
    Scope("The CPU platform", Stage.FLAGS, lambda x: x.on_cpu, [
        # Each needs a kernel, a library or a layout that the platform does not have.
        *switched_on(
            "enable_single_batch_overlap", "disable_attn_tp_gather", "elastic_ep_backend", "enable_flexkv",
            "enable_hierarchical_cache", "enable_lmcache", "enable_lora", "enable_memory_saver", "enable_paged_experts",
            "enable_prefill_cp", "enable_torch_compile", "lora_paths",
            "decode_attention_backend", "prefill_attention_backend"),
        when("`--enable-two-batch-overlap` with no all-to-all backend",
             lambda x: x.args.enable_two_batch_overlap and not x.all_to_all,
             "needs --moe-a2a-backend deepep for --enable-two-batch-overlap"),
        when("`--enable-waterfill` with SGLang's own dispatch",
             lambda x: x.args.enable_waterfill and not x.plan.balanced,
             f"needs --ep-dispatch-algorithm {BALANCED} for --enable-waterfill"),
        only("device", None, "cpu"),
        only("moe_a2a_backend", None, "none", "deepep", MOONEP),
        only("moe_runner_backend", "auto"),
        only("attention_backend", None, ATTENTION_BACKEND, "torch_native"),
        only("kv_cache_dtype", "auto", "bf16", "bfloat16"),
        only("ep_dispatch_algorithm", None, "static", "dynamic", "fake", BALANCED),
        only("expert_distribution_recorder_mode", None, "stat", "per_pass", "per_token"),
        only("disaggregation_decode_retraction_backup", None, "cpu_tensor", "none"),
        *(only(name, 1) for name in ("moe_dp_size", "attn_cp_size", "dcp_size")),
        only("kv_canary", "none"),
        only("offload_group_size", -1),
        only("startup_weight_load_mode", "serial"),
    ]),
    Scope("Disaggregation on the CPU platform", Stage.FLAGS,
          lambda x: x.on_cpu and x.args.disaggregation_mode != "null", [
        only("disaggregation_transfer_backend", "mooncake", TCP, "fake"),
        # Each needs a CUDA kernel or pinned memory.
        *switched_on("disaggregation_enable_kv_checksum", "disaggregation_decode_enable_offload_kvcache"),
    ]),
    Scope("Speculation on the CPU platform", Stage.FLAGS, lambda x: x.on_cpu and x.args.speculative_algorithm, [
        when("`--speculative-algorithm` other than `NEXTN` or `EAGLE`",
             lambda x: x.args.speculative_algorithm.upper() not in ("NEXTN", "EAGLE"),
             "cannot run with --speculative-algorithm {args.speculative_algorithm}; use NEXTN"),
        when("`--speculative-eagle-topk` other than 1", lambda x: x.args.speculative_eagle_topk not in (None, 1),
             "drafts a chain of tokens, not a tree: --speculative-eagle-topk must be 1, "
             "got {args.speculative_eagle_topk}"),
        when("Fewer than one draft step", lambda x: checks.draft_steps(x) < 1,
             "needs --speculative-num-steps of 1 or more, and --speculative-num-draft-tokens one above it"),
        *switched_on(
            "enable_multi_layer_eagle", "speculative_adaptive", "speculative_draft_kv_cache_dtype",
            "speculative_draft_window_size", "speculative_moe_a2a_backend", "speculative_token_map",
            "speculative_use_block_verification", "speculative_use_rejection_sampling"),
        *(only(name, None, ATTENTION_BACKEND) for name in ("attention_backend", "speculative_draft_attention_backend")),
        only("speculative_moe_runner_backend", None, "auto"),
        *(only(name, 1) for name in ("speculative_accept_threshold_single", "speculative_accept_threshold_acc")),
        only("pp_size", 1),
    ], who="NextN on the CPU platform"),

    Scope("Any launch that needs sglang-ep", Stage.MODEL, lambda x: True, [
        when("`--ep-model-files plugin` for a model that we have no file for",
             lambda x: x.config.ep_model_files == "plugin" and x.architecture not in MODEL_FILES,
             f"has no model file for {{architecture}}, only for {', '.join(MODEL_FILES)}: drop --ep-model-files"),
    ]),
    Scope("`moonep`, our model files, and all-to-all on the CPU platform", Stage.MODEL,
          lambda x: x.runs_our_file or x.plan.moonep or (x.on_cpu and x.all_to_all), [
        Rule("Expert bias: `mlp_bias`, `moe_bias`, `expert_bias`, gpt-oss", checks.expert_bias),
        config_key("hidden_act", lambda x: getattr(x.model, "hidden_act", "silu"), ["silu"]),
    ]),
    Scope("`balanced`, `moonep` and `incremental`", Stage.MODEL, lambda x: x.plan.experts, [
        when("Experts that compute nothing (`zero_expert_num`), as LongCat has",
             lambda x: getattr(x.model, "zero_expert_num", 0),
             "cannot balance a model whose config sets `zero_expert_num`: those experts' ids are the replicas'"),
    ]),
    Scope("`--enable-waterfill` under `balanced` and `moonep`", Stage.MODEL,
          lambda x: x.plan.balanced and x.args.enable_waterfill, [
        when("A model with no shared expert", lambda x: not x.fused_shared_experts,
             "needs a shared expert for --enable-waterfill, and the config has no `n_shared_experts`"),
        when("Several shared experts that are quantised",
             lambda x: x.fused_shared_experts > 1 and (x.quantisation or x.args.quantization),
             "cannot divide {model.n_shared_experts} quantised shared experts for --enable-waterfill"),
    ]),
    Scope("`--ep-baseline-waterfill`", Stage.MODEL, lambda x: x.config.ep_baseline_waterfill, [
        when("A launch without `--enable-waterfill` under `balanced` or `moonep`",
             lambda x: not (x.plan.balanced and x.args.enable_waterfill),
             f"needs --enable-waterfill, with --ep-dispatch-algorithm {BALANCED} or --moe-a2a-backend {MOONEP}"),
        when("A launch that SGLang's Waterfill cannot run: it needs NVIDIA GPUs, 2, 4, 8, 16 or 32 ranks, and one "
             "shared expert",
             lambda x: x.on_cpu or x.expert_ranks not in WATERFILL_RANKS or x.fused_shared_experts != 1,
             "runs SGLang's Waterfill, which needs NVIDIA GPUs, 2, 4, 8, 16 or 32 ranks, and one shared expert"),
    ], who="--ep-baseline-waterfill"),
    Scope("Any launch that needs sglang-ep, on a GPU", Stage.MODEL, lambda x: not x.on_cpu, [
        Rule("`--enable-waterfill` or `--enforce-shared-experts-fusion` where only the routed experts have 4 bits",
             checks.shared_expert_precision),
    ]),
    Scope("Our model files", Stage.MODEL, lambda x: x.runs_our_file, [
        Rule("A quantisation that [the loader](models.md#checkpoints) does not know, or one that the checkpoint lacks",
             checks.quantisation),
        when("`--enforce-shared-experts-fusion` unless there is exactly one shared expert, or the balancer's Waterfill",
             lambda x: (x.args.enforce_shared_experts_fusion or x.args.enable_waterfill)
             and x.fused_shared_experts != 1 and not (x.args.enable_waterfill and x.plan.balanced),
             "needs `n_shared_experts` 1 for --enforce-shared-experts-fusion"),
        *map(_expert_width, ("moe_intermediate_size", "intermediate_size")),
        when("More pipeline stages than layers", lambda x: x.args.pp_size > x.model.num_hidden_layers,
             "cannot split {model.num_hidden_layers} layers over --pp-size {args.pp_size}"),
        *switched_on("is_embedding", "enable_two_batch_overlap", why="try --ep-model-files sglang"),
        only("model_impl", "auto", "sglang"),
    ]),
    Scope("Our V2 and V3 file", Stage.MODEL,
          lambda x: x.runs_our_file and x.architecture.startswith("Deepseek") and not x.is_v4, [
        config_key("topk_method", lambda x: routing_of(x.model).method, TOPK_METHODS),
        config_key("scoring_func", lambda x: routing_of(x.model).scoring, SCORING_FUNCTIONS),
        when("A router's bias with `softmax` scores",
             lambda x: routing_of(x.model).biased and routing_of(x.model).scoring != "sigmoid",
             "needs `scoring_func` sigmoid for a router that has a bias"),
        config_key("rope_type", lambda x: rope_type(rope_of(x.model)), _ROPES),
        divides("`n_group`", "the {} experts of `n_routed_experts`",
                lambda x: (routing_of(x.model).groups, x.model.n_routed_experts)),
    ]),
    Scope("Our V4 file", Stage.MODEL, lambda x: x.runs_our_file and x.is_v4, [
        config_key("model_type", lambda x: x.model.model_type, ["deepseek_v4"]),
        config_key("scoring_func", lambda x: x.model.scoring_func, deepseek_v4.SCORING_FUNCTIONS),
        _v4_rate("compressed_sparse_attention", SPARSE_RATIO),
        _v4_rate("heavily_compressed_attention", HEAVY_RATIO),
        config_key("main.rope_type", lambda x: rope_type(x.model.rope_parameters["main"]), _ROPES),
        config_key("compress.rope_type", lambda x: rope_type(x.model.rope_parameters["compress"]), _ROPES),
        divides(_ATTENTION_RANKS, "the {} groups of `o_groups`", lambda x: (x.attention_ranks, x.model.o_groups)),
        # Each reads SGLang's packed rows, or keeps state that our pool does not have.
        *switched_on("disable_hybrid_swa_memory", "enable_hierarchical_cache", "enable_hisparse", "enable_prefill_cp",
                     "speculative_algorithm"),
        only("kv_cache_dtype", "auto", "bf16", "bfloat16"),
    ], who="sglang-ep's DeepSeek-V4 file"),
    Scope("SGLang's model files on the CPU platform", Stage.MODEL, lambda x: x.on_cpu and not x.runs_our_file, [
        when("DeepSeek-V4", lambda x: x.is_v4,
             "cannot run SGLang's own DeepSeek-V4 file, which needs CUDA; drop --ep-model-files"),
        when("`--enforce-shared-experts-fusion` without `--enable-waterfill`",
             lambda x: x.args.enforce_shared_experts_fusion and not x.args.enable_waterfill,
             "cannot run with --enforce-shared-experts-fusion: that needs sglang-ep's model files"),
        *switched_on("quantization", why="that needs sglang-ep's model files"),
        when("A quantised checkpoint", lambda x: x.quantisation,
             "runs quantised weights only with sglang-ep's model files, and the config sets `quantization_config`"),
    ]),
    Scope("Speculation on the CPU platform", Stage.MODEL, lambda x: x.on_cpu and x.args.speculative_algorithm, [
        Rule("A model other than DeepSeek-V3 with a NextN layer", checks.nextn_layer),
    ]),
    Scope("Any launch that needs sglang-ep", Stage.MODEL, lambda x: True, [
        Rule("Expert-parallel flags with a model file that has no such layer", checks.expert_parallel_layer),
    ]),
    Scope("Any launch that needs sglang-ep", Stage.MODEL, lambda x: x.layout, [
        Rule("Experts plus redundant ones that do not divide by the ranks", checks.slots_divide),
        when(f"`{HIERARCHICAL}` with expert groups that do not divide among the nodes",
             lambda x: x.args.eplb_algorithm == HIERARCHICAL
             and (not x.layout.num_groups or x.layout.num_groups % x.args.nnodes),
             f"cannot run --eplb-algorithm {HIERARCHICAL}, which needs the model's expert groups "
             "(`n_group`: {layout.num_groups}) to divide among --nnodes {args.nnodes}; use incremental"),
        when("A hierarchical `--ep-baseline-algorithm` with such groups",
             lambda x: x.config.ep_baseline_algorithm.endswith("hierarchical")
             and (not x.layout.num_groups or x.layout.num_groups % x.args.nnodes),
             "cannot run --ep-baseline-algorithm {config.ep_baseline_algorithm}, which needs the model's expert groups "
             "(`n_group`: {layout.num_groups}) to divide among --nnodes {args.nnodes}"),
        divides(_ATTENTION_RANKS, "the {} heads of `num_attention_heads`",
                lambda x: (x.attention_ranks, x.model.num_attention_heads)),
        divides(_ATTENTION_RANKS, "the {} heads of `num_key_value_heads`", checks.kv_head_sizes),
        Rule("An `--init-expert-location` that cannot be read, or does not fit the model", checks.initial_location),
    ]),
    Scope("`moonep` with prefetch slots", Stage.MODEL, lambda x: x.config.prefetch_slots, [
        when("More slots than experts", lambda x: x.config.prefetch_slots > x.layout.num_logical_experts,
             "cannot use --moonep-prefetch-slots {config.prefetch_slots}: "
             "the model has only {layout.num_logical_experts} experts"),
        Rule("Over DeepEP, more than 128 rows on a rank, or 64 with over 8 ranks", checks.deepep_rows),
    ]),
    Scope("Any launch that needs sglang-ep, under `deepep` on an NVIDIA GPU", Stage.MODEL,
          lambda x: x.nvidia and x.args.moe_a2a_backend == "deepep", [
        Rule("`--deepep-mode low_latency` or `--enable-single-batch-overlap` over NCCL, or with the `triton` runner",
             gpu.needs_low_latency),
    ]),

    Scope("Any launch that needs sglang-ep", Stage.RESOLVED, lambda x: True, [
        when("`--pp-size` with the recorder in `stat` or `stat_approx` mode, which `--ep-mode` may select",
             lambda x: x.args.pp_size > 1 and x.args.expert_distribution_recorder_mode in ("stat", "stat_approx"),
             "cannot run the recorder (--expert-distribution-recorder-mode {args.expert_distribution_recorder_mode}) "
             "with --pp-size: its dump waits for all stages at once, and would stall the pipeline"),
    ]),
    Scope("`balanced`, `moonep` and `incremental`", Stage.RESOLVED, lambda x: x.plan.experts, [
        untested("moe_a2a_backend", "mooncake", "nixl", "pplx", "mori", "deepep_v2", "flashinfer", "customized"),
        untested("moe_runner_backend", "cutlass", "experimental_sgl_marlin", "experimental_sgl_trtllm"),
        when(f"`--moe-runner-backend marlin` for any but V4's FP4 experts, unless `{ALLOW_UNTESTED}=1`",
             lambda x: x.args.moe_runner_backend == "marlin" and x.model_config.quantization not in (None, "fp8")
             and not allows_untested(),
             "has been tested with --moe-runner-backend marlin only for V4's FP4 experts: "
             f"set {ALLOW_UNTESTED}=1 to try it, and run `sglang-ep verify`"),
        untested("enable_torch_compile", True),
    ]),
    Scope("Prefetch slots under `exact` or `shared`", Stage.RESOLVED, lambda x: x.config.reads_peers, [
        Rule("A `full` prefill graph, or any over NCCL or with the `triton` runner", gpu.slots_in_graph),
    ]),
    Scope("Moving or copying experts: `incremental` and `moonep`", Stage.RESOLVED,
          lambda x: x.plan.incremental or x.config.prefetch_slots, [
        set_to("moe_a2a_backend", "flashinfer_megamoe", why="it keeps its own repacked copy of the experts"),
        when("`--moe-runner-backend flashinfer_cutedsl` without `deepep`",
             lambda x: x.args.moe_runner_backend == "flashinfer_cutedsl" and x.args.moe_a2a_backend != "deepep",
             "cannot move experts under --moe-runner-backend flashinfer_cutedsl without --moe-a2a-backend deepep: "
             "there each expert's scales depend on the other experts of its rank"),
        when("Per-tensor FP8 experts with a FlashInfer runner",
             lambda x: x.args.moe_runner_backend.startswith("flashinfer")
             and x.model_config.quantization in ("fp8", "modelopt_fp8") and not x.quantisation.get("weight_block_size"),
             "cannot move per-tensor FP8 experts under --moe-runner-backend {args.moe_runner_backend}: "
             "there each expert's scales depend on the other experts of its rank"),
    ]),
    Scope("Any launch that needs sglang-ep, on an NVIDIA GPU", Stage.RESOLVED, lambda x: x.nvidia and x.layout, [
        Rule("A runner, of the model or its MTP layer, that [cannot compute the experts](platforms.md#runners) on this "
             "GPU and behind this all-to-all backend", gpu.wrong_runner),
    ]),
)
# fmt: on


def enforce(launch: Launch, stage: Stage) -> None:
    for scope in TABLE:
        if scope.stage is stage and (refusal := scope.refusal(launch)):
            raise LaunchError(refusal)
