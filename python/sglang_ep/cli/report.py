"""`sglang-ep report`"""

from pathlib import Path
from typing import Any

import numpy as np

from sglang_ep.balancing.windows import PREFILL
from sglang_ep.cli import pages, simulate
from sglang_ep.cli.pages import over_mean
from sglang_ep.cli.simulate import describe_load, open_load, simulating
from sglang_ep.cli.terminal import CommandError, Lines, Result, notes, progress
from sglang_ep.config import BALANCED, MOONEP
from sglang_ep.formats.placement import in_order
from sglang_ep.formats.writing import check_output
from sglang_ep.simulator.compare import compare
from sglang_ep.simulator.crossings import DYNAMIC, STATIC, Sent
from sglang_ep.simulator.errors import InputError
from sglang_ep.simulator.hardware import Hardware
from sglang_ep.simulator.inputs import TOKENS_A_RANK, Load
from sglang_ep.simulator.planned import Score, placement_of, plan_load, sent_under
from sglang_ep.simulator.settings import Setting, Setup
from sglang_ep.simulator.tokens import guess_note, has_tokens
from sglang_ep.simulator.traffic import Traffic

_WORST = 8
# The dispatch that a setting's traffic is drawn under. Any other chooses replicas with no regard to tokens.
_DRAWN_AS = {STATIC: STATIC, BALANCED: BALANCED, MOONEP: BALANCED}


def run(
    *,
    load: Path,
    score: Path | None,
    placement: Path | None,
    ranks: int | None,
    redundant: int | None,
    current: Path | None,
    step_tokens: int | None,
    dense_layers: int | None,
    experts: int | None,
    model: str | None,
    gpu: str | None,
    mem_fraction: float,
    output: Path,
    **options: Any,
) -> Result:
    check_output(output, inputs=(load, score, placement, current))
    source = open_load(load, dense_layers, experts)
    other = open_load(score, dense_layers, experts) if score else None
    traffic = Traffic(source, other, step_tokens) if other else None
    remarks = source.notes + (other.notes if other else [])
    hardware = Hardware.choose(source, model, gpu, None, mem_fraction)
    shape, is_moe = hardware.model, hardware.is_moe(source)
    given = [source.placement(path, None, None, is_moe) for path in (placement, current) if path]
    remarks += [note for each in given for note in each.notes]
    if not (ranks := ranks or next((each.ranks for each in given if each.ranks), None)):
        if given:
            raise CommandError(f"{placement or current} does not say how many ranks it is for: give --ranks")
        ranks = hardware.usual_ranks()
        if not (hardware.recorded or hardware.launch):
            remarks.append(f"No file says how many ranks there are, so {ranks} were assumed (--ranks).")
    source.check_size(ranks, None)
    before = source.placement(current, ranks, None if placement else redundant, is_moe).rows if current else None
    after = source.placement(placement, ranks, redundant, is_moe).rows if placement else None
    if before is not None and not placement:
        redundant = before.shape[1] - source.experts
    if redundant is not None:
        source.check_layout(ranks, redundant)
    setup = Setup(hardware, ranks, redundant=None if placement else redundant, **options)
    steps = source.steps((step_tokens or TOKENS_A_RANK[setup.phase or PREFILL]) * ranks)

    with simulating() as advance:
        try:
            comparison = compare(traffic or Traffic(source, None, step_tokens), [setup], advance)
        except InputError as error:
            comparison = None
            remarks.append(f"There is no comparison with SGLang's EPLB. {error}.")
        layout = comparison["layouts"][0] if comparison else {}
        row = layout["advice"]["setting"] if layout and not placement else None
        setting = Setting.of_row(row) if row else Setting("balanced", redundant or -source.experts % ranks)
        deployment = setup.deployment(setting, layout.get("phase"))
        if after is None and before is not None and setting.placement == "incremental":
            after = plan_load(source, shape, deployment, redundant=setting.redundant, current=before)
        elif after is None:
            after = placement_of(setting, source, shape, deployment)
    if before is None:
        before = in_order(len(after), source.experts, source.experts + -source.experts % ranks)
    if not placement:
        remarks.append("The pictures' placement was planned on this same load, which flatters it.")
    if setting.slots:
        remarks.append("The pictures leave out moonep's prefetch slots, whose experts change every few steps.")
    if len(steps) == 1:
        remarks.append("The load has only totals, which look more even than their steps were.")

    with progress("Drawing"):
        scores = [Score.of(steps, rows, ranks) for rows in (before, after)]
        dispatch = _DRAWN_AS.get(setting.dispatch, DYNAMIC)
        sent = sent_under(source, shape, deployment, (before, STATIC, False), (after, dispatch, setting.waterfill))
        remarks += guess_note(source, hardware.model)
        result = {
            "load": source.summary(),
            "ranks": ranks,
            "redundant": after.shape[1] - source.experts,
            "from": current and str(current),
            "placement": placement and str(placement),
            "setting": row and simulate.name_of(row),
            "dispatch": dispatch,
            "balancedness_before": scores[0].balancedness,
            "balancedness_after": scores[1].balancedness,
            "nodes": setup.nodes,
            "crossings_before": sent[0].crossings,
            "crossings_after": sent[1].crossings,
            "crossings_guessed": not has_tokens(source),
            **_worst(source, after, *scores),
            "comparison": comparison,
            "output": str(output),
            "notes": remarks,
        }
        _write_page(output, result, source.totals, after, scores, sent)
    return result


def _write_page(
    path: Path, result: Result, totals: np.ndarray, placement: np.ndarray, scores: list[Score], sent: list[Sent]
) -> None:
    """totals: [layers, experts]. placement: [layers, slots], the one after. scores, sent: before, and after."""
    by_expert, replicas = over_mean(totals), np.stack([np.bincount(row) for row in placement])
    maps = {
        "ranks": {"Before": over_mean(scores[0].by_rank), "After": over_mean(scores[1].by_rank)},
        "experts": {"Before: each expert": by_expert, "After: each of its replicas": by_expert / replicas},
    }
    shown = {"result": result, "maps": maps, "scores": scores, "sent": sent}
    pages.write_html(path, "report.html.jinja", text=simulate, draw=pages, **shown)


def _worst(source: Load, placement: np.ndarray, before: Score, after: Score) -> Result:
    layers = np.flatnonzero(source.is_moe)
    labels = source.trace.labels or [str(layer) for layer in range(len(source.totals))]

    def row(layer: int, **values: float) -> Result:
        return {"layer": int(layer), "label": labels[layer], **values}

    def highest(values: np.ndarray) -> list[tuple[int, int]]:
        order = np.argsort(-values[layers], axis=None, kind="stable")[:_WORST]
        return [(layers[index // values.shape[1]], int(index % values.shape[1])) for index in order]

    by_layer = before.along("layer"), after.along("layer")
    by_rank = over_mean(before.by_rank), over_mean(after.by_rank)
    by_expert = over_mean(source.totals)
    return {
        "worst_layers": [
            row(layer, before=by_layer[0][layer], after=by_layer[1][layer])
            for layer in layers[np.argsort(by_layer[0][layers], kind="stable")[:_WORST]]
        ],
        "worst_ranks": [
            row(layer, rank=rank, before=by_rank[0][layer, rank], after=by_rank[1][layer, rank])
            for layer, rank in highest(by_rank[0])
        ],
        "worst_experts": [
            row(layer, expert=expert, load=by_expert[layer, expert], replicas=int((placement[layer] == expert).sum()))
            for layer, expert in highest(by_expert)
        ],
    }


def describe(result: Result) -> Lines:
    for layout in result["comparison"]["layouts"] if result["comparison"] else ():
        yield from simulate.verdict(layout, result["comparison"])
    yield describe_load(result["load"])
    before, after = result["balancedness_before"], result["balancedness_after"]
    start = result["from"] or "the experts in order"
    yield f"Balancedness of this load on {result['ranks']} ranks: {before:.3f} before ({start}), {after:.3f} after"
    before, after = result["crossings_before"], result["crossings_after"]
    ends = "nodes" if result["nodes"] > 1 else "ranks"
    yield f"A token's transfers between {ends} in a layer: {before:.2f} before, {after:.2f} after"
    yield from notes(result)
    yield f"Wrote {result['output']}"
