"""Settle what a launch runs: our plan, and the arguments that we choose for SGLang where the user has not."""

import logging
from dataclasses import replace

from sglang.srt.layers.moe.utils import MoeA2ABackend
from sglang.srt.server_args import ServerArgs

from sglang_ep.balancing.deployment import Arguments, Deployment
from sglang_ep.config import BALANCED, INCREMENTAL_ALGORITHMS, LEAST_RECORDED_STEPS, MOONEP, EpConfig, Plan, flag
from sglang_ep.cpu.platform import ATTENTION_BACKEND
from sglang_ep.launch import checks, gpu
from sglang_ep.launch.disaggregation import resolve_transfer
from sglang_ep.launch.rule import Launch
from sglang_ep.launch.rules import BALANCER, REQUESTS
from sglang_ep.layers.compressed import ATTENTION_BACKEND as V4_ATTENTION
from sglang_ep.models.deepseek_config import routing_of

logger = logging.getLogger(__name__)

_V4_WINDOW_RATIO, _V4_LEAST_WINDOW_TOKENS = 0.1, 8192
_CPU_REQUESTS_PER_REPLICA = 64
_CPU_PREFILL_TOKENS_PER_REPLICA = 2048
_CPU_MEMORY_FRACTION = 0.9
_INCREMENTAL_OPTIONS = ("eplb_max_moves_per_step", "eplb_move_cost", "ep_baseline_algorithm")

Declared = dict[str, object]


def plan_launch(server_args: ServerArgs) -> Launch:
    asked = Launch(server_args, EpConfig.of(server_args))
    args, config = asked.args, asked.config
    moonep = server_args.moe_a2a_backend == MOONEP
    incremental = bool(args.enable_eplb and args.eplb_algorithm in INCREMENTAL_ALGORITHMS)
    plan = Plan(moonep or server_args.ep_dispatch_algorithm == BALANCED, moonep, incremental)
    plan = replace(plan, requests=_balances_requests(asked, plan))

    def with_plan(plan: Plan) -> Launch:
        return Launch(
            server_args, replace(config, plan=replace(plan, torch_dispatcher=_needs_torch_dispatcher(asked, plan)))
        )

    if not plan.balanced and args.ep_dispatch_algorithm is None and (why := _why_balanced(asked, incremental)):
        launch = with_plan(replace(plan, balanced=True))
        if not (refusal := BALANCER.refusal(launch)):
            logger.info("With %s, --ep-dispatch-algorithm defaults to %s", why, BALANCED)
            return launch
        logger.warning("SGLang's own dispatch runs, which uses replicas less evenly and samples no tokens. %s", refusal)
    return with_plan(plan)


def _balances_requests(launch: Launch, plan: Plan) -> bool:
    """It is the default beside our other flags, wherever it can run."""
    method = launch.server_args.load_balance_method
    if method == "auto" and plan.experts:
        return not any(rule.check(launch) for rule in REQUESTS.rules)
    return bool(method == BALANCED)


def _why_balanced(launch: Launch, incremental: bool) -> str | None:
    args = launch.args
    if args.enable_waterfill and (incremental or launch.on_cpu):
        return "--enable-waterfill"
    if incremental and args.ep_num_redundant_experts:
        return "replicas and incremental EPLB"
    # Only the balancer samples the tokens that crossings are planned from.
    return "incremental EPLB that cuts crossings" if incremental and _cuts_crossings(launch) else None


def _cuts_crossings(launch: Launch) -> bool:
    """Whether the balancer would, if it ran."""
    plan, backend = Plan(balanced=True), "deepep" if launch.a2a_backend == MOONEP else launch.a2a_backend
    config = replace(launch.config, plan=replace(plan, torch_dispatcher=_needs_torch_dispatcher(launch, plan)))
    # The sizes have not been checked yet.
    sizes = {"ep_size": max(launch.expert_ranks, 1), "pp_size": max(launch.args.pp_size, 1)}
    return Deployment.of(Arguments.read(launch.args, **sizes, moe_a2a_backend=backend), config).crossings_count


def _needs_torch_dispatcher(launch: Launch, plan: Plan) -> bool:
    transport = launch.config.ep_transport
    if launch.a2a_backend not in ("deepep", MOONEP):
        return False
    return launch.on_cpu or (plan.balanced and bool(transport == "torch" or gpu.why_not_deepep(launch)))


def declare_flags(launch: Launch) -> Declared:
    args, config, plan = launch.args, launch.config, launch.plan
    _warn_of_idle_flags(launch)
    # SGLang's `is_deepep()` guards give model files the token layout that MoonEP needs.
    declared: Declared = {"moe_a2a_backend": "deepep"} if plan.moonep else {}
    if plan.balanced and args.enable_waterfill and not plan.moonep:
        declared["moe_a2a_backend"] = launch.a2a_backend
    if args.ep_dispatch_algorithm == BALANCED or (plan.balanced and not plan.moonep):
        # The balancer takes its place. Of SGLang's algorithms, this is the one that every backend accepts.
        declared["ep_dispatch_algorithm"] = "dynamic"
    if plan.requests:
        # Ours takes its place. Under any method but `follow_bootstrap_room`, a decode server asks for the prefill rank.
        named = config.ep_baseline_load_balance_method
        declared["load_balance_method"] = named if named.startswith("total") else "round_robin"
    if plan.incremental and args.expert_distribution_recorder_buffer_size is None:
        # The ring is only the user's, and need not be as short as the time between rebalances.
        steps = max(args.eplb_rebalance_num_iterations, LEAST_RECORDED_STEPS)
        declared["expert_distribution_recorder_buffer_size"] = steps
    if config.given("ep_mode") and not plan.balanced and args.expert_distribution_recorder_mode is None:
        # With no balancer, the counts come from the recorder.
        declared["expert_distribution_recorder_mode"] = "stat"
    if config.enable_expert_distribution_metrics and args.expert_balancedness_report_mode == "off":
        declared["expert_balancedness_report_mode"] = "both" if args.enable_metrics else "server_log"
    return declared | _declare_cpu(launch) if launch.on_cpu else declared


def declare_for_model(launch: Launch) -> Declared:
    declared: Declared = {}
    if launch.nvidia and launch.args.moe_a2a_backend == "deepep":
        declared = _declare_deepep(launch)
    if launch.config.plans_batches and declared.get("deepep_mode", launch.args.deepep_mode) == "normal":
        logger.info("MoonEP plans every batch on the host, so CUDA graphs are disabled")
    elif launch.config.plans_batches:
        logger.info(
            "MoonEP plans prefill on the host, so CUDA graphs are disabled for that dispatch. Decode looks replicas up "
            "in a table, which graphs can capture; --deepep-mode normal plans it too."
        )
    if launch.runs_our_file and launch.is_v4:
        declared |= _declare_v4(launch)
    elif launch.runs_our_file and launch.architecture.startswith("Deepseek") and _ignores_norm(launch):
        logger.warning("`norm_topk_prob` is ignored for DeepSeek-V2's softmax routing, as it is by transformers")
    return declared


def declare_v4_attention(kv_cache_dtype: str) -> Declared:
    """For our V4 file, after SGLang has chosen its `dsv4` backend and an FP8 cache."""
    logger.info("sglang-ep's DeepSeek-V4 file uses the %s attention backend and an unquantised cache", V4_ATTENTION)
    backends: Declared = dict.fromkeys(("prefill_attention_backend", "decode_attention_backend"))
    return backends | {"attention_backend": V4_ATTENTION, "kv_cache_dtype": kv_cache_dtype}


def _ignores_norm(launch: Launch) -> bool:
    return bool(launch.model.norm_topk_prob and not routing_of(launch.model).normalised)


def _warn_of_idle_flags(launch: Launch) -> None:
    config, plan = launch.config, launch.plan
    if plan.moonep and MOONEP in (backend.value for backend in MoeA2ABackend):
        logger.warning(
            "This SGLang has a moonep of its own, and sglang-ep's runs. For SGLang's, set SGLANG_PLUGINS=none"
        )
    has_use = launch.args.enable_waterfill or (plan.incremental and _cuts_crossings(launch))
    if plan.balanced and not plan.moonep and not launch.args.ep_num_redundant_experts and not has_use:
        logger.warning("%s has no replicas to split routes over: give --ep-num-redundant-experts", BALANCED)
    if plan.incremental and not plan.balanced and launch.args.ep_dispatch_algorithm and _why_balanced(launch, True):
        logger.warning(
            "Per-batch balancing is off, since --ep-dispatch-algorithm %s is given. Change that to %s",
            *(launch.args.ep_dispatch_algorithm, BALANCED),
        )
    balances_decode = config.slots_serve_decode or (config.plans_batches and launch.args.deepep_mode == "normal")
    decodes = launch.args.disaggregation_mode != "prefill"
    if plan.moonep and decodes and not balances_decode and not launch.args.ep_num_redundant_experts:
        logger.warning("Decode has no replicas to balance: give --ep-num-redundant-experts")
    if config.ep_crossing_cost and not (plan.balanced and launch.all_to_all):
        logger.warning("--ep-crossing-cost does nothing without an all-to-all backend, and balanced or moonep")
    if config.plans_batches and launch.args.enable_waterfill:
        logger.warning("Under --moonep-plan exact the shared expert stays on its token's rank")
    if config.given("ep_baseline_dispatch") and not plan.balanced:
        logger.warning("--ep-baseline-dispatch does nothing without balanced or moonep")
    if config.given("ep_baseline_load_balance_method") and not plan.requests:
        logger.warning("--ep-baseline-load-balance-method does nothing without --load-balance-method %s", BALANCED)
    for name in () if plan.incremental else config.given(*_INCREMENTAL_OPTIONS):
        logger.warning("%s does nothing without --enable-eplb --eplb-algorithm incremental", flag(name))


def _declare_cpu(launch: Launch) -> Declared:
    args, declared = launch.args, _cpu_defaults(launch.args)
    logger.info("No accelerator found: serving on sglang-ep's CPU platform")
    if launch.all_to_all:
        way = "through shared pages" if args.nnodes <= args.pp_size else "over torch.distributed (gloo)"
        logger.info("DeepEP needs a GPU: dispatch and combine run %s", way)
        if not launch.plan.balanced:
            declared["deepep_mode"] = "normal"
    if args.speculative_algorithm:
        steps, tokens = checks.draft_steps(launch), args.speculative_num_draft_tokens
        declared["speculative_eagle_topk"], declared["speculative_num_steps"] = 1, steps
        declared["speculative_num_draft_tokens"] = steps + 1 if tokens is None else tokens
    return declared | resolve_transfer(args)


def _cpu_defaults(args: ServerArgs) -> Declared:
    replicas = args.attn_dp_size
    unless_given = {
        "attention_backend": ATTENTION_BACKEND,
        # SGLang divides these two among the replicas. Its own would allow a CPU to be busy for minutes on one step.
        "max_running_requests": _CPU_REQUESTS_PER_REPLICA * replicas,
        "chunked_prefill_size": _CPU_PREFILL_TOKENS_PER_REPLICA * replicas,
        # SGLang would hold back 1.5 MB for each token of a chunk, which for a large one is all of a small host.
        "mem_fraction_static": _CPU_MEMORY_FRACTION,
    }
    if args.disaggregation_mode == "decode":
        # For MHA, SGLang would choose a pool that is registered with CUDA.
        unless_given["disaggregation_decode_retraction_backup"] = "cpu_tensor"
    defaults = {name: value for name, value in unless_given.items() if getattr(args, name) is None}
    if args.dtype == "auto":
        # 16-bit arithmetic is slower on a CPU, not faster. The weights still keep the checkpoint's precision.
        defaults["dtype"] = "float32"
    return defaults | {"disable_cuda_graph": True}


def _declare_deepep(launch: Launch) -> Declared:
    runner, declared = gpu.deepep_runner(launch), Declared()
    # For FP8, SGLang's own choice is the same, and SGLANG_DSV4_FP4_DEQUANT insists on it.
    if runner == "humming" or not launch.model_config.quantization:
        declared["moe_runner_backend"] = runner
    if why := gpu.why_no_low_latency(launch):
        logger.warning("%s runs in normal mode, with CUDA graphs disabled: %s", launch.who, why)
        declared |= {"deepep_mode": "normal", "deepep_dispatcher_output_dtype": "bf16"}
    return declared


def _declare_v4(launch: Launch) -> Declared:
    """Before SGLang applies its own defaults for V4."""
    args, declared = launch.args, Declared(disable_cuda_graph=True)
    if not launch.model.norm_topk_prob:
        logger.warning("V4's routing weights are normalised whatever `norm_topk_prob` says, as in transformers")
    if args.kv_cache_dtype == "bf16":
        declared["kv_cache_dtype"] = "bfloat16"
    if args.swa_full_tokens_ratio is None and args.max_total_tokens:
        # SGLang's tenth of a small cache would not hold one request's window.
        wanted = max(_V4_WINDOW_RATIO, _V4_LEAST_WINDOW_TOKENS / args.max_total_tokens)
        declared["swa_full_tokens_ratio"] = min(wanted, 1.0)
    return declared
