"""The ways of balancing that `simulate` compares, the deployment that they are tried on, and their flags."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from sglang_ep.config import BALANCED, HIERARCHICAL, MOONEP
from sglang_ep.planning.cost.measured import Measured
from sglang_ep.planning.cost.model_shape import ModelShape
from sglang_ep.simulator.crossings import DYNAMIC, STATIC
from sglang_ep.simulator.hardware import Hardware

# Figures by name, in JSON's types.
Result = dict[str, Any]
# A launch's flags by name. True is one that takes no value, and None one that must be left out.
Flags = dict[str, str | bool | None]

LP = "lp"
# SGLang's Waterfill keeps a token's candidates in 32 bits, and its kernel needs a power of two.
_WATERFILL_RANKS = (2, 4, 8, 16, 32)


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

    sends_once: in prefill a token crosses once to a unit. fuses: the shared expert may be fused.
    takes_slots: moonep could replace the backend. present: the balancing that it has now.
    """

    backend: str = "deepep"
    sends_once: bool = True
    fuses: bool = True
    takes_slots: bool = True
    present: Setting | None = None

    def offers_waterfill(self, model: ModelShape) -> bool:
        return model.fuses_shared and self.fuses and self.sends_once and self.backend == "deepep"


@dataclass(frozen=True)
class Setup:
    """What all settings on one number of ranks have in common.

    groups: the expert groups, if they divide among several nodes. keeps_groups: every placement must keep them.
    exact: as --moonep-plan. overlaps: the server runs two-batch overlap; None if that is not known.
    """

    ranks: int
    nodes: int
    groups: int | None
    keeps_groups: bool
    interval: int
    hardware: Hardware
    exact: bool
    moe_share: float
    crossing_cost: float | None
    overlaps: bool | None
    server: Server

    @property
    def measured(self) -> Measured | None:
        """The recorded costs, which hold only for the server's own layout."""
        recorded = self.hardware.recorded
        fits = recorded and (len(recorded.slowness), recorded.nodes) == (self.ranks, self.nodes)
        return Measured.of(recorded.figures, recorded.slowness) if recorded and fits else None

    def offers_waterfill(self, plain: bool) -> bool:
        """plain: SGLang's own, and otherwise ours."""
        fills = self.hardware.known and self.server.offers_waterfill(self.hardware.model)
        return fills and (not plain or self.ranks in _WATERFILL_RANKS)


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
