"""Which setting to launch with, and what it gains over the best that plain SGLang offers. One rule chooses both."""

from collections.abc import Iterable

from sglang_ep.balancing.windows import PREFILL
from sglang_ep.config import BALANCED, MOONEP
from sglang_ep.simulator.methods import Comparison
from sglang_ep.simulator.settings import METHODS, Flags, Result, Setting, as_text, flags_of

# A smaller gain in MoE time over no balancing is not worth a change, since attention dilutes it further.
LEAST_GAIN = 1.05
# Settings within this factor of the fastest count as equally fast.
MARGIN = 1.01
PLAIN_TIME, OVERLAPPED_TIME = "estimated_ms_per_step", "estimated_ms_with_overlap"


def choose(rows: Iterable[Result], time: str, guessed: bool = False) -> Result | None:
    """Of those that fit and are about the fastest, take the one with the least memory. Of equals, the faster.

    guessed: the crossings are a guess, so only memory that the counts alone justify may be spent.
    """
    fitting = [row for row in rows if row["fits"] is not False]
    if guessed and (sure := choose(fitting, "estimated_ms_by_counts")):
        fitting = [row for row in fitting if _memory(row) <= _memory(sure)]
    fastest = min((row[time] for row in fitting), default=0.0)
    near = [row for row in fitting if row[time] <= MARGIN * fastest]
    return min(near, key=lambda row: (_memory(row), row[time]), default=None)


def _memory(row: Result) -> float:
    return float(round(row["extra_gb_per_rank"], 6))


def advise(by_setting: dict[Setting, Result], comparison: Comparison, guessed: bool) -> Result:
    """Choose a setting and give its flags, and add each row's gains to it. guessed: as `choose` takes it."""
    setup, rows, rest_ms = comparison.setup, list(by_setting.values()), comparison.rest_ms
    time = OVERLAPPED_TIME if setup.batch_overlap else PLAIN_TIME
    others = [row for row in rows if row["dispatch"] not in (MOONEP, "rule") and row["fits"] is not False]
    overlapped = min((row[OVERLAPPED_TIME] for row in others), default=float("inf"))
    for row in rows:
        # The server may run the overlap that moonep rules out. Unless it is known not to, moonep must win either way.
        forgoes = row["dispatch"] == MOONEP and setup.batch_overlap is None and row[time] > overlapped
        row["candidate"] = row["dispatch"] != "rule" and not forgoes

    candidates = [row for row in rows if row["candidate"]]
    best, baseline = choose(candidates, time, guessed), choose((row for row in rows if row["plain"]), time, guessed)
    if best and best["plain"]:
        baseline = best
    unbalanced, usual = (next(row for row in rows if row["method"] == name) for name in ("none", "eplb"))
    base_ms = (baseline or usual)[time]
    for row in rows:
        row["estimated_speed_up"] = unbalanced[time] / row[time]
        row["speed_up_over_eplb"] = base_ms / row[time]
        row["end_to_end_over_eplb"] = (base_ms + rest_ms) / (row[time] + rest_ms)

    fitting = [row for row in candidates if row["fits"] is not False]
    highest = max((row["estimated_speed_up"] for row in fitting), default=1.0)
    withheld = choose((row for row in rows if not row["candidate"] and row["dispatch"] == MOONEP), time, guessed)
    common: Result = {
        "fits": bool(best),
        "baseline": baseline,
        "baseline_flags": baseline and _launch_flags(baseline, comparison),
        "present": by_setting[setup.present] if setup.present else None,
        # How much faster moonep would be, on a server that has no use for overlap.
        "moonep_forgone": (best or unbalanced)[time] / withheld[time] if withheld else None,
    }
    if not best or (highest < LEAST_GAIN and unbalanced["fits"] is not False):
        nothing = {"worth_it": False, "estimated_speed_up": highest, "flags": None, "rules_out": None, "setting": None}
        return nothing | common

    moonep, gpu = best["dispatch"] == MOONEP, setup.hardware.gpu
    ruled_out = {
        "batch overlap (--enable-two-batch-overlap, --enable-single-batch-overlap)": moonep,
        "CUDA graphs": _plans_decode(best, comparison),
        "elastic EP": METHODS[best["method"]].placement == "incremental",
    }
    return common | {
        "worth_it": True,
        "estimated_speed_up": best["estimated_speed_up"],
        "flags": _launch_flags(best, comparison),
        "rules_out": " and ".join(what for what, applies in ruled_out.items() if applies) or None,
        "setting": best,
        "plain_is_as_good": bool(baseline and _as_good(baseline, best, time)),
        "present_is_as_good": bool(common["present"] and _as_good(common["present"], best, time)),
        "within_error": gpu and best["speed_up_over_eplb"] - 1 < gpu.error,
        # How much faster than any setting without two-batch overlap the best one with it is.
        "overlap_forgone": min(row[PLAIN_TIME] for row in fitting) / overlapped if others and moonep else None,
    }


def _as_good(row: Result, best: Result, time: str) -> bool:
    return row["fits"] is not False and all(row[key] <= MARGIN * best[key] for key in (time, "extra_gb_per_rank"))


def _plans_decode(row: Result, comparison: Comparison) -> bool:
    return row["dispatch"] == MOONEP and comparison.setup.exact and comparison.timeline.phase != PREFILL


def _launch_flags(row: Result, comparison: Comparison) -> str:
    setup, dispatch = comparison.setup, row["dispatch"]
    flags: Flags = {"--tp-size": str(setup.ranks), "--ep-size": str(setup.ranks)}
    flags |= {"--nnodes": str(setup.nodes) if setup.nodes > 1 else None, "--moe-a2a-backend": setup.backend}
    flags |= flags_of(row, setup.exact)
    if flags["--enable-eplb"]:
        flags["--eplb-rebalance-num-iterations"] = str(setup.rebalance_interval)
    if dispatch in (BALANCED, MOONEP) and setup.crossing_cost is not None:
        flags["--ep-crossing-cost"] = f"{setup.crossing_cost:g}"
    if dispatch == MOONEP:
        flags["--moonep-copy-cost"] = str(setup.deployment(Setting.of_row(row), PREFILL).costs.copy)
    # By default a server would serve decode from the table.
    return as_text(flags | {"--deepep-mode": "normal" if _plans_decode(row, comparison) else None})
