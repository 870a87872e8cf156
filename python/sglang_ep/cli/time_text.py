"""A server's times, costs and trial in words, for `status` and `trial`."""

from collections.abc import Iterator

from rich.table import Table

from sglang_ep.balancing.windows import PHASES
from sglang_ep.cli.terminal import Result, table
from sglang_ep.config import BASELINE, ON

PART_TITLES = {"compute": "Compute", "waiting": "Waiting for the busiest rank", "links": "Links", "other": "Not MoE"}
CLIENT_TITLES = {
    "prefill_tokens_per_second": "Prompt tokens a second, while there is a queue",
    "decode_tokens_per_second": "Output tokens a second, with no drafts",
    "first_token_mean_ms": "Time to first token, mean, ms",
    "first_token_p99_ms": "Time to first token, p99, ms",
    "between_tokens_mean_ms": "Time between tokens, mean, ms",
    "between_tokens_p99_ms": "Time between tokens, p99, ms",
}
CLIENT_COLUMNS = "What clients saw (95% interval)", "Baseline", "sglang-ep", "Ratio"


def baseline_of(options: Result) -> str:
    dispatch = options.get("ep_baseline_dispatch") or options["ep_dispatch_algorithm"]
    dispatch = f"{dispatch} dispatch" if dispatch else "plain dispatch"
    experts = f"the launch's own placement with {dispatch}, since it has no EPLB"
    if options["enable_eplb"]:
        experts = (
            f"SGLang's EPLB, with {options.get('ep_baseline_algorithm', options['eplb_algorithm'])} and {dispatch}"
        )
    experts += ", and SGLang's Waterfill" * bool(options.get("ep_baseline_waterfill"))
    if not (method := options.get("ep_baseline_load_balance_method")):
        return experts
    return f"{experts}; it cuts no batch, and chooses ranks by {'the default method' if method == 'auto' else method}"


def time_table(title: str, rows: dict[str, Result | None]) -> Table:
    cells = (
        (name, f"{parts['step_ms']:,.1f}", *(f"{share:.1%}" for share in (1 - parts["other"], *_moe(parts))))
        for name, parts in rows.items()
        if parts
    )
    return table((title, "A step, ms", "MoE layers", *list(PART_TITLES.values())[:-1]), cells)


def _moe(parts: Result) -> list[float]:
    return [parts[part] for part in PART_TITLES if part != "other"]


def slow_ranks(costs: Result) -> list[int]:
    return [rank for rank, slowness in enumerate(costs["slowness"]) if slowness > 1]


def describe_costs(costs: Result, options: Result) -> Iterator[str]:
    known = [
        f"computing a route (a token in one expert) takes {us:g} us in {phase}"
        for phase in PHASES
        if (us := costs[f"{phase}_route_us"])
    ]
    others = {"crossing": "sending a token to another rank or node", "move": "moving an expert"}
    known += [f"{what} as long as {costs[name]:g} routes" for name, what in others.items() if costs[name]]
    yield f"Measured costs: {'; '.join(known) or 'none is sure yet'}"
    eased = " It is given fewer routes where that can be done." * (options.get("ep_rank_speeds") == "measured")
    for rank in slow_ranks(costs):
        yield f"Warning: rank {rank} is slow. It takes {costs['slowness'][rank]:.2f}x a typical rank's time.{eased}"


def in_short(found: Result | None) -> str:
    return f"{found['low']:.2f}-{found['high']:.2f}x" if found and found["speed_up"] else ""


def client_rows(clients: Result) -> list[tuple[str, ...]]:
    def cell(found: Result, form: str) -> str:
        return "{} ({} to {})".format(*(format(found[end], form) for end in ("value", "low", "high")))

    return [
        (title, cell(row[BASELINE], ",.1f"), cell(row[ON], ",.1f"), cell(row["ratio"], ".3f"))
        for name, title in CLIENT_TITLES.items()
        if (row := clients.get(name))
    ]


def verdicts(trial: Result) -> Iterator[str]:
    """Say what a trial has found in each phase that it has measured, and over both if there are two."""
    phases = [phase for phase in PHASES if trial[phase]["seconds"]]
    for name in phases + ["overall"] * (len(phases) > 1 and "overall" in trial):
        if (found := trial[name])["speed_up"]:
            doubt = "cannot tell yet which is faster. " * (found["low"] <= 1 <= found["high"])
            yield (
                f"{name.capitalize()}: {doubt}sglang-ep does the same work {found['speed_up']:.3f}x as fast as the "
                f"baseline (95% interval {found['low']:.3f} to {found['high']:.3f})."
            )
        elif name in PHASES:
            yield f"{name.capitalize()}: cannot tell yet, from {found['steps']:,} steps."
