"""The ways of balancing that `simulate` compares, the deployment that they are tried on, and their flags."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from sglang_ep.balancing.deployment import Arguments, Deployment
from sglang_ep.balancing.eplb.migration import staging_rows
from sglang_ep.balancing.windows import DECODE, PHASES
from sglang_ep.config import BALANCED, HIERARCHICAL, MOONEP, WATERFILL_RANKS, EpConfig, Plan
from sglang_ep.planning.cost.measured import Measured
from sglang_ep.planning.cost.model import Costs
from sglang_ep.planning.cost.model_shape import ModelShape
from sglang_ep.simulator.crossings import DYNAMIC, STATIC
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


class Server(NamedTuple):
    """What a launch says beyond `simulate`'s options.

    arguments: SGLang's, from which each setting's deployment is described. fuses: the shared expert may be fused.
    takes_slots: moonep could replace the backend. present: the balancing that it has now.
    """

    fuses: bool = True
    takes_slots: bool = True
    present: Setting | None = None
    arguments: Arguments = Arguments(ep_size=1)

    @property
    def backend(self) -> str:
        return self.arguments.moe_a2a_backend

    def offers_waterfill(self, model: ModelShape) -> bool:
        sends_once = Deployment.of(self.arguments, EpConfig()).links.once_in_prefill
        return model.fuses_shared and self.fuses and sends_once and self.backend == "deepep"


ANY_SERVER = Server()


@dataclass(frozen=True)
class Setup:
    """What all settings on one number of ranks have in common.

    groups: the expert groups, if they divide among several nodes. keeps_groups: every placement must keep them.
    exact: as --moonep-plan. overlaps: the server runs two-batch overlap; None if that is not known.
    """

    ranks: int
    nodes: int
    hardware: Hardware
    groups: int | None = None
    keeps_groups: bool = False
    crossing_cost: float | None = None
    overlaps: bool | None = None
    interval: int = Arguments.eplb_rebalance_num_iterations
    exact: bool = False
    moe_share: float | None = None
    server: Server = ANY_SERVER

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
            moonep_plan="exact" if self.exact else "ahead",
            moonep_slot_memory="shared" if setting.shared else "per-layer",
            ep_crossing_cost=0 if dispatch == LP else self.crossing_cost,
            ep_rank_speeds="equal" if dispatch == LP else "measured",
            plan=Plan(
                dispatch in (BALANCED, MOONEP, LP), dispatch == MOONEP, moves and setting.placement == "incremental"
            ),
        )
        arguments = replace(
            self.server.arguments,
            ep_size=self.ranks,
            nnodes=self.nodes,
            deepep_mode="normal" if config.plans_batches else self.server.arguments.deepep_mode,
            enable_two_batch_overlap=bool(self.overlaps),
            enable_waterfill=setting.waterfill and dispatch != LP,
            ep_dispatch_algorithm=dispatch,
            eplb_algorithm=HIERARCHICAL if setting.hierarchical else "incremental",
            eplb_rebalance_num_iterations=self.interval,
            disaggregation_mode=DECODE if phase == DECODE else "null",
        )
        costs = Costs.of(*(hardware.costs(each, self.nodes) for each in PHASES)) if hardware.gpu else None
        model = replace(hardware.model, groups=self.groups or 1)
        deployment = Deployment.of(arguments, config, model, on_cpu=not hardware.gpu, costs=costs)
        return deployment.using(self.measured) if self.measured else deployment

    def offers_waterfill(self, plain: bool) -> bool:
        """plain: SGLang's own, and otherwise ours."""
        fills = self.hardware.known and self.server.offers_waterfill(self.hardware.model)
        return fills and (not plain or self.ranks in WATERFILL_RANKS)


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


# The memory that a way of balancing takes on each rank, and the KV cache that it leaves.


def memory_of(
    setting: Setting, hardware: Hardware, ranks: int, shape: tuple[int, int], exact: bool, least_tokens: int = 0
) -> Result:
    """shape: the MoE layers and their experts. least_tokens: of cache, if the usual least would be too few."""
    (layers, experts), size = shape, hardware.expert_mb / 1e3
    placed = (experts + setting.redundant) // ranks
    # SGLang's EPLB takes a layer's worth while it rebalances, and sends over NCCL as we do.
    staged = {"eplb": placed, "incremental": staging_rows(placed, EpConfig.eplb_max_moves_per_step)}
    sends_slots = setting.dispatch == MOONEP and setting.slots and not (exact or setting.shared)
    parts = {
        "replicas": setting.redundant / ranks * layers * size,
        "slots": setting.slots * (2 if setting.shared else layers) * size,
        "staging": staged.get(setting.placement, 0) * size,
        "transport": bool(setting.placement in staged or sends_slots) * hardware.transport_gb,
    }
    tokens = hardware.kv_tokens(ranks, extra := sum(parts.values()))
    return {
        "extra_gb_per_rank": extra,
        "memory_gb": parts | {"weights": hardware.weights_gb(ranks) if hardware.known else None},
        "kv_tokens_per_rank": tokens,
        "fits": None if tokens is None else tokens >= max(LEAST_KV_TOKENS, least_tokens),
    }
