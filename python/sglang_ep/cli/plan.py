"""`sglang-ep plan`"""

import json
import shlex
from pathlib import Path

import numpy as np

from sglang_ep.cli.compile import announcing_compilation
from sglang_ep.cli.simulate import TRANSFERS, describe_load, open_load
from sglang_ep.cli.terminal import CommandError, Lines, Result, notes, progress, table
from sglang_ep.config import BALANCED
from sglang_ep.formats.faults import naming
from sglang_ep.formats.placement import checked_placement, in_order
from sglang_ep.formats.writing import PLACEMENT_SUFFIXES, check_output, write_placement
from sglang_ep.planning.loads import arrivals
from sglang_ep.simulator.crossings import STATIC
from sglang_ep.simulator.hardware import Hardware
from sglang_ep.simulator.planned import Score, plan_load, plans_crossings, sent_under
from sglang_ep.simulator.settings import Setting, Setup
from sglang_ep.simulator.tokens import guess_note, has_tokens


def run(
    *,
    load: Path,
    ranks: int,
    redundant: int | None,
    nodes: int,
    groups: int | None,
    model: str | None,
    crossing_cost: float | None,
    shared: bool,
    current: Path | None,
    max_moves: int | None,
    engine: str,
    dense_layers: int | None,
    experts: int | None,
    output: Path | None,
) -> Result:
    if max_moves is not None and current is None:
        raise CommandError("--max-moves needs --from, the placement that moves are counted from")
    if output:
        check_output(output, PLACEMENT_SUFFIXES[engine], (load,))
    source = open_load(load, dense_layers, experts)
    hardware = Hardware.choose(source, model, None, None, 1)
    shape, is_moe = hardware.model, hardware.is_moe(source)
    given = source.placement(current, ranks, redundant, is_moe) if current else None
    start = given.rows if given else None
    redundant = (redundant or 0) if start is None else start.shape[1] - source.experts
    source.check_layout(ranks, redundant, nodes, groups)

    # The other engines choose among replicas with no regard to a token's other routes.
    crossing_cost = crossing_cost if engine == "sglang" else crossing_cost or 0
    setup = Setup(hardware, ranks, ranks // nodes, groups, crossing_cost=crossing_cost)
    deployment = setup.deployment(Setting("balanced", redundant, hierarchical=bool(groups), waterfill=shared), None)
    by_time = plans_crossings(source, shape, deployment)
    steps, slots = source.trace.steps, source.experts + redundant
    with progress("Planning"), announcing_compilation():
        try:
            placement = plan_load(source, shape, deployment, redundant=redundant, current=start, max_moves=max_moves)
        except ValueError as error:
            raise CommandError(f"{current or load}: {error}") from error
        if start is None:
            # With no plan, a server has no redundant slots either, unless the experts do not divide without them.
            plain = slots if source.experts % ranks else source.experts
            before, start = (in_order(len(placement), source.experts, width) for width in (plain, slots))
        else:
            before = start
        scores = [Score.of(steps, rows, ranks).balancedness for rows in (before, placement)]
        sides = (before, STATIC, False), (placement, BALANCED if by_time else STATIC, shared)
        sent = sent_under(source, shape, deployment, *sides)

    rows, remarks = placement, [*source.notes, *(given.notes if given else ())]
    # The other engines need a row for the MTP layer if they run it. SGLang takes none.
    if given and given.draft is not None and engine != "sglang":
        with naming(f"{current}, in its row for MTP"):
            rows, is_moe = np.vstack((rows, checked_placement(given.draft, source.experts))), np.append(is_moe, True)
        remarks = [*source.notes, f"{current}: its layer {len(placement)} is taken as that of MTP, and kept as it is."]
    if output:
        write_placement(output, rows, engine, ranks, is_moe)
    if missed := int(is_moe[: len(placement)].sum() - source.is_moe.sum()):
        remarks.append(f"{missed} of {shape.name}'s MoE layers have no counts in {load}, so their experts do not move.")
    if not source.trace.numbered and source.is_moe[0] and engine != "vllm-ascend":
        remarks.append(
            f"The first row of {load} was taken for layer 0. If dense layers come first, give --dense-layers."
        )
    remarks += guess_note(source, shape)
    if by_time:
        remarks.append(
            "It is planned for the busiest rank and link together. The balancedness is before the balancer's choices."
        )
    basis = "step by step" if len(steps) > 1 else "on totals, which look more even than their steps were, and"
    remarks.append(f"Scored {basis} on the load that it was fitted on; `sglang-ep simulate` scores on other traffic.")
    return {
        "load": source.summary(),
        "ranks": ranks,
        "redundant": redundant,
        "from": current and str(current),
        "balancedness_before": scores[0],
        "balancedness_after": scores[1],
        "crossings_before": sent[0].crossings,
        "crossings_after": sent[1].crossings,
        "crossings_guessed": not has_tokens(source),
        "moves": int(arrivals(start, placement, ranks).sum()),
        "slots": slots * int(source.is_moe.sum()),
        "format": engine,
        "output": output and str(output),
        "flags": output and _flags(engine, output.absolute(), ranks, redundant, nodes, by_time, shared),
        "notes": remarks,
    }


def _flags(engine: str, output: Path, ranks: int, redundant: int, nodes: int, by_time: bool, shared: bool) -> str:
    if engine == "vllm-ascend":
        config = {"eplb_config": {"expert_map_path": str(output)}}
        return shlex.join(["--enable-expert-parallel", "--additional-config", json.dumps(config)])
    if engine == "tensorrt-llm":
        return f"--ep_size {ranks}, and in its YAML options moe_config: {{load_balancer: {json.dumps(str(output))}}}"
    layout = f"--tp-size {ranks} --ep-size {ranks}" + (f" --nnodes {nodes}" if nodes > 1 else "")
    placed = f"--ep-num-redundant-experts {redundant} --init-expert-location {shlex.quote(str(output))}"
    dispatch = f" --ep-dispatch-algorithm {BALANCED}" * bool((by_time and redundant) or shared)
    return f"{layout} {placed}{dispatch}{' --enable-waterfill' * shared}"


def describe(result: Result) -> Lines:
    yield describe_load(result["load"])
    before, after = (
        (f"{result[f'balancedness_{when}']:.3f}", f"{result[f'crossings_{when}']:.2f}") for when in ("before", "after")
    )
    rows = (
        (f"Before ({result['from'] or 'the experts in order'})", *before, ""),
        ("After", *after, f"{result['moves']:,} of {result['slots']:,} slots"),
    )
    layout = f"{result['ranks']} ranks, {result['redundant']} redundant"
    yield table((layout, "Balancedness", "Transfers a token", "Moves"), rows)
    yield TRANSFERS
    yield from notes(result)
    if result["output"]:
        yield f"Wrote {result['output']}. Add to {result['format']}'s launch flags, in place of any of these names:"
        yield f"  {result['flags']}"
    else:
        yield "Nothing was written: give -o FILE."
