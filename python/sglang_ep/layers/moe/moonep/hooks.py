"""Call MoonEP round a layer's dispatcher, whichever that is.

The router would not do: a rank with no tokens skips it, and a prefill graph captures it.
"""

import torch
from sglang.srt.layers.dp_attention import get_is_extend_in_batch
from sglang.srt.layers.moe import get_deepep_mode
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput

from sglang_ep.layers.moe.moonep.base import MoonEP
from sglang_ep.layers.moe.moonep.exact import ExactSlots


def call_round_dispatch(layer: FusedMoE, moonep: MoonEP) -> None:
    layer.dispatcher.register_pre_dispatch_hook(lambda *_: moonep.before_dispatch(layer.layer_id))
    layer.dispatcher.register_post_dispatch_hook(lambda *_: moonep.before_experts(layer.layer_id))


def plan_before_dispatch(layer: FusedMoE, planner: ExactSlots, prefill_read: float, decode_read: float) -> None:
    """prefill_read, decode_read: what reading one expert's weights costs, in routes."""
    shared, width = layer.num_fused_shared_experts, planner.balancer.rows.width

    def redirect(_: object, hidden: torch.Tensor, routes: StandardTopKOutput) -> tuple[torch.Tensor, object]:
        # Outside a step, the batch is a warm-up's or the start-up check's.
        if planner.prefill is None or planner.balancer.paused:
            return hidden, routes
        if get_deepep_mode().resolve(get_is_extend_in_batch()).is_low_latency():
            return hidden, routes
        ids, read = routes.topk_ids, prefill_read if get_is_extend_in_batch() else decode_read
        if not shared:
            return hidden, routes._replace(topk_ids=planner.redirect(layer.layer_id, ids, read))
        # SGLang has added the shared expert's column, and its row after each rank's others.
        routed = ids[:, :-shared]
        routed = planner.redirect(layer.layer_id, routed - routed.clamp(0) // (width + shared) * shared, read)
        routed += routed.clamp(0) // width * shared
        return hidden, routes._replace(topk_ids=torch.cat((routed, ids[:, -shared:]), dim=1))

    layer.dispatcher.register_pre_dispatch_hook(redirect)
