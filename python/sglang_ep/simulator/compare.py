"""Compare the ways of balancing on each number of ranks, in each phase."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from itertools import product
from typing import NamedTuple

from sglang_ep.balancing.windows import DECODE, PREFILL
from sglang_ep.config import BALANCED, MOONEP, EpConfig
from sglang_ep.planning.cost.timings import NODE_SIZE
from sglang_ep.simulator.advice import advise
from sglang_ep.simulator.crossings import DYNAMIC, STATIC
from sglang_ep.simulator.errors import REPLAYED_LAYERS, InputError
from sglang_ep.simulator.hardware import Hardware
from sglang_ep.simulator.inputs import Load
from sglang_ep.simulator.methods import USUAL_CONTEXT, Comparison
from sglang_ep.simulator.settings import ANY_SERVER, LP, METHODS, Result, Server, Setting, Setup
from sglang_ep.simulator.traffic import Traffic

# List the settings that plain SGLang and we offer for a deployment, and score each.


_MOST_ROWS = 4
# Slots a rank, and whether the layers share them.
_SLOTS = ((1, False), (2, False), (2, True), (4, True))


class Limits(NamedTuple):
    """What the user has fixed. dispatch: SGLang's. rule: MoonEP's own rule is scored too, though no server runs it."""

    redundant: int | None = None
    slots: int | None = None
    dispatch: str | None = None
    rule: bool = False


def usual_redundant(experts: int, ranks: int, given: int | None) -> int:
    wanted = experts // 8 if given is None else given
    return wanted + -(experts + wanted) % ranks


def sweep(comparison: Comparison, limits: Limits, advance: Callable[[float], None]) -> dict[Setting, Result]:
    """Return the figures of every setting tried."""
    named, present = _named(comparison, limits), comparison.setup.server.present
    fitting = [each for each in _swept(comparison, limits, named) if comparison.memory(each)["fits"] is not False]
    settings = list(dict.fromkeys([*named.values(), *([present] if present else []), *fitting]))
    # This also draws the tokens, before several threads need them.
    usual_ms = comparison.score(named["eplb"])["estimated_ms_per_step"]
    if share := comparison.moe_share:
        comparison.rest_ms = usual_ms * (1 - share) / share
    # Settings that have the same placements share a thread, so that those are planned once. The slowest begin.
    alike: dict[Setting, list[Setting]] = {}
    for setting in sorted(settings, key=lambda setting: (setting.plain, -setting.slots)):
        alike.setdefault(comparison.placed_as(setting), []).append(setting)

    def score(group: list[Setting]) -> dict[Setting, Result]:
        rows = {setting: comparison.score(setting) for setting in group}
        advance(1 / len(alike))
        return rows

    # The compiled planners release the GIL.
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        rows = {setting: row for some in pool.map(score, alike.values()) for setting, row in some.items()}
    return {setting: rows[setting] for setting in settings}


def _named(comparison: Comparison, limits: Limits) -> dict[str, Setting]:
    """Give each method its usual setting, which is scored whether it fits or not."""
    setup, experts = comparison.setup, comparison.experts
    usual, least = usual_redundant(experts, setup.ranks, limits.redundant), -experts % setup.ranks
    # A server allows no more prefetch slots than there are experts.
    slots = min(EpConfig.moonep_prefetch_slots if limits.slots is None else limits.slots, experts)
    offered = {"rule": limits.rule, MOONEP: setup.server.takes_slots}
    return {
        name: Setting(
            name,
            least if method.placement == "in order" else usual,
            slots * (method.dispatch == MOONEP),
            chosen_dispatch="" if method.dispatch else _dispatches(comparison, limits, usual)[0],
            hierarchical=setup.keeps_groups and method.placement != "in order",
            waterfill=method.dispatch in (BALANCED, MOONEP) and _fills(comparison, plain=False),
        )
        for name, method in METHODS.items()
        if offered.get(method.dispatch, True)
    }


def _swept(comparison: Comparison, limits: Limits, named: dict[str, Setting]) -> list[Setting]:
    setup, experts = comparison.setup, comparison.experts
    counts = [named["eplb"].redundant]
    if limits.redundant is None:
        rows = range(min(_MOST_ROWS, experts // setup.ranks) + 1)
        counts += [named["none"].redundant + row * setup.ranks for row in rows]
        counts += [setup.server.present.redundant] if setup.server.present else []
    kinds = {setup.keeps_groups, bool(setup.groups)}
    fillings = {False, _fills(comparison, plain=True)}

    settings = [named["none"]._replace(waterfill=fills) for fills in fillings]
    for count in sorted(set(counts)):
        settings.append(named["balanced"]._replace(redundant=count))
        settings += [
            Setting("eplb", count, chosen_dispatch=dispatch, hierarchical=kind, waterfill=fills)
            for kind, dispatch, fills in product(kinds, _dispatches(comparison, limits, count), fillings)
        ]
    if moonep := named.get("incremental_moonep"):
        count = named["none"].redundant if limits.redundant is None else moonep.redundant
        sizes = _SLOTS if limits.slots is None else [(moonep.slots, shared) for shared in (False, True) if moonep.slots]
        settings += [
            moonep._replace(redundant=count, slots=slots, shared=shared)
            for slots, shared in sizes
            if slots <= experts and not (shared and comparison.timeline.phase == DECODE)
        ]
    return settings


def _dispatches(comparison: Comparison, limits: Limits, redundant: int) -> list[str]:
    """Those of SGLang's that may differ here, its default first."""
    hardware, all_to_all = comparison.setup.hardware, comparison.setup.server.backend != "none"
    solves = hardware.known and hardware.model.runs_lplb and hardware.gpu is not None and all_to_all
    offered = [limits.dispatch] if limits.dispatch else [STATIC] * all_to_all + [DYNAMIC] + [LP] * solves
    return offered if redundant else offered[:1]


def _fills(comparison: Comparison, plain: bool) -> bool:
    """Ours is on wherever it can be, since a token's own rank stays among its choices. `exact` has none."""
    setup = comparison.setup
    return comparison.timeline.phase != DECODE and setup.offers_waterfill(plain) and (plain or not setup.exact)


# Compare the ways of balancing on each number of ranks, in each phase.


# DeepSeek's widest deployment has 320 ranks for 256 experts.
_RANKS_AN_EXPERT, _ALWAYS_ALLOWED, _MOST_RANKS = 4, 64, 1024
_NO_LIMITS = Limits()


def compare(
    source: Load,
    traffic: Traffic,
    hardware: Hardware,
    advance: Callable[[float], None],
    *,
    ranks: list[int] | None,
    phase: str | None,
    batch_overlap: bool | None,
    moe_share: float | None = None,
    max_layers: int = REPLAYED_LAYERS,
    limits: Limits = _NO_LIMITS,
    server: Server = ANY_SERVER,
    ranks_per_node: int | None = None,
    groups: int | None = None,
    rebalance_interval: int = 1000,
    moonep_plan: str = "ahead",
    crossing_cost: float | None = None,
) -> Result:
    """Return `simulate`'s result, whose options these are. advance: is told of each further part of 1 that is done.

    Its notes are in the order of their weight, since only the first few may be shown.
    """
    setups, warnings, remarks, top_k = [], [], [], hardware.model.top_k
    for count in ranks or [usual_ranks(hardware)]:
        check_size(source, count, limits.redundant)
        setup = setup_of(count, hardware, ranks_per_node, groups, crossing_cost, batch_overlap)
        nodes, spare = setup.nodes, usual_redundant(source.experts, count, limits.redundant)
        source.check_layout(count, spare, groups=groups)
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
        ways: Result = {"interval": rebalance_interval, "exact": moonep_plan == "exact", "moe_share": moe_share}
        setups.append(replace(setup, **ways, server=server))

    cases = [
        (index, setup, own_phase)
        for setup in setups
        for index, own_phase in enumerate([phase] if phase else traffic.phases(setup.ranks, top_k))
    ]
    layouts: list[Result] = []
    guesses, only_totals = traffic.guesses(hardware.model), False
    for _, setup, own_phase in sorted(cases, key=lambda case: case[0]):
        timeline = (comparison := Comparison(traffic, setup, own_phase, max_layers)).timeline
        rows = sweep(comparison, limits, lambda done: advance(done / len(cases)))
        usual_ms = next(row for row in rows.values() if row["method"] == "eplb")["estimated_ms_per_step"]
        layouts.append(
            {
                "ranks": setup.ranks,
                "nodes": setup.nodes,
                "redundant": usual_redundant(source.experts, setup.ranks, limits.redundant),
                "phase": timeline.phase,
                "tokens_per_rank": timeline.tokens,
                "steps_scored": len(timeline.scored),
                "layers_replayed": len(timeline.scored[0]),
                "even_ms_per_step": comparison.even_ms,
                "rest_ms_per_step": comparison.rest_ms,
                "moe_share": comparison.moe_share or usual_ms / (usual_ms + comparison.rest_ms),
                "cost_model": asdict(comparison.costs[DECODE if timeline.phase == DECODE else PREFILL]),
                "measured_costs": setup.measured and setup.measured._asdict(),
                "sweep": list(rows.values()),
                "advice": advise(rows, comparison, bool(guesses and timeline.routes_tokens)),
            }
        )
        only_totals |= timeline.drawn
        if timeline.routes_tokens and (few := len(timeline.scored[0])) < len(traffic.moe_layers[0]):
            remarks.append(f"In prefill, {few} layers stand for all {comparison.layers} (--max-layers).")
    if recorded := hardware.recorded:
        used = "scale the times there" if any(setup.measured for setup in setups) else "do not hold for this layout"
        warnings.append(
            f"The costs that the server measured on {len(recorded.slowness)} ranks in {recorded.nodes} node(s) {used}."
        )
    if len(cases) > len(setups):
        remarks.append("The load does not show whether it is prefill's or decode's, so both are shown (--phase).")
    if not any(row["crossings_per_token"] is not None for layout in layouts for row in layout["sweep"]):
        guesses = []
    if guesses:
        remarks.append("No memory is spent for the sake of transfers that are a guess.")
    if moe_share or not hardware.gpu:
        remarks.append(f"The MoE layers are taken to be {layouts[0]['moe_share']:.0%} of a step (--moe-share).")
    else:
        remarks.append(
            "A whole step has attention as it was timed on H100s: at a prompt's start in prefill, and with "
            f"{USUAL_CONTEXT[DECODE]:,} tokens of context in decode. --prompts forecasts with your own lengths."
        )
    if any(layout["phase"] != PREFILL for layout in layouts):
        remarks.append("Reading weights takes much of a decode step, so its table evens out time, not routes.")
    warnings += hardware.warnings + traffic.warnings + guesses
    remarks = hardware.notes(max(setup.nodes for setup in setups)) + traffic.notes + remarks
    return {
        "held_out": traffic.held_out,
        "only_totals": only_totals,
        "crossings_guessed": bool(guesses),
        "gpu": hardware.gpu_name,
        "model": asdict(hardware.model),
        "model_error": hardware.gpu and hardware.gpu.error,
        "mem_fraction": hardware.mem_fraction,
        "moe_share": layouts[0]["moe_share"],
        "batch_overlap": batch_overlap,
        "eplb_dispatch": limits.dispatch,
        "layouts": layouts,
        "notes": list(dict.fromkeys(warnings + remarks)),
    }


def usual_ranks(hardware: Hardware) -> int:
    recorded = _recorded_layout(hardware)
    return recorded[0] if recorded else hardware.fewest_ranks()


def setup_of(
    ranks: int,
    hardware: Hardware,
    ranks_per_node: int | None,
    groups: int | None,
    crossing_cost: float | None,
    batch_overlap: bool | None,
) -> Setup:
    """Take the fewest equal nodes that hold the ranks. By default they are the recorded server's, or of eight."""
    recorded, fewest = _recorded_layout(hardware), -(-ranks // (ranks_per_node or NODE_SIZE))
    fewest = recorded[1] if recorded and recorded[0] == ranks and not ranks_per_node else min(fewest, ranks)
    nodes = next((nodes for nodes in range(fewest, ranks) if ranks % nodes == 0), ranks)
    known = groups or (hardware.model.groups if hardware.known else 1)
    kept = known if nodes > 1 and known % nodes == 0 else None
    return Setup(ranks, nodes, hardware, kept, bool(groups and kept), crossing_cost, batch_overlap)


def _recorded_layout(hardware: Hardware) -> tuple[int, int] | None:
    """Return the ranks and the nodes of the server that the load is from, if it spread its experts."""
    if (launch := hardware.launch) and launch.ranks > 1:
        return launch.ranks, launch.nodes
    return (len(hardware.recorded.slowness), hardware.recorded.nodes) if hardware.recorded else None


def check_size(source: Load, ranks: int, redundant: int | None) -> None:
    most = min(max(_RANKS_AN_EXPERT * source.experts, _ALWAYS_ALLOWED), _MOST_RANKS)
    for name, value in (("--ranks", ranks), ("--redundant", redundant or 0)):
        if value > most:
            raise InputError(
                f"{name} {value} is more than any deployment of {source.experts} experts has: the limit is {most}"
            )
