"""Which method to launch with."""

from sglang_ep.cli.methods import METHODS, Setup
from sglang_ep.cli.terminal import Result
from sglang_ep.config import BALANCED, HIERARCHICAL, MOONEP

# A smaller gain in MoE time is within the cost model's error, and attention dilutes it further.
LEAST_GAIN = 1.05
# What a method must gain over a simpler one.
_MARGIN = 1.03
_SIMPLEST_FIRST = ("incremental", "eplb", "table", "balanced", "moonep", "incremental_moonep")


def advise(results: list[Result], setup: Setup, experts: int) -> Result:
    speed_ups = {result["method"]: result["estimated_speed_up"] for result in results}
    # Only steps as small as decode's are scored by the table, and a server does not split those.
    decoding = "table" in speed_ups
    names = [name for name in _SIMPLEST_FIRST if name in speed_ups and not (decoding and name == "balanced")]
    highest = max(speed_ups[name] for name in names)
    if highest < LEAST_GAIN:
        return {"worth_it": False, "method": "none", "estimated_speed_up": highest, "flags": None, "rules_out": None}
    name = next(name for name in names if speed_ups[name] >= max(highest / _MARGIN, LEAST_GAIN))
    _, placement, dispatch = METHODS[name]
    # By default a server would serve such steps from the table.
    plans_decode = dispatch == "moonep" and decoding
    ruled_out = {
        "batch overlap (--enable-two-batch-overlap, --enable-single-batch-overlap)": dispatch == "moonep",
        "CUDA graphs": plans_decode,
        "elastic EP": placement == "incremental",
    }
    return {
        "worth_it": True,
        "method": name,
        "estimated_speed_up": speed_ups[name],
        "flags": _flags(placement, dispatch, setup, experts) + " --deepep-mode normal" * plans_decode,
        "rules_out": " and ".join(what for what, applies in ruled_out.items() if applies) or None,
    }


def _flags(placement: str, dispatch: str, setup: Setup, experts: int) -> str:
    flags = [f"--tp-size {setup.ranks} --ep-size {setup.ranks}"]
    if setup.nodes > 1:
        flags.append(f"--nnodes {setup.nodes}")
    if redundant := -experts % setup.ranks if placement == "in order" else setup.redundant:
        flags.append(f"--ep-num-redundant-experts {redundant}")
    if placement != "in order":
        flat, grouped = ("deepseek", "deepseek_hierarchical") if placement == "eplb" else ("incremental", HIERARCHICAL)
        flags.append(f"--enable-eplb --eplb-algorithm {grouped if setup.groups else flat}")
        flags.append(f"--eplb-rebalance-num-iterations {setup.interval}")
    if dispatch in ("table", "balanced"):
        flags.append(f"--moe-a2a-backend deepep --ep-dispatch-algorithm {BALANCED}")
    if dispatch == "moonep":
        flags.append(f"--moe-a2a-backend {MOONEP} --moonep-prefetch-slots {setup.prefetch_slots}")
        flags.append(f"--moonep-copy-cost {setup.costs.copy_cost:.0f} --moonep-plan exact")
    return " ".join(flags)
