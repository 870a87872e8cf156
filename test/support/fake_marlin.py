"""Marlin's CUDA kernels for MXFP4 experts, in torch. SGLang's runner and its transform are the real ones."""

import torch

from support.fake_gemms import decoded_once, dequantise, swiglu
from support.fake_humming import untransposed
from support.fake_permutes import routes_by_row
from support.installed import stands_in

_OPS = "sglang/kernels/ops"


@stands_in(f"{_OPS}/quantization/gptq_marlin_repack.py", "gptq_marlin_repack")
def _repack(b_q_weight, size_k, size_n, num_bits):
    """To Marlin's shape, with tiles of 16 inputs, but in an order of our own within a tile."""
    assert (b_q_weight.shape, b_q_weight.dtype, num_bits) == ((size_k // 8, size_n), torch.int32, 4)
    assert (size_k % 16, size_n % 64) == (0, 0)
    return b_q_weight.reshape(size_k // 16, 2 * size_n).clone()


@decoded_once
def _matrix(weight, scales):
    packed = weight.view(-1, scales.shape[1]).T.contiguous().view(torch.uint8)
    # SGLang has also swapped the middle two of each four scales.
    unswapped = scales.view(torch.uint8).unflatten(1, (-1, 2, 2)).mT.flatten(1)
    return dequantise(packed, 2 ** (untransposed(unswapped).float() - 127))


@stands_in(f"{_OPS}/moe/moe_wna16_marlin.py", "moe_wna16_marlin_gemm")
def _gemm(
    a,
    c_or_none,
    b_q_weight,
    b_scales,
    sorted_token_ids,
    expert_ids,
    num_tokens_post_padded,
    topk_weights,
    moe_block_size,
    top_k,
    mul_topk_weights,
    is_ep,
    size_m,
    size_n,
    size_k,
    zero_inactive_output,
):
    assert (a.shape, a.dtype, topk_weights.dtype) == ((size_m, size_k), torch.bfloat16, torch.float32)
    assert b_q_weight.shape[1:] == (size_k // 16, 2 * size_n)
    assert (b_scales.shape, b_scales.dtype) == ((len(b_q_weight), size_k // 32, size_n), torch.float8_e8m0fnu)
    assert all(tensor.is_contiguous() for tensor in (a, b_q_weight, b_scales, topk_weights))
    in_use = expert_ids[: num_tokens_post_padded[0] // moe_block_size]
    assert is_ep or (in_use >= 0).all(), "only with `is_ep` does it skip the blocks of row -1"
    if zero_inactive_output:
        c_or_none.zero_()
    for row, routes in routes_by_row(sorted_token_ids, expert_ids, num_tokens_post_padded, size_m * top_k):
        product = a[routes // top_k].float() @ _matrix(b_q_weight[row], b_scales[row]).T
        c_or_none[routes] = (product * topk_weights.view(-1, 1)[routes] if mul_topk_weights else product).bfloat16()
    return c_or_none


@stands_in(f"{_OPS}/activation/activation.py", "silu_and_mul_with_activation_rounding")
def _activation(input, out, clamp_limit):
    out.copy_(swiglu(input, clamp_limit))


@stands_in(f"{_OPS}/moe/moe_topk_sum.py", "moe_topk_sum")
def _sum(x, out):
    out.copy_(x.float().sum(dim=1))


def _sum_where_routed(x, topk_ids, out, scale):
    out.copy_(x.float().masked_fill(topk_ids[..., None] < 0, 0).sum(dim=1) * scale)


def install():
    from sglang.kernels.ops.moe import moe_topk_sum
    from sglang.srt.layers.moe.fused_moe_triton import fused_marlin_moe as runner
    from sglang.srt.layers.quantization import marlin_utils_fp4

    marlin_utils_fp4.gptq_marlin_repack, moe_topk_sum.moe_topk_sum = _repack, _sum
    runner.moe_wna16_marlin_gemm, runner.silu_and_mul_with_activation_rounding = _gemm, _activation
    # SGLang 1.0 leaves other ranks' routes out of the blocks, and then out of the sum.
    if hasattr(moe_topk_sum, name := "moe_topk_sum_masked"):
        setattr(moe_topk_sum, name, stands_in(f"{_OPS}/moe/moe_topk_sum.py", name)(_sum_where_routed))
