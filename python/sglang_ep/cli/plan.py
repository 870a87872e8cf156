"""`sglang-ep plan`"""

import json
import shlex
from pathlib import Path
from statistics import fmean

from sglang_ep.cli.loads import describe_load, open_load
from sglang_ep.cli.terminal import CommandError, Lines, Result, announcing_compilation, notes, progress, table
from sglang_ep.config import BALANCED
from sglang_ep.formats.placement import in_order
from sglang_ep.formats.writing import PLACEMENT_SUFFIXES, check_output, write_placement
from sglang_ep.planning.dispatch.route_tokens import checked_crossing_cost
from sglang_ep.planning.metrics import arrivals
from sglang_ep.simulator.crossings import STATIC
from sglang_ep.simulator.hardware import Hardware
from sglang_ep.simulator.planned import plan_load, plans_crossings, sample_layers, sent_under
from sglang_ep.simulator.scoring import Score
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
    given = source.placement(current, ranks, redundant) if current else None
    start = given.rows if given else None
    redundant = (redundant or 0) if start is None else start.shape[1] - source.experts
    source.check_layout(ranks, redundant, nodes, groups)

    hardware = Hardware.choose(source, model, None, None, 1)
    shape, cost = hardware.model, checked_crossing_cost(hardware.crossing_cost(crossing_cost, nodes), nodes)
    # The other engines choose among replicas with no regard to a token's other routes.
    cost *= engine == "sglang" or crossing_cost is not None
    by_time = bool(cost) and plans_crossings(source, shape, nodes)
    steps, slots = source.trace.steps, source.experts + redundant
    with progress("Planning"), announcing_compilation():
        try:
            layout = {"ranks": ranks, "redundant": redundant, "nodes": nodes, "groups": groups, "shared": shared}
            placement = plan_load(source, shape, cost, **layout, current=start, max_moves=max_moves)
        except ValueError as error:
            raise CommandError(f"{current or load}: {error}") from error
        if start is None:
            # With no plan, a server has no redundant slots either, unless the experts do not divide without them.
            plain = slots if source.experts % ranks else source.experts
            before, start = (in_order(len(placement), source.experts, width) for width in (plain, slots))
        else:
            before = start
        scores = [Score.of(steps, rows, ranks).balancedness for rows in (before, placement)]
        tokens = sample_layers(source, shape)
        sent = sent_under(tokens, before, ranks, nodes, STATIC)
        sent_after = sent_under(tokens, placement, ranks, nodes, BALANCED if by_time else STATIC, cost, shared)
    if output:
        write_placement(output, placement, engine, ranks, source.is_moe)

    remarks = [*source.notes, *(given.notes if given else ())]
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
        "crossings_before": fmean(each.crossings for each in sent),
        "crossings_after": fmean(each.crossings for each in sent_after),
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
        config = {"expert_map_path": str(output)}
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
    yield table((layout, "Balancedness", "Crossings a token", "Moves"), rows)
    yield from notes(result)
    if result["output"]:
        yield f"Wrote {result['output']}. Add to {result['format']}'s launch flags, in place of any of these names:"
        yield f"  {result['flags']}"
    else:
        yield "Nothing was written: give -o FILE."
