"""The CUDA kernels under SGLang's routers, in torch, so that its CUDA branches run."""

import torch
from torch.nn.functional import pad, softplus

from support.installed import stands_in

# The size of each batch that the fused gate has routed.
mega_gate_batches = []


def _choose(logits, bias, top_k, chosen=None):
    scores = softplus(logits).sqrt()
    ids = (scores + bias).topk(top_k).indices if chosen is None else chosen
    weights = scores.gather(1, ids)
    return weights / weights.sum(dim=1, keepdim=True), ids


@stands_in("sglang/kernels/ops/moe/moe_fused_gate.py", "moe_fused_gate")
def _fused_gate(
    scores,
    bias,
    topk,
    scoring_func,
    num_fused_shared_experts,
    routed_scaling_factor,
    apply_routed_scaling_factor_on_output,
    num_token_non_padded,
):
    assert scoring_func == "sqrtsoftplus"
    weights, ids = _choose(scores, bias, topk - num_fused_shared_experts)
    if num_fused_shared_experts:
        # It numbers the shared expert after the logical ones.
        ids = pad(ids, (0, 1), value=scores.shape[1])
        weights = pad(weights, (0, 1), value=1 / routed_scaling_factor)
    if num_token_non_padded is not None:
        ids[num_token_non_padded:] = -1
    return weights * (routed_scaling_factor if apply_routed_scaling_factor_on_output else 1), ids.int()


@stands_in("sglang/kernels/ops/moe/dsv4.py", "hash_topk")
def _hash_gate(router_logits, input_ids, tid2eid, num_fused_shared_experts, routed_scaling_factor, scoring_func):
    assert (scoring_func, router_logits.dtype, tid2eid.dtype) == ("sqrtsoftplus", torch.float32, torch.int32)
    weights, ids = _choose(router_logits, None, None, tid2eid[input_ids].long())
    shared = 0, num_fused_shared_experts
    return pad(weights, shared, value=1 / routed_scaling_factor), pad(ids, shared, value=router_logits.shape[1]).int()


@stands_in("sglang/kernels/ops/moe/dsv4.py", "mask_topk_ids")
def _mask_padding(topk_ids, num_token_non_padded):
    topk_ids[num_token_non_padded:] = -1


@stands_in("flashinfer/fused_moe/fused_routing_dsv3.py", "fused_topk_deepseek")
def _grouped_gate(scores, bias, n_group, topk_group, topk, routed_scaling_factor, topk_values, topk_indices):
    """V3's. A group is judged by its best two experts."""
    scores = scores.sigmoid()
    groups = (scores + bias).unflatten(1, (n_group, -1))
    losers = groups.topk(2).values.sum(dim=2).topk(n_group - topk_group, largest=False).indices
    ids = groups.scatter(1, losers[..., None].expand(-1, -1, groups.shape[2]), -torch.inf).flatten(1).topk(topk).indices
    weights = scores.gather(1, ids)
    topk_values.copy_(routed_scaling_factor * weights / weights.sum(dim=1, keepdim=True))
    topk_indices.copy_(ids)


@stands_in("sglang/kernels/ops/moe/mega_gate.py", "bf16_mega_gate")
def _mega_gate(
    hidden_states, weight, top_k, routed_scaling_factor, bias, valid_token_mask, hash_topk_ids, to_physical_map, out
):
    assert (to_physical_map, out) == (None, None), "these ids would bypass the balancer"
    weights, ids = _choose(hidden_states.float() @ weight.float().T, bias, top_k, hash_topk_ids)
    mega_gate_batches.append(len(ids))
    return weights * routed_scaling_factor, ids.masked_fill(~valid_token_mask[:, None], -1)


def install():
    from sglang.kernels.ops.moe import dsv4, moe_fused_gate
    from sglang.srt.layers.moe import mega_gate, topk

    moe_fused_gate.moe_fused_gate, mega_gate.bf16_mega_gate = _fused_gate, _mega_gate
    dsv4.hash_topk, topk._fused_topk_deepseek = _hash_gate, _grouped_gate
    topk.mask_topk_ids = _mask_padding
