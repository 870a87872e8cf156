"""`simulate`'s result in words, for the terminal and for the report."""

from collections.abc import Iterator

from sglang_ep.cli.loads import describe_load
from sglang_ep.cli.terminal import Lines, Result, notes, table
from sglang_ep.simulator.advice import LEAST_GAIN
from sglang_ep.simulator.methods import METHODS

TITLES = (
    "Method",
    "Replicas",
    "Slots",
    "Balanced-\nness",
    "Crossings\na token",
    "Moves a\nrebalance",
    "Copies\na step",
    "Extra GB\na rank",
    "KV tokens\na rank",
    "MoE ms\n(est.)",
    "Over\nEPLB",
)
ADDITIONS = "Add these to your launch command, in place of any of the same name:"


def describe(result: Result) -> Lines:
    yield from (describe_load(result[name]) for name in ("load", "score") if result[name])
    layouts = result["layouts"]
    for layout in layouts:
        yield ""
        yield heading(layout)
        yield table(TITLES, cells(layout, result["batch_overlap"]))
    yield from assumptions(result)
    yield from notes(result)
    for layout in layouts:
        yield ""
        yield from verdict(layout, result)
        if flags := layout["advice"]["flags"]:
            yield ADDITIONS
            yield f"  {flags}"


def heading(layout: Result) -> str:
    ranks, tokens = layout["ranks"], layout["tokens_per_rank"]
    measured = ", with the server's measured costs" * bool(layout["measured_costs"])
    return (
        f"{ranks} ranks, {ranks // layout['nodes']} a node: {layout['phase']}, {tokens:,} tokens a rank in a step"
        + measured
    )


def cells(layout: Result, overlap: bool) -> list[tuple[str, ...]]:
    order = list(METHODS)
    rows = sorted(layout["sweep"], key=lambda row: (order.index(row["method"]), row["extra_gb_per_rank"]))
    return [
        (
            METHODS[row["method"]].title + " *" * (row == layout["advice"]["setting"]),
            str(row["redundant"]),
            f"{row['prefetch_slots']}{' shared' * (row['slot_memory'] == 'shared')}",
            f"{row['balancedness']:.3f}",
            "" if row["crossings_per_token"] is None else f"{row['crossings_per_token']:.2f}",
            f"{row['moves_per_rebalance']:,}",
            f"{row['copies_per_step']:,.0f}",
            f"{row['extra_gb_per_rank']:.2f}",
            {None: "?", False: "no room"}.get(row["fits"]) or f"{row['kv_tokens_per_rank']:,}",
            f"{row['estimated_ms_with_overlap' if overlap else 'estimated_ms_per_step']:,.1f}",
            f"{row['speed_up_over_eplb']:.3f}x",
        )
        for row in rows
    ]


def assumptions(result: Result) -> Iterator[str]:
    yield (
        "Times are estimates of all MoE layers in one step, with dispatch and combine, for "
        f"{result['model']['name']} on {result['gpu']}, with{'' if result['batch_overlap'] else 'out'} two-batch "
        f"overlap (--batch-overlap). SGLang's EPLB has {result['eplb_dispatch']} dispatch (--eplb-dispatch)."
    )
    yield (
        f"The MoE layers are taken to be {result['moe_share']:.0%} of a step (--moe-share), and weights and cache to "
        f"have {result['mem_fraction']:.0%} of a GPU (--mem-fraction), under DP attention. * marks the recommendation."
    )


def verdict(layout: Result, result: Result) -> Iterator[str]:
    advice, subject = layout["advice"], f"{layout['ranks']} ranks, {layout['phase']}"
    best, baseline = advice["setting"], advice["baseline"]
    if not advice["fits"]:
        weights = layout["sweep"][0]["memory_gb"]["weights"]
        yield f"{subject}: nothing fits. The weights take {weights:.0f} GB a rank, and leave too small a cache."
    elif not best:
        gain = f"an estimated {advice['estimated_speed_up']:.3f}x in MoE time over no balancing"
        yield f"{subject}: the best method gives {gain}, a gain of under {LEAST_GAIN - 1:.0%}: not worth it."
    else:
        yield f"{subject}: {_name(best)}.{f' It rules out {out}.' if (out := advice['rules_out']) else ''}"
        if baseline and best != baseline:
            yield from _gain(best, baseline, advice["within_error"] and result["model_error"])
        if (advice["overlap_forgone"] or 0) > 1 and not result["batch_overlap"]:
            yield (
                f"Two-batch overlap without moonep may be up to {advice['overlap_forgone']:.2f}x as fast in MoE time. "
                "If you run it, give --batch-overlap."
            )


def _gain(best: Result, baseline: Result, error: float | None) -> Iterator[str]:
    memory = f"{best['extra_gb_per_rank'] - baseline['extra_gb_per_rank']:+.1f} GB a rank"
    if baseline["kv_tokens_per_rank"]:
        memory = f"{best['kv_tokens_per_rank'] / baseline['kv_tokens_per_rank']:.2f}x the KV cache"
    yield (
        f"Against SGLang's EPLB at its best ({baseline['redundant']} replicas), an estimated "
        f"{best['speed_up_over_eplb']:.2f}x in MoE time and {best['end_to_end_over_eplb']:.2f}x end to end, "
        f"with {memory} and {best['moves_per_rebalance']:,} moves a rebalance, "
        f"where it makes {baseline['moves_per_rebalance']:,}."
    )
    if error:
        yield f"That difference in time is within the model's error of {error:.0%}."


def _name(row: Result) -> str:
    slots = f" and {row['prefetch_slots']} {row['slot_memory']} slot(s) a rank" if row["prefetch_slots"] else ""
    # With no replica, `balanced` has nothing to split.
    title = "incremental" if row["method"] == "balanced" and not row["redundant"] else METHODS[row["method"]].title
    return f"{title}, with {row['redundant']} replicas{slots}"
