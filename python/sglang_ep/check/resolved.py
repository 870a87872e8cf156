"""What a resolved launch runs, in `simulate`'s terms."""

from dataclasses import dataclass, replace
from functools import cached_property
from types import SimpleNamespace

from sglang_ep.balancing.deployment import Arguments, Deployment
from sglang_ep.balancing.windows import DECODE, PREFILL
from sglang_ep.config import BALANCED, MOONEP, OPTIONS, TRIVIAL_LOCATION, EpConfig, Plan
from sglang_ep.planning.cost.model_shape import ModelShape
from sglang_ep.simulator.crossings import DYNAMIC, STATIC
from sglang_ep.simulator.hardware import Hardware
from sglang_ep.simulator.settings import LP, Result, Server, Setting, memory_of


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
    def nodes(self) -> int:
        return self.deployment.nodes

    @property
    def phase(self) -> str | None:
        """None for a server that does both."""
        return self.args.disaggregation_mode if self.args.disaggregation_mode in (PREFILL, DECODE) else None

    @property
    def exact(self) -> bool:
        return self.plan.moonep and self.reply["moonep_plan"] == "exact"

    @property
    def cuts_crossings(self) -> bool:
        """Whether the balancer would, if it ran."""
        return self.deployment.crossings_count

    @cached_property
    def server(self) -> Server:
        args, backend = self.args, self._arguments.moe_a2a_backend
        # Single-batch overlap hides the shared expert behind the travel, which a fused one cannot be.
        fuses = not (args.disable_shared_experts_fusion or args.enable_single_batch_overlap)
        overlaps = args.enable_two_batch_overlap or args.enable_single_batch_overlap
        return Server(fuses, backend == "deepep" and not overlaps, self.setting, self._arguments)

    @cached_property
    def setting(self) -> Setting:
        args, plan, groups = self.args, self.plan, self.whole.model.groups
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
            hierarchical=grouped and self.nodes > 1 and groups % self.nodes == 0,
            waterfill=args.enable_waterfill and self.phase != DECODE,
        )

    @cached_property
    def hardware(self) -> Hardware:
        """With the model's sizes cut to what one rank has."""
        return replace(self.whole, model=self._share(self.whole.model), mem_fraction=self.args.mem_fraction_static)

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
        model = self.hardware.model
        found = memory_of(
            setting or self.setting, self.hardware, self.ranks, (model.moe_layers, model.experts), self.exact
        )
        assert self.hardware.gpu
        return found | {"allowed_gb": self.hardware.gpu.memory_gb * self.hardware.mem_fraction}
