"""A server's times, costs and trial in words, for `status` and `trial`."""

from collections.abc import Iterator

from rich.table import Table

from sglang_ep.balancing.windows import PHASES
from sglang_ep.cli.terminal import Result, table

PART_TITLES = {"compute": "Compute", "waiting": "Waiting for the busiest rank", "links": "Links", "other": "Not MoE"}


def baseline_of(options: Result) -> str:
    dispatch = options.get("ep_baseline_dispatch") or options["ep_dispatch_algorithm"]
    dispatch = f"{dispatch} dispatch" if dispatch else "plain dispatch"
    if not options["enable_eplb"]:
        return f"the launch's own placement with {dispatch}, since it has no EPLB"
    return f"SGLang's EPLB, with {options.get('ep_baseline_algorithm', options['eplb_algorithm'])} and {dispatch}"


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
    known = [f"a route in {phase} {us:g} us" for phase in PHASES if (us := costs[f"{phase}_route_us"])]
    known += [f"a {name} {costs[name]:g} routes" for name in ("crossing", "move") if costs[name]]
    yield f"Measured costs: {', '.join(known) or 'none is sure yet'}"
    eased = " It is given fewer routes where that can be done." * (options.get("ep_rank_speeds") == "measured")
    for rank in slow_ranks(costs):
        yield f"Warning: rank {rank} is slow. It takes {costs['slowness'][rank]:.2f}x a typical rank's time.{eased}"


def in_short(found: Result | None) -> str:
    return f"{found['low']:.2f}-{found['high']:.2f}x" if found and found["speed_up"] else ""


def verdicts(trial: Result) -> Iterator[str]:
    """Say what a trial has found, in each phase that it has measured."""
    for phase in PHASES:
        found = trial[phase]
        if found["speed_up"]:
            figure = (
                f"{found['speed_up']:.3f}x as fast as the baseline (95% interval {found['low']:.3f} to "
                f"{found['high']:.3f}, from {found['steps']:,} steps)"
            )
            doubt = found["low"] <= 1 <= found["high"]
            yield f"{phase.capitalize()}: {'cannot tell yet which is faster. ' * doubt}A whole step is {figure}."
        elif found["seconds"]:
            yield f"{phase.capitalize()}: cannot tell yet, from {found['steps']:,} steps of like size."
