"""Which setting to launch with."""

from sglang_ep.balancing.windows import PREFILL
from sglang_ep.config import BALANCED, HIERARCHICAL, MOONEP
from sglang_ep.simulator.methods import METHODS, Comparison, Result

# A smaller gain in MoE time over no balancing is not worth a change, since attention dilutes it further.
LEAST_GAIN = 1.05
# Of the settings within this factor of the fastest, the one that takes the least memory is chosen.
_MARGIN = 1.01
# What `moonep` must gain over the others, for ruling out batch overlap.
_MOONEP_MARGIN = 1.01
_RECOMMENDED = ("balanced", "moonep", "incremental_moonep", "eplb")


def advise(rows: list[Result], baseline: Result | None, comparison: Comparison) -> Result:
    """Choose a setting, and give its flags. rows: all that were tried. baseline: SGLang's best, if any fits."""
    fitting = [row for row in rows if row["method"] in _RECOMMENDED and row["fits"] is not False]
    highest = max((row["estimated_speed_up"] for row in fitting), default=1.0)
    if highest < LEAST_GAIN:
        nothing = {"worth_it": False, "estimated_speed_up": highest, "flags": None, "rules_out": None}
        return nothing | {"fits": bool(fitting), "setting": None, "baseline": baseline}

    def merit(row: Result) -> float:
        return row["estimated_speed_up"] / (_MOONEP_MARGIN if METHODS[row["method"]].dispatch == "moonep" else 1)

    near = [row for row in fitting if merit(row) * _MARGIN >= max(map(merit, fitting))]
    best = min(near, key=lambda row: (row["extra_gb_per_rank"], _RECOMMENDED.index(row["method"])))
    _, placement, dispatch = METHODS[best["method"]]
    decodes, gpu = comparison.timeline.phase != PREFILL, comparison.setup.hardware.gpu
    # By default a server would serve decode from the table.
    plans_decode = dispatch == "moonep" and comparison.setup.exact and decodes
    ruled_out = {
        "batch overlap (--enable-two-batch-overlap, --enable-single-batch-overlap)": dispatch == "moonep",
        "CUDA graphs": plans_decode,
        "elastic EP": placement == "incremental",
    }
    overlapping = [row for row in fitting if METHODS[row["method"]].dispatch != "moonep"]
    fastest = min((row["estimated_ms_with_overlap"] for row in overlapping), default=None)
    return {
        "worth_it": True,
        "estimated_speed_up": best["estimated_speed_up"],
        "flags": _flags(best, comparison) + " --deepep-mode normal" * plans_decode,
        "rules_out": " and ".join(what for what, applies in ruled_out.items() if applies) or None,
        "fits": True,
        "setting": best,
        "baseline": baseline,
        "within_error": gpu and best["speed_up_over_eplb"] - 1 < gpu.error,
        # How much faster the best setting that allows two-batch overlap is with it, than this one without.
        "overlap_forgone": best["estimated_ms_per_step"] / fastest if fastest and dispatch == "moonep" else None,
    }


def _flags(row: Result, comparison: Comparison) -> str:
    (_, placement, dispatch), setup = METHODS[row["method"]], comparison.setup
    flags = [f"--tp-size {setup.ranks} --ep-size {setup.ranks}"]
    if setup.nodes > 1:
        flags.append(f"--nnodes {setup.nodes}")
    flags.append(f"--moe-a2a-backend {MOONEP if dispatch == 'moonep' else 'deepep'}")
    if row["redundant"]:
        flags.append(f"--ep-num-redundant-experts {row['redundant']}")
    if placement != "in order":
        flat, grouped = ("deepseek", "deepseek_hierarchical") if placement == "eplb" else ("incremental", HIERARCHICAL)
        flags.append(f"--enable-eplb --eplb-algorithm {grouped if setup.groups else flat}")
        flags.append(f"--eplb-rebalance-num-iterations {setup.interval}")
    if dispatch == "balanced" and row["redundant"]:
        flags.append(f"--ep-dispatch-algorithm {BALANCED}")
    if dispatch in ("balanced", "moonep") and setup.crossing_cost is not None:
        flags.append(f"--ep-crossing-cost {setup.crossing_cost:g}")
    if placement == "eplb" and not setup.static:
        flags.append("--ep-dispatch-algorithm dynamic")
    if dispatch == "moonep":
        flags.append(
            f"--moonep-prefetch-slots {row['prefetch_slots']} --moonep-copy-cost {comparison.planner_costs.copy}"
        )
        flags += ["--moonep-slot-memory shared"] * (row["slot_memory"] == "shared") + [
            "--moonep-plan exact"
        ] * setup.exact
    return " ".join(flags)
