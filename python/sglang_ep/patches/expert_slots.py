"""Makes SGLang's MoE layer load an expert into every slot that the placement gives it.

Why: it loads only the nearest, and so leaves a second slot on the same rank uninitialised. Our planners and maps may
send routes to either.

Drop when: SGLang's loader reads `physical_to_logical_map`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from sglang_ep.patches import hooks


def apply() -> None:
    hooks.around("sglang.srt.eplb.expert_location.ExpertLocationMetadata.logical_to_all_physical", _every_slot)


def _every_slot(
    nearest: Callable[..., list[int]], metadata: Any, layer: int, expert: int, require_global_experts: bool = False
) -> list[int]:
    if require_global_experts or layer >= metadata.num_layers:
        return nearest(metadata, layer, expert, require_global_experts)
    return np.flatnonzero(metadata.physical_to_logical_map_cpu.numpy()[layer] == expert).tolist()
