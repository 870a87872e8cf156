"""FlashInfer's MoE kernels, in torch. They take every rank's row ids, and all but CuTe DSL's have the up rows first.

They round only the tokens that SGLang quantises before the call, but apply every scale that they are given.
"""

import torch

from support.fake_gemms import FP4_VALUES, decoded_once, dequantise, mix, python_body, quantise, swiglu
from support.installed import stands_in

_CORE, _FP4 = "flashinfer/fused_moe/core.py", "flashinfer/quantization/fp4_quantization.py"


def _gate_first(up_gate):
    return up_gate.roll(up_gate.shape[1] // 2, dims=1)


def _unswizzled(scales):
    """One expert's, from tiles of 128 rows by 4 columns."""
    scales = scales.view(torch.float8_e4m3fn).float()
    tiles = scales.view(len(scales) // 128, -1, 32, 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).reshape(scales.shape)


def _swizzled_matrix(weights, scales, row):
    return dequantise(weights[row].view(torch.uint8), _unswizzled(scales[row]))


@stands_in("sglang/kernels/ops/quantization/fp8_kernel.py", "sglang_per_token_group_quant_fp8")
def _quantise_fp8(x):
    return quantise(x)


@stands_in(_FP4, "fp4_quantize")
def _quantise_fp4(input, global_scale):
    groups = input.float().unflatten(1, (-1, 16)) * global_scale
    scales = (groups.abs().amax(dim=2) / 6).to(torch.float8_e4m3fn)
    codes = ((groups / scales.float()[..., None]).flatten(1)[..., None] - FP4_VALUES).abs().argmin(dim=2)
    return (codes[:, 0::2] | codes[:, 1::2] << 4).to(torch.uint8), scales.view(torch.uint8)


@stands_in(_FP4, "block_scale_interleave")
def _interleave(unswizzled_sf):
    return unswizzled_sf.flatten().flip(0)


def _reversed_rows(weight):
    return torch.arange(len(weight)).flip(0)


def _shuffled_matrix(weights, scales, row):
    """Undoes `_reversed_rows` and `_interleave`."""
    return dequantise(weights[row], scales[row].float().flip(0, 1)).flip(0)


@stands_in(_CORE, "trtllm_fp8_block_scale_routed_moe")
def _trtllm_fp8(
    topk_ids,
    hidden_states,
    hidden_states_scale,
    gemm1_weights,
    gemm1_weights_scale,
    gemm1_clamp_limit,
    gemm2_weights,
    gemm2_weights_scale,
    num_experts,
    local_expert_offset,
    local_num_experts,
    output,
):
    def expert(row, tokens):
        gate_up = _gate_first(tokens @ dequantise(gemm1_weights[row], gemm1_weights_scale[row]).T)
        inner = swiglu(gate_up, None if gemm1_clamp_limit is None else gemm1_clamp_limit[row])
        return inner @ dequantise(gemm2_weights[row], gemm2_weights_scale[row]).T

    (ids, weights), hidden = topk_ids, dequantise(hidden_states, hidden_states_scale.T)
    assert (ids < num_experts).all()
    output.copy_(mix(hidden, ids - local_expert_offset, weights, local_num_experts, expert))


@stands_in(_CORE, "trtllm_fp4_block_scale_routed_moe")
def _trtllm_fp4(
    topk_ids,
    hidden_states,
    hidden_states_scale,
    gemm1_weights,
    gemm1_weights_scale,
    gemm1_clamp_limit,
    gemm2_weights,
    gemm2_weights_scale,
    output1_scale_scalar,
    output1_scale_gate_scalar,
    output2_scale_scalar,
    num_experts,
    local_expert_offset,
    local_num_experts,
    output,
):
    def expert(row, tokens):
        up, gate = (tokens @ _shuffled_matrix(gemm1_weights, gemm1_weights_scale, row).T).chunk(2, dim=1)
        # The limit is in the units of the unscaled products, so each expert has its own.
        limit = torch.inf if gemm1_clamp_limit is None else gemm1_clamp_limit[row]
        gate = gate.clamp(max=limit) * output1_scale_gate_scalar[row]
        inner = swiglu(torch.cat((gate, up.clamp(-limit, limit) * output1_scale_scalar[row]), dim=1))
        return inner @ _shuffled_matrix(gemm2_weights, gemm2_weights_scale, row).T * output2_scale_scalar[row]

    (ids, weights), hidden = topk_ids, dequantise(hidden_states, hidden_states_scale)
    assert (ids < num_experts).all()
    return [output.copy_(mix(hidden, ids - local_expert_offset, weights, local_num_experts, expert))]


@stands_in("flashinfer/fused_moe/prepare.py", "interleave_moe_weights_for_sm90_mixed_gemm")
def _interleave_for_hopper(weight):
    assert (weight.ndim, weight.dtype) == (3, torch.uint8)
    return weight.flip(1)


@decoded_once
def _folded_matrix(weight, scales, *common):
    """One MXFP4 expert's. FlashInfer has folded its scales into tiles of 64 rows by 4 groups.

    common: for FP8 tokens, 64 times a scale of the whole expert. The others are then exponents above it.
    """
    tiles = scales.view(torch.uint8).unflatten(-1, (4, 4))
    exponents = tiles.permute(0, 3, 2, 1, 4).reshape(len(weight), -1).float()
    return dequantise(weight.flip(0), 2**exponents * common[0] / 64 if common else 2 ** (exponents - 127))


@stands_in(_CORE, "cutlass_fused_moe")
def _cutlass(
    input,
    token_selected_experts,
    token_final_scales,
    fc1_expert_weights,
    fc2_expert_weights,
    quant_scales,
    swiglu_limit,
    ep_rank,
    use_w4_group_scaling,
    output,
):
    assert (token_selected_experts.dtype, token_final_scales.dtype) == (torch.int32, torch.float32)
    assert token_selected_experts.is_contiguous()
    local = len(fc1_expert_weights)

    def multiply(tokens, row, weights, scales):
        if use_w4_group_scaling:
            blocks, *common = (each for each in scales if each.ndim)
            assert {len(each) for each in (blocks, *common)} == {local}
            return tokens @ _folded_matrix(weights[row], blocks[row], *(each[row] for each in common)).T
        before, blocks, after = scales
        return tokens * before @ _swizzled_matrix(weights, blocks, row).T * after[row]

    def expert(row, tokens):
        half = len(quant_scales) // 2
        up_gate = multiply(tokens, row, fc1_expert_weights, quant_scales[:half])
        inner = swiglu(_gate_first(up_gate), None if swiglu_limit is None else swiglu_limit[row])
        return multiply(inner, row, fc2_expert_weights, quant_scales[half:])

    return [output.copy_(mix(input, token_selected_experts - ep_rank * local, token_final_scales, local, expert))]


@stands_in("sglang/srt/layers/moe/flashinfer_cutedsl_moe.py", "flashinfer_cutedsl_moe_masked")
def _cutedsl(
    hidden_states,
    input_global_scale,
    w1,
    w1_blockscale,
    w1_alpha,
    w2,
    a2_global_scale,
    w2_blockscale,
    w2_alpha,
    masked_m,
):
    hidden, scales = hidden_states
    assert (hidden.dtype, scales) == (torch.bfloat16, None)
    output = torch.empty_like(hidden)
    for row, size in enumerate(masked_m):
        tokens = hidden[row, :size].float() * input_global_scale[row]
        inner = swiglu(tokens @ _swizzled_matrix(w1, w1_blockscale, row).T * w1_alpha[row]) * a2_global_scale[row]
        output[row, :size] = inner @ _swizzled_matrix(w2, w2_blockscale, row).T * w2_alpha[row]
    return output


def install():
    import flashinfer
    from flashinfer import fused_moe
    from sglang.srt.layers.moe import flashinfer_cutedsl_moe
    from sglang.srt.layers.moe.moe_runner import flashinfer_cutlass, flashinfer_trtllm

    flashinfer.nvfp4_block_scale_interleave = _interleave
    for name in ("_maybe_get_cached_w3_w1_permute_indices", "get_w2_permute_indices_with_cache"):
        setattr(fused_moe.core, name, lambda _, weight, *__, **___: _reversed_rows(weight))
    fused_moe.trtllm_fp8_block_scale_routed_moe, fused_moe.trtllm_fp4_block_scale_routed_moe = _trtllm_fp8, _trtllm_fp4
    fused_moe.cutlass_fused_moe, flashinfer_cutlass.is_flashinfer_available = _cutlass, lambda: True
    for module in (fused_moe, fused_moe.prepare):
        module.interleave_moe_weights_for_sm90_mixed_gemm = _interleave_for_hopper
    flashinfer_trtllm.per_token_group_quant_fp8, flashinfer_trtllm.fp4_quantize = _quantise_fp8, _quantise_fp4
    name = "trtllm_fp8_block_scale_routed_moe_out_wrapper"
    setattr(flashinfer_trtllm, name, python_body(getattr(flashinfer_trtllm, name)))
    flashinfer_cutedsl_moe.flashinfer_cutedsl_moe_masked = _cutedsl
