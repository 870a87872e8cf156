"""`sglang-ep status`. `trial` shares its words for a server's times, costs and trial."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from rich.table import Table

from sglang_ep.balancing.windows import PHASES
from sglang_ep.cli.client import Client, Fleet, answered, failures
from sglang_ep.cli.terminal import Lined, Lines, Result, table
from sglang_ep.config import flag

PART_TITLES = {"compute": "Compute", "waiting": "Waiting for the busiest rank", "links": "Links", "other": "Not MoE"}
_MEMORY = {
    "replicas": "redundant experts",
    "slots": "prefetch slots",
    "staging": "staging for moves",
    "transport": "NCCL's buffers",
}


def run(*, urls: Sequence[str], api_key: str | None) -> Result:
    fleet = Fleet(urls, api_key)
    return fleet.result(fleet.each(_status))


def _status(client: Client) -> Result:
    info = client.server_info()
    first, *_ = client.ep_status(info)
    return {"url": client.url, "model": info["model_path"], "sglang": info.get("version"), **first}


def describe(result: Result) -> Lines:
    if "servers" not in result:
        yield from _describe(result)
        return
    titles = "Server", "Mode", "Phase", "Balance", "Baseline's", "Step, ms", "Waiting", "Links", "Trial", "Slow ranks"
    yield table(titles, map(_row, answered(result)), text_columns=3)
    yield from failures(result)


def _row(server: Result) -> tuple[str, ...]:
    """A server that has had both phases has a line for each."""
    lines: list[tuple[str, ...]] = []
    for phase, balance in server["balancedness"].items():
        if balance["computed"] is not None:
            time, tried = (server["time"] or {}).get(phase), (server["trial"] or {}).get(phase)
            times = (f"{time['step_ms']:,.1f}", f"{time['waiting']:.0%}", f"{time['links']:.0%}") if time else ("",) * 3
            lines.append(
                (phase, _figure(balance["computed"], 3), _figure(balance["baseline"], 3), *times, in_short(tried))
            )
    cells = zip(*lines or [("idle", *[""] * 6)], strict=True)
    slow = ", ".join(map(str, slow_ranks(server["costs"])))
    mode = "trial" if (server["trial"] or {}).get("running") else server["mode"]
    return server["url"].removeprefix("http://"), mode, *map(Lined, cells), slow


def _figure(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def _describe(result: Result) -> Lines:
    since = result["mode_since_step"]
    yield f"{result['url']}: {result['model']}, on SGLang {result['sglang']} with sglang-ep {result['version']}"
    when = "from the next step" if since is None else f"for the last {result['steps'] - since:,} steps"
    yield f"Mode: {result['mode']}, {when}" + ". Experts are on their way to a new placement." * result["moving"]
    yield from _trial(result["trial"])
    yield from _balance(result)
    yield from describe_requests(result.get("requests"))
    if any((result["time"] or {}).values()):
        yield time_table("Time of late", {phase.capitalize(): parts for phase, parts in result["time"].items()})
    yield from describe_costs(result["costs"], result["options"])
    taken = [f"{size / 2**20:,.1f} MiB of {_MEMORY[use]}" for use, size in result["memory_bytes"].items() if size]
    yield f"Memory on each rank: {', '.join(taken) or 'none'}"
    yield from _rebalances(result)
    # A server of an earlier release has no audit.
    if audit := result.get("audit"):
        yield f"Audit: {audit['experts']:,} experts in their rows and {audit['routes']:,} routes checked, none wrong."
    for job, times in result["late_jobs"].items():
        yield f"Warning: the background job `{job}` has missed its deadline {times} time(s)."
    options = ((flag(name), "none" if value is None else str(value)) for name, value in result["options"].items())
    yield table(("Option", "In effect"), options, text_columns=2)


def describe_requests(requests: Result | None) -> Lines:
    if requests and requests["cached"] is not None:
        yield (
            f"Prompts of late: {requests['cached']:.0%} of their tokens were cached. The mean rank waits an estimated "
            f"{requests['attention_wait']:.0%} of a prefill step for the slowest one's attention."
        )


def _balance(result: Result) -> Lines:
    if not result["measures"]:
        yield "The balance is not measured: launch with --enable-expert-distribution-metrics."
        return
    stages = {"baseline": "Baseline", "computed": "As served"}
    rows = (
        (phase.capitalize(), *(_figure(values[stage], 3) for stage in stages))
        for phase, values in result["balancedness"].items()
    )
    yield table(("Balancedness of late (1 is perfect)", *stages.values()), rows)
    if counted := {phase: by for phase, by in result["crossings"].items() if by["computed"] is not None}:
        rows = ((phase.capitalize(), *(_figure(by[stage], 2) for stage in by)) for phase, by in counted.items())
        yield table(("Times that a token is sent on, in a layer", "Baseline", "As served"), rows)
    yield f"The baseline is {baseline_of(result['options'])}."


def _trial(trial: Result | None) -> Lines:
    if trial and trial["running"]:
        yield "A trial is running, so the figures below are of both sides together."
    if trial and trial.get("pairs"):
        yield from (f"{'This' if trial['running'] else 'Last'} trial: {line}" for line in verdicts(trial))


def _rebalances(result: Result) -> Lines:
    last, skip = result["last_rebalance"], result["last_skipped_rebalance"]
    if last:
        planned = f", for a balancedness of {last['before']:.3f} -> {last['after']:.3f}" if last["before"] else ""
        whose = ", by SGLang's algorithm" * last["by_sglang"]
        if last["speed_up"]:
            planned += f", and experts and links an estimated {last['speed_up']:.3f}x as quick"
        yield f"Last rebalance: {_when(last['time'])}, {last['moves']:,} moves{planned}{whose}"
    else:
        yield f"Last rebalance: none{'' if result['options']['enable_eplb'] else ', since EPLB is off'}"
    if skip and (not last or skip["time"] > last["time"]):
        yield f"One was skipped at {_when(skip['time'])}: {skip['why']}"


def _when(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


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
    in_moe = [part for part in PART_TITLES if part != "other"]
    cells = (
        (name, f"{parts['step_ms']:,.1f}", f"{1 - parts['other']:.1%}", *(f"{parts[part]:.1%}" for part in in_moe))
        for name, parts in rows.items()
        if parts
    )
    return table((title, "A step, ms", "MoE layers", *(PART_TITLES[part] for part in in_moe)), cells)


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
