"""Shares the recorder's mean utilisation between ranks through host memory.

Why: with `--eplb-min-rebalancing-utilization-threshold`, SGLang builds that one number on `device="cuda"`.

Drop when: SGLang uses the platform's device there.
"""

import math
from typing import Any

import torch.distributed as dist
from sglang.srt.runtime_context import get_exec

from sglang_ep.patches import hooks


def apply() -> None:
    hooks.replace(
        "sglang.srt.eplb.expert_distribution._StatAccumulator._get_global_average_utilization_rate",
        _utilisation,
    )


def _utilisation(accumulator: Any) -> float | None:
    threshold = get_exec().moe.eplb_min_rebalancing_utilization_threshold
    if math.isclose(threshold, 1.0) or not accumulator._enable:
        return None
    # Only the first rank keeps the history.
    longest_window = [accumulator._history.mean().get(max(accumulator.window_sizes), 0.0)]
    dist.broadcast_object_list(longest_window, src=0)
    return float(longest_window[0])
