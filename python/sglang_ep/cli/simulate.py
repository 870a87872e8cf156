"""`sglang-ep simulate`"""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from sglang_ep.cli.advice import advise
from sglang_ep.cli.hardware import Hardware
from sglang_ep.cli.inputs import Load
from sglang_ep.cli.methods import Comparison, Setup
from sglang_ep.cli.simulate_text import describe
from sglang_ep.cli.sweep import sweep, usual_redundant
from sglang_ep.cli.terminal import CommandError, Result, announcing_compilation, progress
from sglang_ep.cli.traffic import Traffic
from sglang_ep.eplb.steps import DECODE, PREFILL

__all__ = ["compare", "describe", "run"]

# DeepSeek's widest deployment has 320 ranks for 256 experts.
_RANKS_AN_EXPERT, _ALWAYS_ALLOWED, _MOST_RANKS = 4, 64, 1024
_OPTIONS = ("model", "gpu", "preset", "mem_fraction", "route_us", "read_us", "copy_us", "plan_us", "layer_us")


def run(
    *,
    load: Path,
    score: Path | None,
    dense_layers: int | None,
    experts: int | None,
    step_tokens: int | None,
    max_steps: int | None,
    **options: Any,
) -> Result:
    source = Load.open(load, dense_layers, experts)
    other = Load.open(score, dense_layers, experts) if score else None
    hardware = Hardware.choose(source, **{name: options.pop(name) for name in (*_OPTIONS, "expert_mb", "top_k")})
    result = compare(source, Traffic(source, other, step_tokens, max_steps), hardware, **options)
    result["notes"] = [*source.notes, *(other.notes if other else ()), *result["notes"]]
    return {"load": source.summary(), "score": other and other.summary(), **result}


def compare(
    source: Load,
    traffic: Traffic,
    hardware: Hardware,
    *,
    ranks: list[int] | None,
    phase: str | None,
    moe_share: float,
    batch_overlap: bool,
    redundant: int | None = None,
    prefetch_slots: int | None = None,
    ranks_per_node: int = 8,
    groups: int | None = None,
    rebalance_interval: int = 1000,
    eplb_dispatch: str = "static",
    moonep_plan: str = "ahead",
) -> Result:
    setups, remarks, top_k = [], list(traffic.notes), hardware.costs(PREFILL, 1).top_k
    for count in ranks or [hardware.fewest_ranks()]:
        check_size(source, count, redundant)
        nodes = next(nodes for nodes in range(-(-count // ranks_per_node), count + 1) if count % nodes == 0)
        spare, kept = (
            usual_redundant(source.experts, count, redundant),
            groups if groups and groups % nodes == 0 else None,
        )
        source.check_layout(count, spare, groups=groups)
        if redundant not in (None, spare):
            remarks.append(f"On {count} ranks, --redundant is rounded up to {spare}, so that the slots divide.")
        if groups and not kept:
            remarks.append(
                f"On {count} ranks, the {groups} groups do not divide among {nodes} nodes, and are not kept."
            )
        if nodes > 1:
            remarks.append(
                f"On {count} ranks, MoonEP's rule copies between nodes, which it can only under one NVSwitch."
            )
        ways = eplb_dispatch == "static", moonep_plan == "exact"
        setups.append(Setup(count, nodes, kept, rebalance_interval, hardware, *ways, moe_share))

    cases = [
        (setup, *each)
        for setup in setups
        for each in enumerate([phase] if phase else traffic.phases(setup.ranks, top_k))
    ]
    layouts: tuple[list[Result], list[Result]] = [], []
    with progress("Simulating", len(cases)) as advance, announcing_compilation():
        for setup, index, own_phase in cases:
            timeline = traffic.timeline(setup.ranks, top_k, rebalance_interval, own_phase)
            comparison = Comparison(traffic, timeline, setup)
            methods, rows, baseline = sweep(comparison, redundant, prefetch_slots, batch_overlap, advance)
            layouts[index].append(
                {
                    "ranks": setup.ranks,
                    "nodes": setup.nodes,
                    "redundant": usual_redundant(source.experts, setup.ranks, redundant),
                    "phase": timeline.phase,
                    "tokens_per_rank": timeline.tokens,
                    "steps_scored": len(timeline.scored),
                    "cost_model": asdict(comparison.costs[DECODE if timeline.phase == DECODE else PREFILL]),
                    "methods": methods,
                    "sweep": rows,
                    "advice": advise(rows, baseline, comparison),
                }
            )
            if traffic.per_step and not index and len(timeline.scored) < len(traffic.later):
                remarks.append(
                    f"On {setup.ranks} ranks, {len(timeline.scored)} of the steps are scored, in runs (--max-steps)."
                )
    if layouts[1]:
        remarks.append("The load does not show whether it is prefill's or decode's, so both are shown (--phase).")
    if any(layout["phase"] != PREFILL for layout in layouts[0] + layouts[1]):
        remarks.append("Reading weights takes much of a decode step, so its table evens out time, not routes.")
    return {
        "held_out": traffic.held_out,
        "only_totals": not traffic.per_step,
        "cost_model": {"preset": hardware.preset, **layouts[0][0]["cost_model"]},
        "given_constants": hardware.constants,
        "model": asdict(hardware.model),
        "model_error": hardware.gpu and hardware.gpu.error,
        "mem_fraction": hardware.mem_fraction,
        "moe_share": moe_share,
        "batch_overlap": batch_overlap,
        "eplb_dispatch": eplb_dispatch,
        "layouts": layouts[0],
        "decode_layouts": layouts[1],
        "notes": remarks + hardware.notes(max(setup.nodes for setup in setups)),
    }


def check_size(source: Load, ranks: int, redundant: int | None) -> None:
    most = min(max(_RANKS_AN_EXPERT * source.experts, _ALWAYS_ALLOWED), _MOST_RANKS)
    for name, value in (("--ranks", ranks), ("--redundant", redundant or 0)):
        if value > most:
            raise CommandError(
                f"{name} {value} is more than any deployment of {source.experts} experts has: the limit is {most}"
            )
