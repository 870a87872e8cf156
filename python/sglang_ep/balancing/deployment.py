"""One description of a deployment: its layout, its costs, its background jobs and their planners.

The launcher, the ranks, `check`, `simulate`, `plan` and `report` all get theirs from `Deployment.of`.
"""

from dataclasses import dataclass, fields, replace
from typing import Any

from sglang_ep.balancing.moonep.batch_planner import BatchPlanner
from sglang_ep.balancing.windows import DECODE, PLACEMENT, PREFILL, SLOTS, TABLE, WATCH
from sglang_ep.config import HIERARCHICAL, EpConfig
from sglang_ep.planning.cost.crossings import NO_LINKS, Links, links_of
from sglang_ep.planning.cost.measured import Measured
from sglang_ep.planning.cost.model import CPU_COSTS, Costs, gpu_costs, sglang_stall_seconds
from sglang_ep.planning.cost.model_shape import MODELS, ModelShape
from sglang_ep.planning.placement.rebalance import RebalancePolicy
from sglang_ep.planning.slots import SlotPolicy
from sglang_ep.planning.traffic.layer_traffic import TimeModel


@dataclass(frozen=True)
class Arguments:
    """Those of SGLang's resolved arguments that a deployment depends on. The defaults are a launch's under DeepEP."""

    ep_size: int
    ep_num_redundant_experts: int = 0
    nnodes: int = 1
    pp_size: int = 1
    moe_a2a_backend: str = "deepep"
    deepep_mode: str = "auto"
    deepep_v2_mode: str = "direct"
    enable_two_batch_overlap: bool = False
    enable_waterfill: bool = False
    ep_dispatch_algorithm: str | None = None
    eplb_algorithm: str = "auto"
    eplb_rebalance_num_iterations: int = 1000
    eplb_min_rebalancing_utilization_threshold: float = 1.0
    eplb_rebalance_layers_per_chunk: int | None = None
    enable_dp_attention_local_control_broadcast: bool = False
    disaggregation_mode: str = "null"

    @classmethod
    def read(cls, *sources: object, **given: Any) -> "Arguments":
        """Take each argument that is not given from the first of the objects that has it."""
        names = (field.name for field in fields(cls) if field.name not in given)
        found = {name: next(getattr(each, name) for each in sources if hasattr(each, name)) for name in names}
        return cls(**found, **given)


@dataclass(frozen=True)
class Deployment:
    """A server's layout, costs and settings.

    prefill_read: what reading an expert costs in prefill, in routes.
    static: with no balancer, the dispatch is SGLang's `static`, and otherwise its `dynamic`.
    hierarchical: expert groups keep to their nodes. groups: how many there are, if `incremental` is to keep them.
    plans_decode: `exact` plans decode's batches too.
    interval, threshold, layers_per_step: SGLang's settings for EPLB.
    local_control: a request to change the mode or the weights may reach the ranks at different steps.
    shared: the shared experts that the balancer gives a rank. shared_at_home: those that are fused with the routed
    ones, and that a token's own rank always computes. prefills: False on a decode server.
    follows_traffic: `incremental` plans before an interval has ended, if the placement loses time.
    sglang_stall: the seconds for which a rebalance of SGLang's own would stop serving, as estimated for GPUs.
    """

    config: EpConfig
    ranks: int
    nodes: int
    costs: Costs
    prefill_read: float = 0
    static: bool = True
    hierarchical: bool = False
    groups: int | None = None
    plans_decode: bool = False
    interval: int = 1000
    threshold: float = 1.0
    layers_per_step: int | None = None
    local_control: bool = False
    links: Links = NO_LINKS
    shared: int = 0
    shared_at_home: int = 0
    prefills: bool = True
    follows_traffic: bool = True
    sglang_stall: float = 0

    @classmethod
    def of(
        cls,
        args: Arguments,
        config: EpConfig,
        model: ModelShape = MODELS["v3"],
        *,
        on_cpu: bool = False,
        costs: Costs | None = None,
        fused: int | None = None,
    ) -> "Deployment":
        """Describe a launch. This is a pure function, and needs neither torch nor SGLang.

        costs: in place of the estimate for H100s or the CPU platform. The overlap and the flags still apply to them.
        fused: the shared experts that are fused with the routed ones; by default one under Waterfill.
        """
        ranks, plan = args.ep_size, config.plan
        nodes = min(max(args.nnodes // args.pp_size, 1), ranks)
        costs = costs or (CPU_COSTS._replace(crossing=gpu_costs(nodes).crossing) if on_cpu else gpu_costs(nodes, model))
        if args.enable_two_batch_overlap and not on_cpu:
            costs = costs.under_overlap()
        given: dict[str, Any] = {"copy": config.moonep_copy_cost, "move": config.eplb_move_cost}
        given["crossing"] = config.ep_crossing_cost
        costs = costs._replace(**{name: cost for name, cost in given.items() if cost is not None})
        links = links_of(args.moe_a2a_backend, args.deepep_mode, args.deepep_v2_mode, ranks, nodes)
        fused = int(args.enable_waterfill) if fused is None else fused
        return cls(
            config,
            ranks,
            nodes,
            costs,
            # In a GPU's prefill the reads hide behind the arithmetic, and the plan without them is exact and quicker.
            prefill_read=costs.read if on_cpu else 0,
            static=not plan.balanced and args.ep_dispatch_algorithm == "static",
            hierarchical=args.eplb_algorithm.endswith("hierarchical"),
            groups=model.groups if args.eplb_algorithm == HIERARCHICAL else None,
            plans_decode=config.plans_batches and args.deepep_mode == "normal",
            interval=args.eplb_rebalance_num_iterations,
            threshold=args.eplb_min_rebalancing_utilization_threshold,
            layers_per_step=args.eplb_rebalance_layers_per_chunk,
            # SGLang otherwise hands a control request to all ranks between the same two steps.
            local_control=args.enable_dp_attention_local_control_broadcast,
            links=Links(unit=1) if plan.torch_dispatcher else links,
            shared=fused if plan.balanced and args.enable_waterfill else 0,
            shared_at_home=0 if args.enable_waterfill else fused,
            prefills=args.disaggregation_mode != DECODE,
            sglang_stall=0 if on_cpu else sglang_stall_seconds(model, ranks, nodes, args.ep_num_redundant_experts),
        )

    @property
    def node_size(self) -> int:
        return self.ranks // self.nodes

    @property
    def crossings_count(self) -> bool:
        """Whether the placement and the choice of replicas can cut the tokens on the links, and that has a price."""
        return bool(self.prefills and self.links.once_in_prefill and self.links.unit and self.costs.crossing)

    @property
    def time_model(self) -> TimeModel | None:
        """What to plan by, if the balancer samples tokens and a plan can cut their crossings."""
        samples = self.config.plan.balanced and not self.config.plans_batches
        if not (samples and self.crossings_count and self.links.unit < self.ranks):
            return None
        return TimeModel(self.ranks, self.links.unit, self.costs.crossing, self.shared, self.costs.slowness)

    def jobs(self, has_replicas: bool) -> list[str]:
        """List the kinds of plan that the controller will ask for."""
        config = self.config
        wanted = {
            SLOTS: config.prefetch_slots and not config.plans_batches,
            TABLE: config.plan.balanced and (has_replicas or config.slots_serve_decode) and not self.plans_decode,
            PLACEMENT: config.plan.incremental,
            WATCH: config.plan.incremental and self.follows_traffic,
        }
        return [job for job, needed in wanted.items() if needed]

    def using(self, measured: Measured) -> "Deployment":
        """Put what has been measured in place of the estimates. A flag that is given wins."""
        config, costs = self.config, self.costs
        # A launch in which crossings have no price has chosen its kernels for that.
        if measured.crossing and costs.crossing and config.ep_crossing_cost is None:
            costs = costs._replace(crossing=measured.crossing)
        if measured.move and config.eplb_move_cost is None:
            costs = costs._replace(move=measured.move)
        if config.ep_rank_speeds == "measured":
            costs = costs._replace(slowness=measured.slowness)
        return replace(self, costs=costs)

    def read_cost(self, phase: str) -> float:
        return self.prefill_read if phase == PREFILL else self.costs.read

    def slot_policy(self) -> SlotPolicy:
        return SlotPolicy(
            tolerance=self.config.moonep_tolerance,
            copy_cost=self.costs.copy,
            far=self.costs.far,
            read_cost=self.prefill_read,
            nodes=self.nodes,
            # A shared slot is read from a peer's memory, and a copy would take an expert's group out of its node.
            within_node=self.config.shares_slots or self.hierarchical,
            shared=self.config.shares_slots,
        )

    def batch_planner(self) -> BatchPlanner:
        """Make one layer's."""
        config = self.config
        options = {"tolerance": config.moonep_tolerance, "copy_cost": self.costs.copy}
        return BatchPlanner(self.ranks, config.prefetch_slots, nodes=self.nodes, shared=config.shares_slots, **options)

    def rebalance_policy(self) -> RebalancePolicy:
        return RebalancePolicy(
            self.ranks,
            self.costs.move,
            self.nodes,
            self.groups,
            self.threshold,
            static=self.static,
            split=self.config.plan.balanced,
            far=self.costs.far,
            time_model=self.time_model,
            slowness=self.costs.slowness,
        )
