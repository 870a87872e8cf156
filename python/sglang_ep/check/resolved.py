"""What a resolved launch runs, in `simulate`'s terms, and its forecasts for a load and for some prompts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from types import SimpleNamespace

from sglang_ep.balancing.deployment import Arguments, Deployment
from sglang_ep.balancing.windows import DECODE, PHASES, PREFILL
from sglang_ep.config import BALANCED, MOONEP, OPTIONS, TRIVIAL_LOCATION, EpConfig, Plan
from sglang_ep.planning.cost.model_shape import ModelShape
from sglang_ep.simulator.compare import compare
from sglang_ep.simulator.crossings import DYNAMIC, STATIC
from sglang_ep.simulator.errors import InputError
from sglang_ep.simulator.hardware import Hardware
from sglang_ep.simulator.inputs import TOKENS_A_RANK, Load
from sglang_ep.simulator.prompts import Prompts
from sglang_ep.simulator.settings import LP, Result, Setting, Setup
from sglang_ep.simulator.traffic import Traffic
from sglang_ep.simulator.whole_step import Contender, WholeStep, forecast_result


@dataclass(frozen=True)
class Resolved:
    """reply: the resolver's, for a launch that it accepted. whole: the model and the GPU, before any sharding."""

    reply: Result
    whole: Hardware

    @cached_property
    def args(self) -> SimpleNamespace:
        return SimpleNamespace(**self.reply["arguments"])

    @property
    def plan(self) -> Plan:
        return Plan(**self.reply["plan"])

    @cached_property
    def _arguments(self) -> Arguments:
        # The ranks run `moonep` as `deepep`.
        return Arguments.read(self.args, moe_a2a_backend="deepep" if self.plan.moonep else self.args.moe_a2a_backend)

    @cached_property
    def deployment(self) -> Deployment:
        config = EpConfig(**{name: self.reply[name] for name in OPTIONS}, plan=self.plan)
        return Deployment.of(self._arguments, config, self.whole.model)

    @property
    def is_ours(self) -> bool:
        return self.plan.experts or self.plan.requests

    @property
    def cannot_start(self) -> str | None:
        """Why a launch that SGLang accepts would fail, as its weights load or in its first step."""
        runner = self.reply["runner_fault"] and f"SGLang {self.reply['runner_fault'][0]}"
        return ". ".join(filter(None, (self.reply["late_fault"], runner))) or None

    @property
    def ranks(self) -> int:
        return self.deployment.ranks

    @property
    def phase(self) -> str | None:
        """None for a server that does both."""
        return self.args.disaggregation_mode if self.args.disaggregation_mode in (PREFILL, DECODE) else None

    @cached_property
    def setup(self) -> Setup:
        """Its model's sizes are cut to what one rank has."""
        args = self.args
        overlaps = args.enable_two_batch_overlap or args.enable_single_batch_overlap
        return Setup(
            replace(self.whole, model=self._share(self.whole.model), mem_fraction=args.mem_fraction_static),
            self.ranks,
            ranks_per_node=self.deployment.node_size,
            phase=self.phase,
            crossing_cost=self.reply["ep_crossing_cost"],
            batch_overlap=bool(args.enable_two_batch_overlap),
            rebalance_interval=args.eplb_rebalance_num_iterations,
            moonep_plan=self.reply["moonep_plan"] if self.plan.moonep else "ahead",
            arguments=self._arguments,
            # Single-batch overlap hides the shared expert behind the travel, which a fused one cannot be.
            fuses=not (args.disable_shared_experts_fusion or args.enable_single_batch_overlap),
            takes_slots=self._arguments.moe_a2a_backend == "deepep" and not overlaps,
            present=self.setting,
        )

    @cached_property
    def setting(self) -> Setting:
        args, plan, groups, nodes = self.args, self.plan, self.whole.model.groups, self.deployment.nodes
        # A placement from a file is taken to be as good as one of SGLang's.
        method = "eplb" if args.enable_eplb or args.init_expert_location != TRIVIAL_LOCATION else "none"
        dispatch = args.ep_dispatch_algorithm if args.ep_dispatch_algorithm in (STATIC, LP) else DYNAMIC
        if plan.balanced:
            dispatch = MOONEP if plan.moonep else BALANCED
        elif args.moe_a2a_backend == "none" and dispatch == STATIC:
            dispatch = DYNAMIC
        if plan.incremental:
            method = {MOONEP: "incremental_moonep", BALANCED: "balanced"}.get(dispatch, "incremental")
        elif plan.moonep and method == "none":
            method = MOONEP
        grouped = args.eplb_algorithm.endswith("hierarchical") or (method == "eplb" and args.eplb_algorithm == "auto")
        return Setting.of(
            method,
            args.ep_num_redundant_experts,
            dispatch,
            slots=self.reply["moonep_prefetch_slots"] * plan.moonep,
            shared=plan.moonep and self.reply["moonep_slot_memory"] == "shared",
            hierarchical=grouped and nodes > 1 and groups % nodes == 0,
            waterfill=args.enable_waterfill and self.phase != DECODE,
        )

    def _share(self, model: ModelShape) -> ModelShape:
        args = self.args
        # Under context parallelism, as under DP, each rank has attention's weights and its cache whole.
        attention_ranks, stages = args.tp_size // args.attn_dp_size // args.attn_cp_size, args.pp_size
        # A draft has one more layer of experts.
        draft_gb = bool(args.speculative_algorithm) * model.experts * model.expert_mb / 1e3 / args.tp_size
        # V4's rows have a precision of their own.
        narrower = 2 if "fp8" in args.kv_cache_dtype and not model.packed_cache else 1
        return replace(
            model,
            moe_layers=-(-model.moe_layers // stages),
            width=model.width * self.ranks // args.tp_size,
            other_gb=model.other_gb / attention_ranks / stages + draft_gb,
            kv_bytes=max(model.kv_bytes // narrower // stages // min(attention_ranks, model.kv_heads), 1),
        )

    def memory(self, setting: Setting | None = None) -> Result:
        """That of its own setting, or of another."""
        hardware = self.setup.hardware
        assert hardware.gpu
        found = self.setup.memory(setting or self.setting, hardware.model.moe_layers, hardware.model.experts)
        return found | {"allowed_gb": hardware.gpu.memory_gb * hardware.mem_fraction}


def forecast(
    given: Resolved, load: Load, other: Load | None, keeps_replicas: bool, advance: Callable[[float], None]
) -> Result:
    """Return `simulate`'s result. Its first layout decides the edit: prefill's, if the load may be of either phase."""
    args = given.args
    if args.pp_size > 1:
        raise InputError("--load needs a launch that can rebalance: experts on two ranks or more, and no --pp-size")
    tokens = {phase: max(_batch(given, phase) * args.attn_dp_size // given.ranks, 1) for phase in PHASES}
    hardware = replace(given.setup.hardware, recorded=load.trace.costs)
    setup = replace(given.setup, hardware=hardware, redundant=given.setting.redundant if keeps_replicas else None)
    return compare(Traffic(load, other, tokens_a_rank=tokens), [setup], advance)


def whole_step(given: Resolved, edited: Resolved, prompts: Prompts, simulated: Result | None) -> Result:
    """Forecast the edited launch's tokens a second, in each phase that it runs.

    simulated: from `forecast`. Without it, every side's experts are taken as even.
    """
    args, phases = given.args, []
    if args.pp_size > 1:
        raise InputError("--prompts has no forecast for a launch with --pp-size")
    if args.disable_radix_cache:
        prompts = prompts._replace(requests=[prompt._replace(blocks=[]) for prompt in prompts.requests])
    layouts = simulated["layouts"] if simulated else []
    for phase in [given.phase] if given.phase else PHASES:
        layout = next((each for each in layouts if phase in each["phase"]), None)
        launch, ours = (_side(each, layout) for each in (given, edited))
        best = (
            _side(given, layout, layout and layout["advice"]["baseline"]) if layout else launch._replace(interval=None)
        )
        # A request of a speculative decode step has several tokens, of which only some are kept.
        batch = _batch(given, phase) // ((phase == DECODE and args.speculative_num_draft_tokens) or 1)
        server = WholeStep(given.whole, phase, args.tp_size, args.nnodes, args.attn_dp_size, max(batch, 1))
        phases.append(server.compare(prompts, launch, best, ours))
    return forecast_result(prompts, given.whole, "your launch", bool(simulated), phases)


def _side(launch: Resolved, layout: Result | None, row: Result | None = None) -> Contender:
    """Describe a launch, with a row of the layout's in place of its own balancing of the experts if one is given."""
    args, setting = launch.args, Setting.of_row(row) if row else launch.setting
    method = BALANCED if launch.plan.requests else args.load_balance_method
    stalls = row or (args.enable_eplb and not launch.plan.incremental)
    interval = args.eplb_rebalance_num_iterations if stalls else None
    kv_tokens = min(launch.memory(setting)["kv_tokens_per_rank"], args.max_total_tokens or 2**62)
    if not layout:
        return Contender(method, setting, kv_tokens, interval=interval)
    # A setting that was not scored counts as the launch that was given.
    alike = [each for each in layout["sweep"] if _placing(Setting.of_row(each)) == _placing(setting)]
    row = max(alike, key=lambda each: Setting.of_row(each) == setting, default=layout["advice"]["present"])
    side = Contender.of(method, row, layout, bool(args.enable_two_batch_overlap), interval)
    return side._replace(setting=setting, kv_tokens=kv_tokens)


def _placing(setting: Setting) -> tuple[object, ...]:
    """Leave out Waterfill, which decode's layout lacks, and the dispatch where it has no replicas to choose among."""
    dispatch = setting.dispatch if setting.redundant or setting.slots else None
    return setting.placement, setting.redundant, setting.slots, setting.shared, setting.hierarchical, dispatch


def _batch(given: Resolved, phase: str) -> int:
    """Return a DP rank's tokens in a step. A prefill fills its chunk, but a decode seldom reaches its limit."""
    args = given.args
    if phase == PREFILL:
        return int(args.chunked_prefill_size if (args.chunked_prefill_size or 0) > 0 else args.max_prefill_tokens)
    usual = TOKENS_A_RANK[DECODE] * max(given.ranks // args.attn_dp_size, 1)
    limit = (args.max_running_requests or 0) * (args.speculative_num_draft_tokens or 1) // args.attn_dp_size
    return int(min(limit or usual, usual))
