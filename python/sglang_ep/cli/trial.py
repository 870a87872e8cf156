"""`sglang-ep trial`. Each server runs its own schedule, and this only starts it, watches and reports."""

import math
import shlex
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

from packaging.version import Version

from sglang_ep.balancing.telemetry import NO_INTERVAL, NO_STEPS
from sglang_ep.balancing.windows import PHASES
from sglang_ep.cli.client import Client, Fleet, one_by_one
from sglang_ep.cli.mode import set_mode
from sglang_ep.cli.status import baseline_of, describe_costs, in_short, time_table, verdicts
from sglang_ep.cli.terminal import CommandError, Lines, Result, notes, progress, table
from sglang_ep.config import BALANCED, BASELINE, LONGEST_TRIAL, ON, flag
from sglang_ep.formats.writing import check_output

# Seconds between two looks at a server, and until one that has run no step is taken to be idle.
_POLL, _IDLE = 1.0, 15.0
# Sides that are surely within this of each other are as good as equal.
_EQUAL = 0.02
_CLIENT_TITLES = {
    "prefill_tokens_per_second": "Prompt tokens a second, while there is a queue",
    "decode_tokens_per_second": "Output tokens a second, with no drafts",
    "first_token_mean_ms": "Time to first token, mean, ms",
    "first_token_p99_ms": "Time to first token, p99, ms",
    "between_tokens_mean_ms": "Time between tokens, mean, ms",
    "between_tokens_p99_ms": "Time between tokens, p99, ms",
}
_CLIENT_COLUMNS = "What clients saw (95% interval)", "Baseline", "sglang-ep", "Ratio"


class _Watch:
    """One server's trial. status: the latest of its first replica."""

    def __init__(self, client: Client, seconds: float) -> None:
        info = client.server_info()
        self._client, self.model, (self.status, *_) = client, info["model_path"], client.ep_status(info)
        self._sglang, self._moves = info.get("version"), self.status["moves"]
        self._disaggregated = info.get("disaggregation_mode") in PHASES
        if Version(self.status["version"]) < Version("0.3"):
            older = f"it runs sglang-ep {self.status['version']}, whose trial can keep the slower side"
            raise CommandError(f"{client.url}: {older}. Upgrade the server")
        if why := self.status["why_no_trial"]:
            raise CommandError(f"{client.url}: it cannot run a trial, since {why}")
        last = self.status["trial"] or {"running": False, "number": 0}
        if last["running"]:
            raise CommandError(f"{client.url}: a trial is running there. Setting any mode ends it")
        self._number, self._steps, self._mode = last["number"] + 1, self.status["steps"], self.status["mode"]
        self._seconds, self._started, self.running = seconds, 0.0, False

    def start(self) -> None:
        self._started, self.running = time.monotonic(), True
        if not all(self._client.set_state(ep_trial=self._seconds)):
            raise CommandError(f"{self._client.url}: it did not start a trial; its log says why")

    def look(self) -> None:
        if not self.running:
            return
        self.status, *_ = self._client.ep_status()
        self.took, trial = time.monotonic() - self._started, self.status["trial"]
        if not trial or trial["number"] != self._number:
            self.running = False
            raise CommandError(f"{self._client.url}: it was restarted, or another trial has taken this one's place")
        idle = self.status["steps"] == self._steps and (self.took > _IDLE or not trial["running"])
        if idle or not trial["running"]:
            self.stop()
        if idle:
            raise CommandError(f"{self._client.url}: it is idle, and a trial needs traffic. {self._how_to_load()}")

    def stop(self) -> None:
        """Its other DP replicas may still be running theirs."""
        if self.running:
            self.running = False
            self._client.set_state(ep_trial=0)

    def so_far(self) -> str:
        trial = self.status["trial"] or {}
        found = [f"{phase} {text}" for phase in PHASES if (text := in_short(trial.get(phase)))]
        return ", ".join([trial.get("stage") or "waiting", f"{trial.get('pairs', 0)} pairs of blocks", *found])

    def result(self, keep_faster: bool) -> Result:
        status, trial, remarks = self.status, self.status["trial"], []
        by_phase = {phase: trial.get(phase, NO_STEPS) for phase in PHASES}
        overall, faster, mode = trial.get("overall", NO_INTERVAL), trial.get("faster"), status["mode"]
        if mode != self._mode:
            remarks.append(f"The mode was set to {mode} meanwhile, which ended the trial.")
        elif keep_faster and faster:
            mode = set_mode(self._client, faster)["mode"]
        remarks += self._not_reproduced()
        return {
            "url": self._client.url,
            "model": self.model,
            "baseline": baseline_of(status["options"]),
            "date": datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
            "sglang": self._sglang,
            "version": status["version"],
            **by_phase,
            "overall": overall,
            "clients": trial.get("clients", {}),
            "trial_cost": (trial.get("cost") or {}) | {"moves": status["moves"] - self._moves},
            "next_step": None if faster else self._next_step(overall),
            "sure": trial.get("sure", False),
            "faster": faster,
            "mode": mode,
            "previous": self._mode,
            "seconds": self.took,
            "costs": status["costs"],
            "options": status["options"],
            "notes": remarks,
        }

    def _next_step(self, overall: Result) -> str:
        """Say what to do about a trial that cannot tell which side is the faster."""
        if not overall["speed_up"]:
            again = min(round(4 * max(self.took, self._seconds)), LONGEST_TRIAL)
            return f"Run it again with --seconds {again}, or under more traffic. {self._how_to_load()}"
        if overall["low"] > 1 - _EQUAL and overall["high"] < 1 + _EQUAL:
            return (
                f"The sides are within {_EQUAL:.0%} of each other on this traffic. Keep sglang-ep if the latencies or "
                "its shorter rebalances matter to you, and otherwise go back to the launch that you had."
            )
        # An interval narrows with the square root of the time.
        gain, reach = abs(math.log(overall["speed_up"])), math.log(overall["high"] / overall["speed_up"])
        if (needed := math.ceil(2 * self.took * (reach / max(gain, _EQUAL / 2)) ** 2)) > LONGEST_TRIAL:
            return "At this noise even the longest trial would not tell. Stay as you are, and try at your busiest hour."
        return f"Run it again with --seconds {needed}, which should tell."

    def _not_reproduced(self) -> Iterator[str]:
        """Say how the baseline may differ from the launch that this one has replaced."""
        status, options = self.status, self.status["options"]
        if options["ep_dispatch_algorithm"] == BALANCED:
            yield (
                f"The baseline has this launch's {options['ep_num_redundant_experts']} replicas, and no LPLB. "
                "The launch that you had differs if it had other replicas, or --ep-dispatch-algorithm lp."
            )
        if options.get("ep_baseline_waterfill"):
            yield "Within CUDA graphs the baseline has no Waterfill."
        elif options.get("enable_waterfill"):
            yield "The baseline has no Waterfill. If the launch that you had did, add --ep-baseline-waterfill."
        if stall := status.get("sglang_stall_seconds"):
            an_hour = 3600 * (status["steps"] - self._steps) / self.took / options["eplb_rebalance_num_iterations"]
            yield (
                f"SGLang's own EPLB stops serving for each rebalance: an estimated {stall:.1f} s, or "
                f"{stall * an_hour:,.0f} s an hour at this rate of steps. Neither side does, so that gain comes on top."
            )

    def _how_to_load(self) -> str:
        url = "ROUTER_URL" if self._disaggregated else shlex.quote(self._client.url)
        return (
            "To send it some, with real text since the gain depends on the routes: python -m sglang.benchmark.serving "
            f"--backend sglang --base-url {url} --dataset-name sharegpt --num-prompts 20000 --max-concurrency 256"
        )


def run(
    *,
    urls: Sequence[str],
    seconds: float,
    keep_faster: bool,
    output: Path | None,
    api_key: str | None,
    admin_api_key: str | None,
) -> Result:
    if output:
        check_output(output)
    fleet = Fleet(urls, api_key, admin_api_key)
    watches = fleet.each(lambda client: _Watch(client, seconds))
    try:
        live = fleet.each(lambda client: watches[client.url].start())
        with progress("Trial", seconds, lines=True) as advance:
            while running := [watches[url] for url in live if watches[url].running]:
                advance(_POLL, f"Trial: {running[0].so_far()}" + f", on 1 of {len(running)}" * (len(running) > 1))
                time.sleep(_POLL)
                live = fleet.each(lambda client: watches[client.url].look())
    except KeyboardInterrupt:
        fleet.each(lambda client: watches[client.url].stop())
        raise
    result = fleet.result(fleet.each(lambda client: watches[client.url].result(keep_faster)))
    if output:
        # Matplotlib is slow to import.
        from sglang_ep.cli import pages

        shown = {"phases": PHASES, "summary": summary, "costs": describe_costs, "draw": pages.trial_phase, "flag": flag}
        shown |= {"columns": _CLIENT_COLUMNS, "client_rows": _client_rows}
        pages.write_html(output, "trial.html.jinja", servers=result.get("servers", [result]), **shown)
    return result | {"output": output and str(output)}


def describe(result: Result) -> Lines:
    yield from one_by_one(result, _describe)
    if result["output"]:
        yield f"Wrote {result['output']}"


def _describe(result: Result) -> Lines:
    yield from summary(result)
    if seen := _client_rows(result["clients"]):
        yield table(_CLIENT_COLUMNS, seen)
    sides = {BASELINE: "baseline", ON: "sglang-ep"}
    rows = {
        f"{phase.capitalize()}, {sides[side]}": parts
        for phase in PHASES
        for side, parts in result[phase].get("time", {}).items()
    }
    if any(rows.values()):
        yield time_table("Time, in a sample of all sizes", rows)
    yield from describe_costs(result["costs"], result["options"])
    yield from notes(result)


def summary(result: Result) -> Iterator[str]:
    yield from list(verdicts(result)) or ["Cannot tell yet: no pair of blocks was finished."]
    if result["next_step"]:
        yield result["next_step"]
    yield f"The baseline is {result['baseline']}."
    cost = result["trial_cost"]
    lost = "share" in cost and f", and cost an estimated {cost['share']:.1%} of the faster side's throughput meanwhile"
    yield f"The trial took {result['seconds']:,.0f} s and moved {cost['moves']:,} experts{lost or ''}."
    if result["mode"] != result["previous"]:
        yield f"The mode is now {result['mode']} (was {result['previous']}). A restart goes back to --ep-mode."
    elif result["faster"] and (result["faster"] == ON) != (result["mode"] == ON):
        command = shlex.join(["sglang-ep", "mode", result["url"], result["faster"]])
        yield f"The mode is still {result['mode']}. To keep the faster: {command}"
    else:
        yield f"The mode is still {result['mode']}."


def _client_rows(clients: Result) -> list[tuple[str, ...]]:
    def cell(found: Result, form: str) -> str:
        return "{} ({} to {})".format(*(format(found[end], form) for end in ("value", "low", "high")))

    return [
        (title, cell(row[BASELINE], ",.1f"), cell(row[ON], ",.1f"), cell(row["ratio"], ".3f"))
        for name, title in _CLIENT_TITLES.items()
        if (row := clients.get(name))
    ]
