"""Put MoonEP's planner in front of a layer's dispatcher, whichever that is."""

import torch
from sglang.srt.layers.dp_attention import get_is_extend_in_batch
from sglang.srt.layers.moe import get_deepep_mode
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput

from sglang_ep.layers.moe.moonep.exact import ExactPlanner
from sglang_ep.layers.moe.rows import Rows


def plan_before_dispatch(
    layer: FusedMoE, planner: ExactPlanner, rows: Rows, prefill_read: float, decode_read: float
) -> None:
    """The router would not do: a rank with no tokens skips it, and a prefill graph captures it.

    prefill_read, decode_read: what reading one expert's weights costs, in routes.
    """
    shared = layer.num_fused_shared_experts

    def redirect(_: object, hidden: torch.Tensor, routes: StandardTopKOutput) -> tuple[torch.Tensor, object]:
        prefill, ids = get_is_extend_in_batch(), routes.topk_ids
        if get_deepep_mode().resolve(prefill).is_low_latency():
            return hidden, routes
        read = prefill_read if prefill else decode_read
        if not shared:
            return hidden, routes._replace(topk_ids=planner.redirect(layer.layer_id, ids, read))
        # SGLang has added the shared expert's column, and its row after each rank's others.
        routed = ids[:, :-shared]
        routed = planner.redirect(layer.layer_id, routed - routed.clamp(0) // (rows.width + shared) * shared, read)
        routed += routed.clamp(0) // rows.width * shared
        return hidden, routes._replace(topk_ids=torch.cat((routed, ids[:, -shared:]), dim=1))

    layer.dispatcher.register_pre_dispatch_hook(redirect)
    layer.dispatcher.register_post_dispatch_hook(lambda *_: planner.join())
