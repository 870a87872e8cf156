"""Call MoonEP round a layer's dispatcher, whichever that is, for the slots that are filled within a step.

The router would not do: a rank with no tokens skips it, and a prefill graph captures it.
"""

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput

from sglang_ep.balancing.rank import Rank


def hook_dispatcher(layer: FusedMoE, rank: Rank) -> None:
    index, shared, width = layer.layer_id, layer.num_fused_shared_experts, rank.rows.width

    def before(_: object, hidden: torch.Tensor, routes: StandardTopKOutput) -> tuple[torch.Tensor, object]:
        rank.before_dispatch(index)
        if not rank.controller.plans_batch:
            return hidden, routes
        ids = routes.topk_ids
        if not shared:
            return hidden, routes._replace(topk_ids=rank.redirect(index, ids))
        # SGLang has added the shared expert's column, and its row after each rank's others.
        routed = ids[:, :-shared]
        routed = rank.redirect(index, routed - routed.clamp(0) // (width + shared) * shared)
        routed += routed.clamp(0) // width * shared
        return hidden, routes._replace(topk_ids=torch.cat((routed, ids[:, -shared:]), dim=1))

    layer.dispatcher.register_pre_dispatch_hook(before)
    layer.dispatcher.register_post_dispatch_hook(lambda *_: rank.after_dispatch(index))
