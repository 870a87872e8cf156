"""Compare the ways of balancing on each number of ranks, in each phase."""

from collections.abc import Callable
from dataclasses import asdict

from sglang_ep.balancing.windows import DECODE, PREFILL
from sglang_ep.planning.cost.timings import NODE_SIZE
from sglang_ep.simulator.advice import advise
from sglang_ep.simulator.carrying import LAYERS
from sglang_ep.simulator.errors import InputError
from sglang_ep.simulator.hardware import Hardware
from sglang_ep.simulator.inputs import Load
from sglang_ep.simulator.methods import Comparison
from sglang_ep.simulator.settings import Result, Server, Setup
from sglang_ep.simulator.sweep import Limits, sweep, usual_redundant
from sglang_ep.simulator.traffic import Traffic

# DeepSeek's widest deployment has 320 ranks for 256 experts.
_RANKS_AN_EXPERT, _ALWAYS_ALLOWED, _MOST_RANKS = 4, 64, 1024
_NO_LIMITS, _ANY_SERVER = Limits(), Server()


def compare(
    source: Load,
    traffic: Traffic,
    hardware: Hardware,
    advance: Callable[[float], None],
    *,
    ranks: list[int] | None,
    phase: str | None,
    moe_share: float,
    batch_overlap: bool | None,
    limits: Limits = _NO_LIMITS,
    server: Server = _ANY_SERVER,
    ranks_per_node: int | None = None,
    groups: int | None = None,
    rebalance_interval: int = 1000,
    moonep_plan: str = "ahead",
    crossing_cost: float | None = None,
) -> Result:
    """Return `simulate`'s result, whose options these are. advance: is told of each further part of 1 that is done.

    Its notes are in the order of their weight, since only the first few may be shown.
    """
    setups, warnings, remarks, top_k = [], [], list(traffic.notes), hardware.costs(PREFILL, 1).top_k
    for count in ranks or [usual_ranks(hardware)]:
        check_size(source, count, limits.redundant)
        nodes = nodes_of(count, ranks_per_node, hardware)
        spare = usual_redundant(source.experts, count, limits.redundant)
        source.check_layout(count, spare, groups=groups)
        known = groups or (hardware.model.groups if hardware.known else 1)
        kept = known if nodes > 1 and known % nodes == 0 else None
        if limits.redundant not in (None, spare):
            warnings.append(f"On {count} ranks, --redundant is rounded up to {spare}, so that the slots divide.")
        if groups and groups % nodes:
            warnings.append(
                f"On {count} ranks, the {groups} groups do not divide among {nodes} nodes, and are not kept."
            )
        if nodes > 1 and limits.rule:
            remarks.append(
                f"On {count} ranks, MoonEP's rule copies between nodes, which it can only under one NVSwitch."
            )
        ways = moonep_plan == "exact", moe_share, crossing_cost, batch_overlap, server
        setups.append(Setup(count, nodes, kept, bool(groups and kept), rebalance_interval, hardware, *ways))

    cases = [
        (index, setup, own_phase)
        for setup in setups
        for index, own_phase in enumerate([phase] if phase else traffic.phases(setup.ranks, top_k))
    ]
    layouts: list[Result] = []
    for index, setup, own_phase in sorted(cases, key=lambda case: case[0]):
        timeline = traffic.timeline(setup.ranks, top_k, rebalance_interval, own_phase)
        comparison = Comparison(traffic, timeline, setup)
        rows, rest_ms = sweep(comparison, limits, lambda done: advance(done / len(cases)))
        layouts.append(
            {
                "ranks": setup.ranks,
                "nodes": setup.nodes,
                "redundant": usual_redundant(source.experts, setup.ranks, limits.redundant),
                "phase": timeline.phase,
                "tokens_per_rank": timeline.tokens,
                "steps_scored": len(timeline.scored),
                "cost_model": asdict(comparison.costs[DECODE if timeline.phase == DECODE else PREFILL]),
                "measured_costs": setup.measured and setup.measured._asdict(),
                "sweep": list(rows.values()),
                "advice": advise(rows, rest_ms, comparison),
            }
        )
        if traffic.per_step and not index and len(timeline.scored) < len(traffic.later):
            remarks.append(
                f"On {setup.ranks} ranks, {len(timeline.scored)} of the steps are scored, in runs (--max-steps)."
            )
    if recorded := hardware.recorded:
        used = "scale the times there" if any(setup.measured for setup in setups) else "do not hold for this layout"
        warnings.append(
            f"The costs that the server measured on {len(recorded.slowness)} ranks in {recorded.nodes} node(s) {used}."
        )
    if len(cases) > len(setups):
        remarks.append("The load does not show whether it is prefill's or decode's, so both are shown (--phase).")
    counted = any(row["crossings_per_token"] is not None for layout in layouts for row in layout["sweep"])
    guesses = traffic.guesses(hardware.model) if counted else []
    if counted:
        remarks.append(f"Crossings, and what planning for them does to the balance, are found on {LAYERS} layers.")
    if any(layout["phase"] != PREFILL for layout in layouts):
        remarks.append("Reading weights takes much of a decode step, so its table evens out time, not routes.")
    warnings += hardware.warnings + traffic.warnings + guesses
    return {
        "held_out": traffic.held_out,
        "only_totals": not traffic.per_step,
        "crossings_guessed": bool(guesses),
        "gpu": hardware.gpu_name,
        "model": asdict(hardware.model),
        "model_error": hardware.gpu and hardware.gpu.error,
        "mem_fraction": hardware.mem_fraction,
        "moe_share": moe_share,
        "batch_overlap": batch_overlap,
        "eplb_dispatch": limits.dispatch,
        "layouts": layouts,
        "notes": warnings + hardware.notes(max(setup.nodes for setup in setups)) + remarks,
    }


def usual_ranks(hardware: Hardware) -> int:
    return len(hardware.recorded.slowness) if hardware.recorded else hardware.fewest_ranks()


def nodes_of(ranks: int, ranks_per_node: int | None, hardware: Hardware) -> int:
    """Return the fewest equal nodes that hold the ranks. By default they are the recorded server's, or of eight."""
    if not ranks_per_node and (recorded := hardware.recorded) and len(recorded.slowness) == ranks:
        return recorded.nodes
    fewest = -(-ranks // (ranks_per_node or NODE_SIZE))
    return next(nodes for nodes in range(fewest, ranks + 1) if ranks % nodes == 0)


def check_size(source: Load, ranks: int, redundant: int | None) -> None:
    most = min(max(_RANKS_AN_EXPERT * source.experts, _ALWAYS_ALLOWED), _MOST_RANKS)
    for name, value in (("--ranks", ranks), ("--redundant", redundant or 0)):
        if value > most:
            raise InputError(
                f"{name} {value} is more than any deployment of {source.experts} experts has: the limit is {most}"
            )
