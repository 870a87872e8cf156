"""All that the controller must know of a server, and the planners that follow from it."""

from dataclasses import dataclass, replace

from sglang_ep.balancing.moonep.batch_planner import BatchPlanner
from sglang_ep.balancing.windows import PREFILL
from sglang_ep.config import EpConfig
from sglang_ep.planning.cost.crossings import NO_LINKS, Links
from sglang_ep.planning.cost.measured import Measured
from sglang_ep.planning.cost.model import Costs
from sglang_ep.planning.placement.rebalance import RebalancePolicy
from sglang_ep.planning.slots.policy import SlotPolicy
from sglang_ep.planning.traffic.layer_traffic import TimeModel


@dataclass(frozen=True)
class Deployment:
    """A server's layout, costs and settings. `simulate` makes one up, and shadow mode copies the server's.

    prefill_read: what reading an expert costs in prefill, in routes.
    static: with no balancer, the dispatch is SGLang's `static`, and otherwise its `dynamic`.
    hierarchical: expert groups keep to their nodes. groups: how many there are, if `incremental` is to keep them.
    plans_decode: `exact` plans decode's batches too.
    interval, threshold, layers_per_step: SGLang's settings for EPLB.
    local_control: a request to change the mode or the weights may reach the ranks at different steps.
    shared: the shared experts that the balancer gives a rank. shared_at_home: those that are fused with the routed
    ones, and that a token's own rank always computes. prefills: False on a decode server.
    follows_traffic: `incremental` plans before an interval has ended, if the placement loses time.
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

    @property
    def node_size(self) -> int:
        return self.ranks // self.nodes

    @property
    def time_model(self) -> TimeModel | None:
        """What to plan by, if the balancer samples tokens and a plan can cut their crossings."""
        config, links = self.config, self.links
        joint = config.plan.balanced and not config.plans_batches and self.prefills and links.once_in_prefill
        if not (joint and self.costs.crossing and 0 < links.unit < self.ranks):
            return None
        return TimeModel(self.ranks, links.unit, self.costs.crossing, self.shared, self.costs.slowness)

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
