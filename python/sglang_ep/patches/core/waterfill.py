"""Under `--enable-waterfill`, has the balancer give the shared expert its rank, in place of SGLang's Waterfill.
Under `--ep-baseline-waterfill`, SGLang's runs while the baseline serves.

Why: Waterfill evens out the ranks without regard to where a token goes anyway. It knows nothing of prefetch slots, and
needs CUDA, a power of two of ranks, and a model with one shared expert.

Drop when: SGLang lets a dispatch algorithm fill in the shared expert's column.
"""

from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.hash_topk import HashTopK
from sglang.srt.layers.moe.topk import StandardTopKOutput, TopK
from sglang.srt.layers.moe.waterfill import WaterfillBalancer

from sglang_ep.config import BASELINE
from sglang_ep.patches import hooks
from sglang_ep.patches.core.balancer import for_waterfill
from sglang_ep.runtime import EpRuntime


def apply() -> None:
    hooks.after("sglang.srt.model_executor.model_runner_components.moe_ep_setup.prepare_moe_topk", _replace)


class SharedColumns:
    """Stands in for one router's `WaterfillBalancer`, which is `replaced`."""

    def __init__(self, layer: FusedMoE, replaced: WaterfillBalancer) -> None:
        self._layer, self._weight, ranks = layer, replaced.shared_weight, replaced.world_size
        # The one that is replaced does not count the prefetch slots among a rank's rows.
        rows = ranks * (layer.num_local_experts - layer.num_fused_shared_experts)
        self._sglangs = WaterfillBalancer(rows, ranks, replaced.rank, replaced.layer_id, self._weight)

    def expand_topk(self, routes: StandardTopKOutput, tokens: int) -> StandardTopKOutput:
        if _baseline_fills(routes.topk_ids):
            return self._sglangs.expand_topk(routes, tokens)
        weights = torch.nn.functional.pad(
            routes.topk_weights, (0, self._layer.num_fused_shared_experts), value=self._weight
        )
        return routes._replace(topk_ids=self._ids(routes.topk_ids), topk_weights=weights)

    @torch.compiler.disable
    def _ids(self, rows: torch.Tensor) -> torch.Tensor:
        layer = self._layer
        if layer.uses_expert_location and not layer.is_draft and len(rows):
            return for_waterfill.pop(layer.layer_id).to(rows.dtype)
        # A draft is not balanced, so its shared experts stay here.
        shared, width = layer.num_fused_shared_experts, layer.num_local_experts
        own = torch.arange(width - shared, width, dtype=rows.dtype, device=rows.device) + layer.moe_ep_rank * width
        spaced = rows + rows.clamp(0) // (width - shared) * shared
        return torch.cat((spaced, torch.where(rows[:, :1] < 0, -1, own)), dim=1)


@torch.compiler.disable
def _baseline_fills(ids: torch.Tensor) -> bool:
    """A CUDA graph keeps the kernels that it is captured with, and must balance in the mode `on`."""
    runtime = EpRuntime.current
    if not (runtime and runtime.config.ep_baseline_waterfill and runtime.controller.serving == BASELINE):
        return False
    return not (ids.is_cuda and torch.cuda.is_current_stream_capturing())


def _replace(_: None, *, model: torch.nn.Module, **__: Any) -> None:
    for block in model.modules():
        layers = [part for part in block.children() if isinstance(part, FusedMoE)]
        for router in block.children():
            if isinstance(router, TopK | HashTopK) and (theirs := router.waterfill_balancer):
                (layer,) = layers
                router.waterfill_balancer = SharedColumns(layer, theirs)
