"""Humming's CUDA kernels, in torch. SGLang's runner and Humming's transform of the weights are the real ones."""

import json
from types import SimpleNamespace

import torch

from support.fake_gemms import decoded_once, dequantise, python_body, quantise, swiglu
from support.fake_permutes import routes_by_row
from support.installed import stands_in

_WEIGHT_OPS, _MOE_OPS = "humming/ops/weight.py", "sglang/kernels/ops/moe"
_H100 = SimpleNamespace(name="NVIDIA H100", index=0, sm_version=90, sm_major=9, sm_minor=0, is_ppu=False)


@stands_in(_WEIGHT_OPS, "process_mxfp4_w4a8_weight")
def _shrink(inputs, delta_scale_offsets):
    """Humming rounds a group anew if its scale is under 2**-11 of its expert's largest. No test has such a group."""
    assert (inputs.dtype, bool(delta_scale_offsets.any())) == (torch.int32, False)


@stands_in(_WEIGHT_OPS, "repack_weight")
def _repack(inputs, weight_bits, activation_bits):
    """To Humming's shape, [rows, tiles of inputs, outputs times a tile], but in an order of our own within a tile."""
    assert (inputs.dtype, inputs.is_contiguous(), weight_bits) == (torch.int32, True, 4)
    return inputs.unflatten(2, (-1, 32 // activation_bits)).transpose(1, 2).flatten(2).contiguous()


def untransposed(scales):
    """[groups, outputs] to [outputs, groups]. Humming and Marlin store each 64 outputs as a transposed 8 by 8."""
    return scales.view(torch.uint8).unflatten(1, (-1, 8, 8)).mT.flatten(1).T


@decoded_once
def _matrix(weight, scales, *common):
    """common: the expert's `weight_scale_2`. Where there is one, the scales are exponents above it."""
    packed = weight.unflatten(1, (scales.shape[1], -1)).transpose(0, 1).flatten(1).contiguous().view(torch.uint8)
    exponents = untransposed(scales).float()
    return dequantise(packed, 2**exponents * common[0] if common else 2 ** (exponents - 127))


def _quantise_into(inputs, outputs):
    values, scales = quantise(inputs)
    return values if outputs is None else outputs.copy_(values), scales


def _gemm(
    layer_config,
    inputs,
    input_scale,
    weight,
    weight_scale,
    weight_scale_2,
    outputs,
    sorted_ids,
    expert_ids,
    num_tokens_padded,
    expert_layout,
    top_k,
):
    config = json.loads(layer_config)
    stored = [tensor for tensor in (weight, weight_scale, weight_scale_2) if tensor is not None]
    # Its launcher checks each tensor against what the kernel was compiled for.
    assert {(len(tensor), tensor.is_contiguous()) for tensor in stored} == {(config["num_experts"], True)}
    assert (weight.dtype, weight_scale_2 is not None) == (torch.int32, config["use_fused_e8m0_scale"])
    assert (inputs.dtype == torch.float8_e4m3fn) == (input_scale is not None) == (config["a_dtype"] == "float8e4m3")
    if expert_layout is None:
        groups = routes_by_row(sorted_ids, expert_ids, num_tokens_padded, len(inputs) * top_k)
    else:
        assert (len(expert_layout), len(inputs) % len(weight)) == (len(weight), 0)
        room = len(inputs) // len(weight)
        groups = ((row, row * room + torch.arange(size)) for row, size in enumerate(expert_layout.tolist()) if size)
    for row, routes in groups:
        tokens = dequantise(inputs[routes // top_k], None if input_scale is None else input_scale[routes // top_k])
        outputs[routes] = (tokens @ _matrix(*(tensor[row] for tensor in stored)).T).to(outputs.dtype)


@stands_in(f"{_MOE_OPS}/fused_moe_triton_kernels.py", "act_and_mul_triton")
def _activation(gateup_output, down_input, swiglu_limit):
    down_input.copy_(swiglu(gateup_output, swiglu_limit))


@stands_in(f"{_MOE_OPS}/dsv4.py", "silu_and_mul_masked_post_quant")
def _masked_activation(input, output, output_scale, masked_m, swiglu_limit):
    filled = torch.arange(input.shape[1]) < masked_m[:, None]
    output[filled], output_scale[filled] = quantise(swiglu(input[filled], swiglu_limit))


@stands_in(f"{_MOE_OPS}/moe_fused_mul_sum.py", "moe_fused_mul_sum")
def _weighted_sum(inputs, topk_weights, topk_ids, routed_scaling_factor, outputs):
    weighted = (inputs * topk_weights[..., None]).masked_fill(topk_ids[..., None] < 0, 0)
    outputs.copy_(weighted.sum(dim=1) * (routed_scaling_factor or 1))


def install():
    from humming import ops
    from humming.layer import HummingMethod
    from sglang.kernels.ops.moe import dsv4, fused_moe_triton_kernels
    from sglang.srt.layers.moe.moe_runner import humming

    # Humming 0.1.18 has a module that asks the driver, and has rearranged its operations.
    if hasattr(ops, "process_input"):
        from humming import device

        device._get_device_info_extension = lambda: SimpleNamespace(_DeviceInfo=lambda index: _H100)
        device.DeviceInfo.__new__ = lambda *_: _H100
        ops.humming_gemm = stands_in("humming/ops/gemm.py", "humming_gemm")(_gemm)
        ops.process_input = stands_in("humming/ops/input.py", "process_input")(
            lambda inputs, outputs: (*_quantise_into(inputs, outputs), None)
        )
    else:
        ops.humming_gemm = stands_in("humming/ops/__init__.py", "humming_gemm")(_gemm)
        ops.quant_input = stands_in("humming/ops/input.py", "quant_input")(_quantise_into)
    ops.process_mxfp4_w4a8_weight, ops.repack_weight = _shrink, _repack
    HummingMethod.get_default_tuning_configs = lambda **_: [[0, 2**30, {"block_shape": [16, 128, 128]}]]
    fused_moe_triton_kernels.act_and_mul_triton, dsv4.silu_and_mul_masked_post_quant = _activation, _masked_activation
    humming.moe_fused_mul_sum = _weighted_sum
    humming.humming_moe_runner_core_run = python_body(humming.humming_moe_runner_core_run)
