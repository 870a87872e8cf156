"""`sglang-ep simulate`. `check` and `report` share its way of opening a load, and its words for a result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.table import Table

from sglang_ep.balancing.windows import PHASES, PREFILL
from sglang_ep.cli.compile import announcing_compilation
from sglang_ep.cli.terminal import CommandError, Lines, Result, progress, table
from sglang_ep.config import BALANCED, MOONEP
from sglang_ep.simulator.advice import LEAST_GAIN, MARGIN, OVERLAPPED_TIME, PLAIN_TIME
from sglang_ep.simulator.compare import compare
from sglang_ep.simulator.hardware import Hardware
from sglang_ep.simulator.inputs import Load
from sglang_ep.simulator.prompts import Prompts, open_prompts
from sglang_ep.simulator.serving import CACHE_AWARE
from sglang_ep.simulator.settings import METHODS, Setup
from sglang_ep.simulator.traffic import Traffic
from sglang_ep.simulator.whole_step import SGLANGS_METHODS, Contender, WholeStep, forecast_result

TITLES = (
    "Setting",
    "Repli-\ncas",
    "Bal-\nance",
    "Trans-\nfers",
    "Moves",
    "Extra\nGB",
    "KV\ntokens",
    "MoE ms\n(est.)",
    "Speed",
)
LEGEND = "* recommended. = SGLang's best. Memory is a rank's, and moves are those of experts in one rebalance interval."
TRANSFERS = "Transfers: the other ranks that a layer sends a token to, or with several nodes, the other nodes."
ADDITIONS = "Add these to your launch command, in place of any of the same name:"
MOST_NOTES, _WIDTH = 3, 100


def run(
    *,
    load: Path,
    score: Path | None,
    dense_layers: int | None,
    experts: int | None,
    step_tokens: int | None,
    max_steps: int | None,
    ranks: list[int] | None,
    prompts: str | None,
    everything: bool,
    **options: Any,
) -> Result:
    source = open_load(load, dense_layers, experts)
    other = open_load(score, dense_layers, experts) if score else None
    hardware = Hardware.choose(source, *map(options.pop, ("model", "gpu", "preset", "mem_fraction")))
    opened = open_prompts(prompts) if prompts else None
    if opened and not (hardware.gpu and hardware.known):
        raise CommandError("--prompts needs a GPU's times and the model's sizes: give --gpu and --model")
    setups = [Setup(hardware, count, scores_rule=everything, **options) for count in ranks or [hardware.usual_ranks()]]
    with simulating() as advance:
        traffic = Traffic(source, other, step_tokens, max_steps)
        result = compare(traffic, setups, advance)
        result["whole_step"] = opened and _whole_step(result, opened, hardware, traffic, options["rebalance_interval"])
    result["notes"] = [*source.notes, *(other.notes if other else ()), *result["notes"]]
    return {"load": source.summary(), "score": other and other.summary(), "all": everything, **result}


def _whole_step(result: Result, prompts: Prompts, hardware: Hardware, traffic: Traffic, interval: int) -> Result:
    """With no launch to go by, the first comparison is with SGLang's defaults, which have no EPLB."""
    phases = []
    for layout in result["layouts"]:
        advice, ranks, unbalanced = layout["advice"], layout["ranks"], layout["sweep"][0]
        rows = unbalanced, advice["baseline"] or unbalanced, advice["setting"] or unbalanced
        for phase in (phase for phase in PHASES if phase in layout["phase"] and advice["fits"]):
            methods = SGLANGS_METHODS[phase][0], "", BALANCED
            sides = (
                Contender.of(*own, layout, bool(result["batch_overlap"]), interval)
                for own in zip(methods, rows, strict=True)
            )
            server = WholeStep(hardware, phase, ranks, layout["nodes"], ranks, traffic.tokens_a_rank[phase])
            phases.append(server.compare(prompts, *sides))
    return forecast_result(prompts, hardware, "SGLang's default", True, phases)


@contextmanager
def simulating() -> Iterator[Callable[..., None]]:
    """Show progress. Yields a function that takes each further part of 1 that is done."""
    with progress("Simulating", 1) as advance, announcing_compilation(helped=True):
        yield advance


def open_load(path: Path, dense_layers: int | None, experts: int | None) -> Load:
    with progress(f"Reading {path}"):
        return Load.open(path, dense_layers, experts)


def describe_load(summary: dict) -> str:
    steps = f"{summary['steps']:,} steps" if summary["steps"] > 1 else "totals"
    layers = f"{summary['moe_layers']} MoE layers of {summary['layers']}"
    return f"{summary['path']}: {steps}, {layers}, {summary['experts']} experts, {summary['routes']:,} routes"


def describe(result: Result) -> Lines:
    layouts, everything = result["layouts"], result["all"]
    for layout in layouts:
        choice, *reasons = verdict(layout, result)
        yield choice
        if flags := layout["advice"]["flags"]:
            yield ADDITIONS
            yield f"  {flags}"
        yield from reasons
        yield ""
    if result["whole_step"]:
        yield from whole_step_lines(result["whole_step"])
        yield ""
    for layout in layouts:
        yield heading(layout)
        yield settings_table(layout, result["batch_overlap"], everything)
    yield from (LEGEND, TRANSFERS)
    if everything:
        yield from (describe_load(result[name]) for name in ("load", "score") if result[name])
    yield from some_notes([*result["notes"], *assumptions(result)], everything)


def forecast_lines(forecast: Result, everything: bool) -> Lines:
    """Describe `simulate`'s result for a launch that `check` was given."""
    for layout in forecast["layouts"]:
        yield ""
        yield from verdict(layout, forecast)
        best, present = layout["advice"]["setting"], layout["advice"]["present"]
        if best and best != present and layout["advice"]["present_is_as_good"]:
            yield f"The launch as given ({in_full(present)}) is within 1% of that, in time and in memory."
        yield settings_table(layout, forecast["batch_overlap"], everything)
    yield from (f"< your launch. {LEGEND}", TRANSFERS)
    if len(forecast["layouts"]) > 1:
        yield "The load may be of either phase. The edit is for prefill."
    yield ""


def whole_step_lines(result: Result) -> Lines:
    """Describe a forecast of tokens a second."""
    yield f"Throughput with a queue, as estimated for {result['model']} on {result['gpu']}, on {result['prompts']}:"
    for each in result["phases"]:
        speeds, methods, caches = (
            each[key] for key in ("tokens_per_second", "load_balance_method", "kv_tokens_per_rank")
        )
        best = "a cache-aware router" if methods["best"] == CACHE_AWARE else methods["best"]
        kind = "prompt" if each["phase"] == PREFILL else "output"
        yield (
            f"  {each['ranks']} ranks, {each['phase']}: {speeds['ours']:,.0f} {kind} tokens a second, with "
            f"--load-balance-method {methods['ours']}. That is {each['over_launch']:.2f}x {result['launch']} "
            f"({methods['launch']}), and {each['over_best']:.2f}x SGLang's best ({best})."
        )
        if caches["launch"] and caches["best"] and len(set(caches.values())) > 1:
            launch, other = (caches["ours"] / caches[side] for side in ("launch", "best"))
            yield f"    Its KV cache is {launch:.2f}x that of {result['launch']}, and {other:.2f}x that of the best."
        if (caches["ours"] or 0) < (longest := result["longest_prompt"]):
            yield (
                f"    The longest prompt, of {longest:,} tokens, does not fit in a rank's KV cache. Raise "
                "--mem-fraction-static, or use fewer replicas."
            )
        if stall := each["launch_stall_seconds_an_hour"]:
            yield f"    Under {result['launch']}, SGLang's EPLB stops serving for about {stall:,.0f} seconds an hour."
    if not result["counts_experts"]:
        yield "  Every side's experts are taken to be evenly loaded. --load adds what their balancing gains."


def some_notes(notes: list[str], everything: bool) -> Iterator[str]:
    """notes: the weightiest first."""
    yield from (f"Note: {note}" for note in (notes if everything else notes[:MOST_NOTES]))
    if not everything and (more := len(notes) - MOST_NOTES) > 0:
        yield f"--all shows {more} more, and every setting that was tried."


def heading(layout: Result) -> str:
    ranks, tokens = layout["ranks"], layout["tokens_per_rank"]
    measured = ", with the server's measured costs" * bool(layout["measured_costs"])
    return (
        f"{ranks} ranks, {ranks // layout['nodes']} a node: {layout['phase']}, {tokens:,} tokens a rank in a step"
        + measured
    )


def frontier(layout: Result, plain: bool) -> list[Result]:
    """Return one side's candidates that are faster than all of its others with no more memory, by rising memory."""
    own = [row for row in layout["sweep"] if row["plain"] == plain and row["candidate"] and row["fits"] is not False]
    kept: list[Result] = []
    for row in sorted(own, key=lambda row: (row["extra_gb_per_rank"], -row["speed_up_over_eplb"])):
        if not kept or row["speed_up_over_eplb"] > kept[-1]["speed_up_over_eplb"]:
            kept.append(row)
    return kept


def settings_table(layout: Result, overlap: bool | None, everything: bool) -> Table:
    rows = cells(layout, overlap, everything)
    columns = list(zip(TITLES, *rows, strict=True))[1:]
    figures = sum(2 + max(len(line) for cell in column for line in cell.split("\n")) for column in columns)
    return table(TITLES, rows, widest=_WIDTH - figures - 2)


def cells(layout: Result, overlap: bool | None, everything: bool) -> list[tuple[str, ...]]:
    advice = layout["advice"]
    marks = (" *", advice["setting"]), (" =", advice["baseline"]), (" <", advice["present"])
    shown = [*frontier(layout, True), *frontier(layout, False), *(row for _, row in marks)]
    rows = [row for row in layout["sweep"] if everything or row in shown]
    return [
        (
            name_of(row) + "".join(mark for mark, marked in marks if row == marked),
            str(row["redundant"]),
            f"{row['balancedness']:.3f}",
            "" if row["crossings_per_token"] is None else f"{row['crossings_per_token']:.2f}",
            f"{row['moves_per_rebalance']:,}",
            f"{row['extra_gb_per_rank']:.2f}",
            {None: "?", False: "no room"}.get(row["fits"]) or f"{row['kv_tokens_per_rank']:,}",
            f"{row[OVERLAPPED_TIME if overlap else PLAIN_TIME]:,.1f}",
            f"{row['speed_up_over_eplb']:.3f}x",
        )
        for row in sorted(rows, key=lambda row: (not row["plain"], row["extra_gb_per_rank"]))
    ]


def assumptions(result: Result) -> Iterator[str]:
    yield (
        "Times are estimates of all MoE layers in one step, with dispatch and combine, "
        f"with{'' if result['batch_overlap'] else 'out'} two-batch overlap (--batch-overlap)."
    )
    yield f"Weights and cache are taken to have {result['mem_fraction']:.0%} of a GPU (--mem-fraction)."


def verdict(layout: Result, result: Result) -> Iterator[str]:
    """Say what to run, and then what it gains and costs."""
    advice, subject = layout["advice"], f"{layout['ranks']} ranks, {layout['phase']}"
    best, baseline = advice["setting"], advice["baseline"]
    if not advice["fits"]:
        weights = layout["sweep"][0]["memory_gb"]["weights"]
        yield f"{subject}: nothing fits. The weights take {weights:.0f} GB a rank, and leave too small a cache."
        return
    if not best:
        gain = f"an estimated {advice['estimated_speed_up']:.3f}x in MoE time over no balancing"
        yield f"{subject}: the best method gives {gain}, a gain of under {LEAST_GAIN - 1:.0%}: not worth it."
    elif best == baseline:
        yield f"{subject}: plain SGLang is as good as anything of ours. Run {in_full(best)}."
        yield f"Gain: {best['estimated_speed_up']:.2f}x in MoE time over no balancing, {_basis(result)}."
        if advice["present"] and advice["present"] != best:
            yield f"That is {_gain_over(best, advice['present'])} your launch ({in_full(advice['present'])})."
    else:
        yield f"{subject}: run {in_full(best)}."
        yield from _gain_and_cost(advice, result) if baseline else ["No setting of plain SGLang's fits."]
    if (advice["moonep_forgone"] or 0) > MARGIN:
        yield (
            f"If you cannot run two-batch overlap, moonep may be {advice['moonep_forgone']:.2f}x as fast as this: "
            "give --no-batch-overlap."
        )
    if (advice.get("overlap_forgone") or 0) > MARGIN and not result["batch_overlap"]:
        yield f"Two-batch overlap without moonep may be up to {advice['overlap_forgone']:.2f}x as fast in MoE time."


def _gain_and_cost(advice: Result, result: Result) -> Iterator[str]:
    """Compare with the user's own launch first, if that is known, and with SGLang's best second."""
    best, baseline, present = advice["setting"], advice["baseline"], advice["present"]
    limited = f" with {result['eplb_dispatch']} dispatch" * bool(result["eplb_dispatch"])
    others = {"your launch": present} if present and present != best else {}
    others[f"SGLang's best{limited}"] = baseline
    gains = "; ".join(f"{_gain_over(best, row)} {name} ({in_full(row)})" for name, row in others.items())
    doubt = f" That is within the model's error of {result['model_error']:.0%}." if advice["within_error"] else ""
    yield f"Gain: {gains}, {_basis(result)}." + (
        " So for the experts, plain SGLang is as good." if advice["plain_is_as_good"] else doubt
    )
    memory = "; ".join(_memory_over(best, row, name) for name, row in others.items())
    moves = f"{best['moves_per_rebalance']:,} experts, and SGLang's {baseline['moves_per_rebalance']:,}"
    ruled_out = f" It rules out {advice['rules_out']}." if advice["rules_out"] else ""
    yield f"Cost: {memory}. A rebalance moves {moves}.{ruled_out}"


def _gain_over(row: Result, other: Result) -> str:
    moe, whole = (row[key] / other[key] for key in ("speed_up_over_eplb", "end_to_end_over_eplb"))
    return f"{moe:.2f}x in MoE time and {whole:.2f}x in a whole step, over"


def _memory_over(row: Result, other: Result, name: str) -> str:
    more = f"{row['extra_gb_per_rank'] - other['extra_gb_per_rank']:+z.1f} GB a rank over {name}"
    cache = other["kv_tokens_per_rank"]
    return f"{more}, which leaves {row['kv_tokens_per_rank'] / cache:.2f}x the KV cache" if cache else more


def _basis(result: Result) -> str:
    traffic = "traffic that was not fitted" if result["held_out"] else "the very traffic that was fitted"
    return f"as estimated for {result['model']['name']} on {result['gpu']}, on {traffic}"


def name_of(row: Result) -> str:
    method, dispatch = row["method"], row["dispatch"]
    if dispatch == MOONEP:
        slots = f"moonep {row['prefetch_slots']}{' shared' * (row['slot_memory'] == 'shared')}"
        parts = [*{"eplb": ["EPLB"], MOONEP: []}.get(method, ["incremental"]), slots]
    elif method == "eplb":
        parts = [f"EPLB {'hierarchical' if row['hierarchical'] else 'flat'}", *[dispatch] * bool(row["redundant"])]
    elif METHODS[method].placement == "incremental":
        parts = ["incremental", *[dispatch] * bool(row["redundant"] or row["waterfill"] or row["cuts_crossings"])]
    elif method == "none":
        parts = ["No EPLB"] if row["plain"] else ["No EPLB", dispatch]
    else:
        parts = ["MoonEP's rule"]
    return ", ".join(parts + ["Waterfill"] * row["waterfill"])


def in_full(row: Result) -> str:
    return f"{name_of(row)}, with {row['redundant']} replicas"
