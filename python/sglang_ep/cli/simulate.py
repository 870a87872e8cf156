"""`sglang-ep simulate`"""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from sglang_ep.cli.advice import LEAST_GAIN, advise
from sglang_ep.cli.inputs import Load, describe_load
from sglang_ep.cli.methods import METHODS, Setup, compare
from sglang_ep.cli.terminal import Lines, Result, announcing_compilation, notes, progress, table
from sglang_ep.cli.traffic import Traffic
from sglang_ep.planning.cost_model import PRESETS

_V4_PRO_EXPERTS = 384
_COLUMNS = {
    "balancedness": ("Balanced-\nness", ".3f"),
    "moves_per_rebalance": ("Moves a\nrebalance", ","),
    "copies_per_step": ("Copies\na step", ",.1f"),
    "extra_gb_per_rank": ("Extra GB\na rank", ".2f"),
    "estimated_ms_per_step": ("MoE ms\n(est.)", ",.1f"),
    "estimated_speed_up": ("Speed-up\n(est.)", ".2f"),
}


def run(
    *,
    load: Path,
    score: Path | None,
    ranks: list[int],
    redundant: int | None,
    ranks_per_node: int,
    groups: int | None,
    prefetch_slots: int,
    rebalance_interval: int,
    step_tokens: int | None,
    max_steps: int | None,
    dense_layers: int | None,
    preset: str | None,
    **constants: Any,
) -> Result:
    source, other = Load.open(load, dense_layers), Load.open(score, dense_layers) if score else None
    traffic, experts = Traffic(source, other, step_tokens, max_steps), source.experts
    remarks = [*source.notes, *(other.notes if other else ()), *traffic.notes]
    preset = preset or ("v4-pro-h100" if experts == _V4_PRO_EXPERTS else "v3-h100")
    costs = replace(PRESETS[preset], **{name: value for name, value in constants.items() if value is not None})
    # A server allows no more prefetch slots than there are experts.
    prefetch_slots = min(prefetch_slots, experts)

    setups, wanted = [], experts // 8 if redundant is None else redundant
    for count in ranks:
        nodes = next(nodes for nodes in range(-(-count // ranks_per_node), count + 1) if count % nodes == 0)
        spare, kept = wanted + -(experts + wanted) % count, groups if groups and groups % nodes == 0 else None
        source.check_layout(count, spare, groups=groups)
        if redundant not in (None, spare):
            remarks.append(f"On {count} ranks, --redundant is rounded up to {spare}, so that the slots divide.")
        if groups and not kept:
            remarks.append(
                f"On {count} ranks, the {groups} groups do not divide among {nodes} nodes, and are not kept."
            )
        if traffic.per_step and (sample := traffic.steps_scored(count)) < len(traffic.later):
            remarks.append(
                f"On {count} ranks, {sample} of the steps are scored, in runs spread over them (--max-steps)."
            )
        if nodes > 1:
            remarks.append(
                f"On {count} ranks, MoonEP's rule copies between nodes, which it can only under one NVSwitch."
            )
        setups.append(Setup(count, nodes, kept, spare, prefetch_slots, rebalance_interval, costs))

    layouts: list[Result] = []
    with progress("Simulating", len(METHODS) * sum(ranks)) as advance, announcing_compilation():
        for setup in setups:
            results = list(compare(traffic, setup, advance))
            layout = {"ranks": setup.ranks, "nodes": setup.nodes, "redundant": setup.redundant}
            layout["steps_scored"] = traffic.steps_scored(setup.ranks)
            layouts.append(layout | {"methods": results, "advice": advise(results, setup, experts)})
    if any(
        layout["methods"][0]["time_balancedness"] > layout["methods"][0]["balancedness"] + 0.05 for layout in layouts
    ):
        remarks.append(
            "Reading weights takes much of these steps, so `balanced` and `moonep` even out time, not routes."
        )
    return {
        "load": source.summary(),
        "score": other and other.summary(),
        "held_out": traffic.held_out,
        "only_totals": not traffic.per_step,
        "cost_model": {"preset": preset, **asdict(costs)},
        "layouts": layouts,
        "notes": remarks,
    }


def describe(result: Result) -> Lines:
    yield from (describe_load(result[name]) for name in ("load", "score") if result[name])
    for layout in result["layouts"]:
        yield ""
        node_size = layout["ranks"] // layout["nodes"]
        yield f"{layout['ranks']} ranks, {node_size} a node; {layout['redundant']} redundant experts under EPLB"
        rows = (
            (METHODS[row["method"]].title, *(format(row[key], style) for key, (_, style) in _COLUMNS.items()))
            for row in layout["methods"]
        )
        yield table(("Method", *(title for title, _ in _COLUMNS.values())), rows)
    constants = dict(result["cost_model"])
    preset = constants.pop("preset")
    yield f"Times are estimates of all MoE layers in one step, from the cost model {preset} with:"
    yield "  " + " ".join(f"--{name.replace('_', '-')} {value:g}" for name, value in constants.items())
    yield from notes(result)
    for layout in result["layouts"]:
        yield ""
        yield from _advice(f"{layout['ranks']} ranks", layout["advice"])


def _advice(subject: str, advice: Result) -> Lines:
    gain = f"an estimated {advice['estimated_speed_up']:.2f}x in MoE time"
    if not advice["worth_it"]:
        yield f"{subject}: the best method gives {gain}, a gain of under {LEAST_GAIN - 1:.0%}: not worth it."
        return
    caveat = f" It rules out {advice['rules_out']}." if advice["rules_out"] else ""
    yield f"{subject}: {METHODS[advice['method']].title}, for {gain}.{caveat}"
    yield f"  {advice['flags']}"
