"""Try each method at the user's setting, and then at others, and set each against SGLang's EPLB at its best."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from sglang_ep.balancing.windows import DECODE
from sglang_ep.config import EpConfig
from sglang_ep.simulator.methods import METHODS, Comparison, Result, Setting

_MOST_ROWS = 4
# Slots a rank, and whether the layers share them.
_SLOTS = ((1, False), (2, False), (2, True), (4, True))


def usual_redundant(experts: int, ranks: int, given: int | None) -> int:
    wanted = experts // 8 if given is None else given
    return wanted + -(experts + wanted) % ranks


def sweep(
    comparison: Comparison, redundant: int | None, slots: int | None, overlap: bool, advance: Callable[[float], None]
) -> tuple[list[Result], Result | None]:
    """Return the figures of every setting tried, and those of SGLang's best that fits.

    redundant, slots: those that the user has fixed. overlap: the deployment runs two-batch overlap where it can.
    """
    named, swept = _settings(comparison, redundant, slots)
    # The rest of a layer is what makes the MoE part the given share, under SGLang's EPLB.
    first, share = comparison.score(named["eplb"]), comparison.setup.moe_share
    rest_us = first["estimated_ms_per_step"] * 1e3 / comparison.layers * (1 - share) / share
    settings = list(dict.fromkeys([*named.values(), *swept]))

    def score(setting: Setting) -> Result:
        result = comparison.score(setting, rest_us)
        advance(1 / len(settings))
        return result

    # The compiled planners release the GIL.
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        rows = dict(zip(settings, pool.map(score, settings), strict=True))
    time = "estimated_ms_with_overlap" if overlap else "estimated_ms_per_step"
    theirs = [row for row in rows.values() if row["method"] == "eplb" and row["fits"] is not False]
    baseline = min(theirs, key=lambda row: row[time], default=None)
    base_ms, rest_ms = (baseline or rows[named["eplb"]])[time], rest_us * comparison.layers / 1e3
    for row in rows.values():
        row["estimated_speed_up"] = rows[named["none"]][time] / row[time]
        row["speed_up_over_eplb"] = base_ms / row[time]
        row["end_to_end_over_eplb"] = (base_ms + rest_ms) / (row[time] + rest_ms)
    return list(rows.values()), baseline


def _settings(
    comparison: Comparison, redundant: int | None, slots: int | None
) -> tuple[dict[str, Setting], list[Setting]]:
    experts, ranks, phase = comparison.experts, comparison.setup.ranks, comparison.timeline.phase
    usual, least = usual_redundant(experts, ranks, redundant), -experts % ranks
    # A server allows no more prefetch slots than there are experts.
    usual_slots = min(EpConfig.moonep_prefetch_slots if slots is None else slots, experts)
    named = {
        name: Setting(
            name,
            least if method.placement == "in order" else usual,
            usual_slots if method.dispatch == "moonep" else 0,
        )
        for name, method in METHODS.items()
    }
    counts = [least + rows * ranks for rows in range(_MOST_ROWS + 1) if rows * ranks <= experts]
    kinds = _SLOTS if slots is None else [(usual_slots, shared) for shared in (False, True) if usual_slots]
    swept = [
        Setting(name, count) for name in ("eplb", "balanced") for count in (counts if redundant is None else [usual])
    ]
    swept += [
        Setting("incremental_moonep", least if redundant is None else usual, count, shared)
        for count, shared in kinds
        if count <= experts and not (shared and phase == DECODE)
    ]
    return named, [setting for setting in swept if comparison.memory(setting)["fits"] is not False]
