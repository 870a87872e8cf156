"""Which method to launch with."""

from sglang_ep.cli.methods import METHODS, Setup
from sglang_ep.cli.terminal import Result
from sglang_ep.settings import BALANCED, HIERARCHICAL, MOONEP

# A smaller gain in MoE time is within the cost model's error, and attention dilutes it further.
LEAST_GAIN = 1.05
# What a method must gain over a simpler one.
_MARGIN = 1.03
_SIMPLEST_FIRST = ("incremental", "eplb", "balanced", "moonep", "incremental_moonep")
# `launch/` refuses the rest on a host with an accelerator.
_ON_ACCELERATORS = ("incremental", "eplb")

_OVERLAP = "batch overlap (--enable-two-batch-overlap, --enable-single-batch-overlap)"
_RULED_OUT = {
    "balanced": f"{_OVERLAP}, and in this release any host with a GPU",
    "moonep": f"{_OVERLAP}, CUDA graphs, --deepep-mode low_latency, and in this release any host with a GPU",
}


def advise(results: list[Result], setup: Setup, experts: int) -> Result:
    speed_ups = {result["method"]: result["estimated_speed_up"] for result in results}
    advice = _best(_SIMPLEST_FIRST, speed_ups, setup, experts)
    fallback = advice["worth_it"] and advice["method"] not in _ON_ACCELERATORS
    return advice | {"on_a_gpu": _best(_ON_ACCELERATORS, speed_ups, setup, experts) if fallback else None}


def _best(names: tuple[str, ...], speed_ups: dict[str, float], setup: Setup, experts: int) -> Result:
    highest = max(speed_ups[name] for name in names)
    if highest < LEAST_GAIN:
        return {"worth_it": False, "method": "none", "estimated_speed_up": highest, "flags": None, "rules_out": None}
    name = next(name for name in names if speed_ups[name] >= max(highest / _MARGIN, LEAST_GAIN))
    _, placement, dispatch = METHODS[name]
    rules_out = _RULED_OUT.get(dispatch) or (
        "--ep-dispatch-algorithm lp and elastic EP" if placement == "incremental" else None
    )
    flags = _flags(placement, dispatch, setup, experts)
    return {
        "worth_it": True,
        "method": name,
        "estimated_speed_up": speed_ups[name],
        "flags": flags,
        "rules_out": rules_out,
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
    if dispatch == "balanced":
        flags.append(f"--moe-a2a-backend deepep --ep-dispatch-algorithm {BALANCED}")
    if dispatch == "moonep":
        flags.append(f"--moe-a2a-backend {MOONEP} --moonep-prefetch-slots {setup.prefetch_slots}")
        flags.append(f"--moonep-copy-cost {setup.costs.copy_cost:.0f}")
    return " ".join(flags)
