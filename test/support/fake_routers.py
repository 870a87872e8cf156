"""The CUDA kernels under SGLang's routers, in torch, so that its CUDA branches run."""

import torch
from torch.nn.functional import softplus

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
        ids = torch.nn.functional.pad(ids, (0, 1), value=scores.shape[1])
        weights = torch.nn.functional.pad(weights, (0, 1), value=1 / routed_scaling_factor)
    if num_token_non_padded is not None:
        ids[num_token_non_padded:] = -1
    return weights * (routed_scaling_factor if apply_routed_scaling_factor_on_output else 1), ids


@stands_in("sglang/kernels/ops/moe/mega_gate.py", "bf16_mega_gate")
def _mega_gate(
    hidden_states, weight, top_k, routed_scaling_factor, bias, valid_token_mask, hash_topk_ids, to_physical_map, out
):
    assert (to_physical_map, out) == (None, None), "these ids would bypass the balancer"
    weights, ids = _choose(hidden_states.float() @ weight.float().T, bias, top_k, hash_topk_ids)
    mega_gate_batches.append(len(ids))
    return weights * routed_scaling_factor, ids.masked_fill(~valid_token_mask[:, None], -1)


def install():
    from sglang.kernels.ops.moe import moe_fused_gate
    from sglang.srt.environ import envs
    from sglang.srt.layers.moe import mega_gate, topk

    envs.SGLANG_OPT_DEEPGEMM_MEGA_GATE.set(True)
    topk._is_cuda, topk._is_cpu, topk.TopK.forward = True, False, topk.TopK.forward_cuda
    # V3's router has a torch form in SGLang itself.
    topk.biased_grouped_topk = topk.biased_grouped_topk_impl
    moe_fused_gate.moe_fused_gate, mega_gate.bf16_mega_gate = _fused_gate, _mega_gate
