"""`sglang-ep status`"""

from datetime import UTC, datetime

from sglang_ep.cli.client import Client
from sglang_ep.cli.terminal import Lines, Result, table
from sglang_ep.config import ON, SHADOW, flag

_MEMORY = {
    "replicas": "redundant experts",
    "slots": "prefetch slots",
    "staging": "staging for moves",
    "transport": "NCCL's buffers",
}


def run(*, url: str, api_key: str | None) -> Result:
    client = Client(url, api_key)
    info = client.server_info()
    first, *_ = client.ep_status(info)
    return {"url": client.url, "model": info["model_path"], "sglang": info.get("version"), **first}


def describe(result: Result) -> Lines:
    since = result["mode_since_step"]
    yield f"{result['url']}: {result['model']}, on SGLang {result['sglang']} with sglang-ep {result['version']}"
    when = "from the next step" if since is None else f"for the last {result['steps'] - since:,} steps"
    yield f"Mode: {result['mode']}, {when}"
    yield from _balance(result)
    taken = [f"{size / 2**20:,.1f} MiB of {_MEMORY[use]}" for use, size in result["memory_bytes"].items() if size]
    yield f"Memory on each rank: {', '.join(taken) or 'none'}"
    yield from _rebalances(result)
    for job, times in result["late_jobs"].items():
        yield f"Warning: the background job `{job}` has missed its deadline {times} time(s)."
    options = ((flag(name), "none" if value is None else str(value)) for name, value in result["options"].items())
    yield table(("Option", "In effect"), options, text_columns=2)


def _balance(result: Result) -> Lines:
    if not result["measures"]:
        yield "The balance is not measured: launch with --enable-expert-distribution-metrics."
        return
    stages = {"routed": "As routed", "computed": "As computed"}
    if result["mode"] == SHADOW:
        stages["shadow"] = f"If {ON} (estimate)"
    rows = (
        (phase.capitalize(), *("no steps yet" if values[stage] is None else f"{values[stage]:.3f}" for stage in stages))
        for phase, values in result["balancedness"].items()
    )
    yield table(("Balancedness of late (1 is perfect)", *stages.values()), rows)
    if counted := {phase: by for phase, by in result.get("crossings", {}).items() if by["routed"] is not None}:
        rows = ((phase.capitalize(), f"{by['routed']:.2f}", f"{by['computed']:.2f}") for phase, by in counted.items())
        yield table(("Crossings a token, in a layer", "As routed", "As computed"), rows)
        if result["mode"] == SHADOW and result["options"]["ep_crossing_cost"]:
            yield f"The estimate is for even routes alone. When {ON}, some balance may be given up for fewer crossings."


def _rebalances(result: Result) -> Lines:
    last, skip = result["last_rebalance"], result["last_skipped_rebalance"]
    if last:
        planned = f", for a balancedness of {last['before']:.3f} -> {last['after']:.3f}" if last["before"] else ""
        if last.get("speed_up"):
            planned += f", and routes and crossings an estimated {last['speed_up']:.3f}x as quick"
        yield f"Last rebalance: {_when(last['time'])}, {last['moves']:,} moves{planned}"
    else:
        yield f"Last rebalance: none{'' if result['options']['enable_eplb'] else ', since EPLB is off'}"
    if skip and (not last or skip["time"] > last["time"]):
        yield f"One was skipped at {_when(skip['time'])}: {skip['why']}"


def _when(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
