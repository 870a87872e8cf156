"""The ways of balancing that `simulate` compares, the deployment that they are tried on, and their flags."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from sglang_ep.balancing.deployment import Arguments, Deployment
from sglang_ep.balancing.eplb.migration import staging_rows
from sglang_ep.balancing.windows import DECODE, PHASES
from sglang_ep.config import BALANCED, HIERARCHICAL, MOONEP, WATERFILL_RANKS, EpConfig, Plan
from sglang_ep.planning.cost.measured import Measured
from sglang_ep.planning.cost.model import Costs
from sglang_ep.planning.cost.timings import NODE_SIZE
from sglang_ep.simulator.crossings import DYNAMIC, STATIC
from sglang_ep.simulator.errors import REPLAYED_LAYERS
from sglang_ep.simulator.hardware import LEAST_KV_TOKENS, Hardware

# Figures by name, in JSON's types.
Result = dict[str, Any]
# A launch's flags by name. True is one that takes no value, and None one that must be left out.
Flags = dict[str, str | bool | None]

LP = "lp"


class Method(NamedTuple):
    """dispatch: empty if the setting chooses among SGLang's."""

    placement: str
    dispatch: str


METHODS = {
    "none": Method("in order", DYNAMIC),
    "eplb": Method("eplb", ""),
    "incremental": Method("incremental", DYNAMIC),
    "balanced": Method("incremental", BALANCED),
    "moonep_rule": Method("in order", "rule"),
    "moonep": Method("in order", MOONEP),
    "incremental_moonep": Method("incremental", MOONEP),
}


class Setting(NamedTuple):
    """A method and its options. redundant: over all ranks. slots: prefetch slots on each. shared: by the layers.

    chosen_dispatch: in place of the method's. hierarchical: the placement keeps each expert group within a node.
    waterfill: the shared expert fills up the ranks, by SGLang's rule or, under the balancer, by ours.
    """

    method: str
    redundant: int
    slots: int = 0
    shared: bool = False
    chosen_dispatch: str = ""
    hierarchical: bool = False
    waterfill: bool = False

    @classmethod
    def of(cls, method: str, redundant: int, dispatch: str, **options: Any) -> "Setting":
        """Spell it as the sweep does, so that equal settings are equal."""
        if dispatch == METHODS[method].dispatch or (method == "none" and dispatch == STATIC and not redundant):
            dispatch = ""
        return cls(method, redundant, chosen_dispatch=dispatch, **options)

    @classmethod
    def of_row(cls, row: Result) -> "Setting":
        options = {"slots": row["prefetch_slots"], "shared": row["slot_memory"] == "shared"}
        options |= {name: row[name] for name in ("hierarchical", "waterfill")}
        return cls.of(row["method"], row["redundant"], row["dispatch"], **options)

    @property
    def placement(self) -> str:
        return METHODS[self.method].placement

    @property
    def dispatch(self) -> str:
        return self.chosen_dispatch or METHODS[self.method].dispatch

    @property
    def plain(self) -> bool:
        """Whether SGLang runs it without us."""
        return self.placement != "incremental" and self.dispatch in (STATIC, DYNAMIC, LP)

    def as_row(self, priced: bool) -> Result:
        """Return the part of a row that says what it is. priced: crossings would have a price, under the balancer."""
        return {
            "method": self.method,
            "plain": self.plain,
            "redundant": self.redundant,
            "dispatch": self.dispatch,
            "hierarchical": self.hierarchical,
            "waterfill": self.waterfill,
            "cuts_crossings": priced and self.dispatch in (BALANCED, MOONEP),
            "prefetch_slots": self.slots,
            "slot_memory": ("shared" if self.shared else "per-layer") if self.slots else None,
        }


@dataclass(frozen=True)
class Setup:
    """What all settings on one number of ranks have in common. The first fields are `simulate`'s options.

    batch_overlap: None if it is not known. redundant, prefetch_slots, eplb_dispatch: the only ones to try.
    scores_rule: MoonEP's own rule is scored too, though no server runs it.

    The last fields are what a launch says besides. arguments: SGLang's, from which each setting's deployment is
    described. fuses: the shared expert may be fused. takes_slots: moonep could replace the backend.
    present: the balancing that it has now.
    """

    hardware: Hardware
    ranks: int
    ranks_per_node: int | None = None
    groups: int | None = None
    phase: str | None = None
    crossing_cost: float | None = None
    batch_overlap: bool | None = None
    rebalance_interval: int = Arguments.eplb_rebalance_num_iterations
    moonep_plan: str = "ahead"
    moe_share: float | None = None
    max_layers: int = REPLAYED_LAYERS
    redundant: int | None = None
    prefetch_slots: int | None = None
    eplb_dispatch: str | None = None
    scores_rule: bool = False

    arguments: Arguments = Arguments(ep_size=1)  # noqa: RUF009
    fuses: bool = True
    takes_slots: bool = True
    present: Setting | None = None

    @cached_property
    def nodes(self) -> int:
        """The fewest equal nodes that hold the ranks. By default they are the recorded server's, or of eight."""
        ranks, recorded = self.ranks, self.hardware.recorded_layout
        if recorded and recorded[0] == ranks and not self.ranks_per_node:
            fewest = recorded[1]
        else:
            fewest = -(-ranks // (self.ranks_per_node or NODE_SIZE))
        return next((nodes for nodes in range(fewest, ranks) if ranks % nodes == 0), ranks)

    @property
    def node_groups(self) -> int | None:
        """The expert groups, as given or else the model's, if they divide among several nodes."""
        groups = self.groups or (self.hardware.model.groups if self.hardware.known else 1)
        return groups if self.nodes > 1 and groups % self.nodes == 0 else None

    @property
    def keeps_groups(self) -> bool:
        """Whether every placement must keep each group within a node."""
        return bool(self.groups and self.node_groups)

    @property
    def exact(self) -> bool:
        return self.moonep_plan == "exact"

    @property
    def backend(self) -> str:
        return self.arguments.moe_a2a_backend

    @property
    def measured(self) -> Measured | None:
        """The recorded costs, which hold only for the server's own layout."""
        recorded = self.hardware.recorded
        fits = recorded and (len(recorded.slowness), recorded.nodes) == (self.ranks, self.nodes)
        return Measured.of(recorded.figures, recorded.slowness) if recorded and fits else None

    def deployment(self, setting: Setting, phase: str | None, moves: bool = True) -> Deployment:
        """Describe the server that runs a setting. moves: False if it is to be handed its placements."""
        dispatch, hardware = setting.dispatch, self.hardware
        # LPLB is replayed as the local split, which takes no account of tokens or of slow ranks.
        config = EpConfig(
            moonep_prefetch_slots=setting.slots,
            moonep_plan=self.moonep_plan,
            moonep_slot_memory="shared" if setting.shared else "per-layer",
            ep_crossing_cost=0 if dispatch == LP else self.crossing_cost,
            ep_rank_speeds="equal" if dispatch == LP else "measured",
            plan=Plan(
                dispatch in (BALANCED, MOONEP, LP), dispatch == MOONEP, moves and setting.placement == "incremental"
            ),
        )
        arguments = replace(
            self.arguments,
            ep_size=self.ranks,
            nnodes=self.nodes,
            deepep_mode="normal" if config.plans_batches else self.arguments.deepep_mode,
            enable_two_batch_overlap=bool(self.batch_overlap),
            enable_waterfill=setting.waterfill and dispatch != LP,
            ep_dispatch_algorithm=dispatch,
            eplb_algorithm=HIERARCHICAL if setting.hierarchical else "incremental",
            eplb_rebalance_num_iterations=self.rebalance_interval,
            disaggregation_mode=DECODE if phase == DECODE else "null",
        )
        costs = Costs.of(*(hardware.costs(each, self.nodes) for each in PHASES)) if hardware.gpu else None
        model = replace(hardware.model, groups=self.node_groups or 1)
        deployment = Deployment.of(arguments, config, model, on_cpu=not hardware.gpu, costs=costs)
        return deployment.using(self.measured) if self.measured else deployment

    def offers_waterfill(self, plain: bool) -> bool:
        """plain: SGLang's own, and otherwise ours."""
        fuses = self.hardware.known and self.hardware.model.fuses_shared and self.fuses
        sends_once = self.backend == "deepep" and Deployment.of(self.arguments, EpConfig()).links.once_in_prefill
        return fuses and sends_once and (not plain or self.ranks in WATERFILL_RANKS)

    def memory(self, setting: Setting, layers: int, experts: int, least_tokens: int = 0) -> Result:
        """Estimate what a setting takes on each rank, and the KV cache that it leaves.

        layers: the MoE layers. least_tokens: of cache, if the usual least would be too few.
        """
        hardware, size = self.hardware, self.hardware.expert_mb / 1e3
        placed = (experts + setting.redundant) // self.ranks
        # SGLang's EPLB takes a layer's worth while it rebalances, and sends over NCCL as we do.
        staged = {"eplb": placed, "incremental": staging_rows(placed, EpConfig.eplb_max_moves_per_step)}
        sends_slots = setting.dispatch == MOONEP and setting.slots and not (self.exact or setting.shared)
        parts = {
            "replicas": setting.redundant / self.ranks * layers * size,
            "slots": setting.slots * (2 if setting.shared else layers) * size,
            "staging": staged.get(setting.placement, 0) * size,
            "transport": bool(setting.placement in staged or sends_slots) * hardware.transport_gb,
        }
        tokens = hardware.kv_tokens(self.ranks, extra := sum(parts.values()))
        return {
            "extra_gb_per_rank": extra,
            "memory_gb": parts | {"weights": hardware.weights_gb(self.ranks) if hardware.known else None},
            "kv_tokens_per_rank": tokens,
            "fits": None if tokens is None else tokens >= max(LEAST_KV_TOKENS, least_tokens),
        }


def flags_of(row: Result, exact: bool = False) -> Flags:
    """Name every flag that decides a row's setting, so that none of a launch's own is left to undo it."""
    placement, dispatch = METHODS[row["method"]].placement, row["dispatch"]
    algorithms = {"eplb": ("deepseek", "deepseek_hierarchical"), "incremental": ("incremental", HIERARCHICAL)}
    has_choices = row["redundant"] or (dispatch == BALANCED and (row["waterfill"] or row["cuts_crossings"]))
    moonep = dispatch == MOONEP
    return {
        **({"--moe-a2a-backend": MOONEP} if moonep else {}),
        "--ep-num-redundant-experts": str(row["redundant"]),
        "--enable-eplb": placement in algorithms or None,
        "--eplb-algorithm": algorithms[placement][row["hierarchical"]] if placement in algorithms else None,
        "--ep-dispatch-algorithm": dispatch if has_choices and not moonep else None,
        "--enable-waterfill": row["waterfill"] or None,
        "--moonep-prefetch-slots": str(row["prefetch_slots"]) if moonep else None,
        "--moonep-slot-memory": "shared" if row["slot_memory"] == "shared" else None,
        "--moonep-plan": "exact" if moonep and exact else None,
    }


def as_text(flags: Flags) -> str:
    return " ".join(name if value is True else f"{name} {value}" for name, value in flags.items() if value)
