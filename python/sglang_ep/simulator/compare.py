"""Compare the ways of balancing on each number of ranks, in each phase."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from itertools import product

from sglang_ep.balancing.windows import DECODE, PREFILL
from sglang_ep.config import BALANCED, MOONEP, EpConfig
from sglang_ep.simulator.advice import advise
from sglang_ep.simulator.crossings import DYNAMIC, STATIC
from sglang_ep.simulator.methods import USUAL_CONTEXT, Comparison
from sglang_ep.simulator.settings import LP, METHODS, Result, Setting, Setup
from sglang_ep.simulator.traffic import Traffic

_MOST_ROWS = 4
# Slots a rank, and whether the layers share them.
_SLOTS = ((1, False), (2, False), (2, True), (4, True))


def usual_redundant(experts: int, ranks: int, given: int | None) -> int:
    wanted = experts // 8 if given is None else given
    return wanted + -(experts + wanted) % ranks


def sweep(comparison: Comparison, advance: Callable[[float], None]) -> dict[Setting, Result]:
    """Return the figures of every setting tried."""
    named, present = _named(comparison), comparison.setup.present
    fitting = [each for each in _swept(comparison, named) if comparison.memory(each)["fits"] is not False]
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


def _named(comparison: Comparison) -> dict[str, Setting]:
    """Give each method its usual setting, which is scored whether it fits or not."""
    setup, experts = comparison.setup, comparison.experts
    usual, least = usual_redundant(experts, setup.ranks, setup.redundant), -experts % setup.ranks
    # A server allows no more prefetch slots than there are experts.
    slots = min(EpConfig.moonep_prefetch_slots if setup.prefetch_slots is None else setup.prefetch_slots, experts)
    offered = {"rule": setup.scores_rule, MOONEP: setup.takes_slots}
    return {
        name: Setting(
            name,
            least if method.placement == "in order" else usual,
            slots * (method.dispatch == MOONEP),
            chosen_dispatch="" if method.dispatch else _dispatches(setup, usual)[0],
            hierarchical=setup.keeps_groups and method.placement != "in order",
            waterfill=method.dispatch in (BALANCED, MOONEP) and _fills(comparison, plain=False),
        )
        for name, method in METHODS.items()
        if offered.get(method.dispatch, True)
    }


def _swept(comparison: Comparison, named: dict[str, Setting]) -> list[Setting]:
    setup, experts = comparison.setup, comparison.experts
    counts = [named["eplb"].redundant]
    if setup.redundant is None:
        rows = range(min(_MOST_ROWS, experts // setup.ranks) + 1)
        counts += [named["none"].redundant + row * setup.ranks for row in rows]
        counts += [setup.present.redundant] if setup.present else []
    kinds = {setup.keeps_groups, bool(setup.node_groups)}
    fillings = {False, _fills(comparison, plain=True)}

    settings = [named["none"]._replace(waterfill=fills) for fills in fillings]
    for count in sorted(set(counts)):
        settings.append(named["balanced"]._replace(redundant=count))
        settings += [
            Setting("eplb", count, chosen_dispatch=dispatch, hierarchical=kind, waterfill=fills)
            for kind, dispatch, fills in product(kinds, _dispatches(setup, count), fillings)
        ]
    if moonep := named.get("incremental_moonep"):
        count = named["none"].redundant if setup.redundant is None else moonep.redundant
        given = [(moonep.slots, shared) for shared in (False, True) if moonep.slots]
        settings += [
            moonep._replace(redundant=count, slots=slots, shared=shared)
            for slots, shared in (_SLOTS if setup.prefetch_slots is None else given)
            if slots <= experts and not (shared and comparison.timeline.phase == DECODE)
        ]
    return settings


def _dispatches(setup: Setup, redundant: int) -> list[str]:
    """Those of SGLang's that may differ here, its default first."""
    hardware, all_to_all = setup.hardware, setup.backend != "none"
    solves = hardware.known and hardware.model.runs_lplb and hardware.gpu is not None and all_to_all
    offered = [setup.eplb_dispatch] if setup.eplb_dispatch else [STATIC] * all_to_all + [DYNAMIC] + [LP] * solves
    return offered if redundant else offered[:1]


def _fills(comparison: Comparison, plain: bool) -> bool:
    """Ours is on wherever it can be, since a token's own rank stays among its choices. `exact` has none."""
    setup = comparison.setup
    return comparison.timeline.phase != DECODE and setup.offers_waterfill(plain) and (plain or not setup.exact)


def compare(traffic: Traffic, setups: list[Setup], advance: Callable[[float], None]) -> Result:
    """Return `simulate`'s result. The setups differ only in their ranks.

    advance: is told of each further part of 1 that is done.
    The notes are in the order of their weight, since only the first few may be shown.
    """
    source, options, hardware, warnings, remarks = traffic.load, setups[0], setups[0].hardware, [], []
    for setup in setups:
        ranks, nodes, groups = setup.ranks, setup.nodes, setup.groups
        source.check_size(ranks, setup.redundant)
        source.check_layout(ranks, spare := usual_redundant(source.experts, ranks, setup.redundant), groups=groups)
        if setup.redundant not in (None, spare):
            warnings.append(f"On {ranks} ranks, --redundant is rounded up to {spare}, so that the slots divide.")
        if groups and groups % nodes:
            warnings.append(
                f"On {ranks} ranks, the {groups} groups do not divide among {nodes} nodes, and are not kept."
            )
        if nodes > 1 and setup.scores_rule:
            remarks.append(
                f"On {ranks} ranks, MoonEP's rule copies between nodes, which it can only under one NVSwitch."
            )

    cases = [case for setup in setups for case in enumerate(traffic.in_each_phase(setup))]
    layouts: list[Result] = []
    guesses, only_totals = traffic.guesses(hardware.model), False
    for _, setup in sorted(cases, key=lambda case: case[0]):
        timeline = (comparison := Comparison(traffic, setup)).timeline
        rows = sweep(comparison, lambda done: advance(done / len(cases)))
        usual_ms = next(row for row in rows.values() if row["method"] == "eplb")["estimated_ms_per_step"]
        layouts.append(
            {
                "ranks": setup.ranks,
                "nodes": setup.nodes,
                "redundant": usual_redundant(source.experts, setup.ranks, setup.redundant),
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
    if options.moe_share or not hardware.gpu:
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
        "batch_overlap": options.batch_overlap,
        "eplb_dispatch": options.eplb_dispatch,
        "layouts": layouts,
        "notes": list(dict.fromkeys(warnings + remarks)),
    }
