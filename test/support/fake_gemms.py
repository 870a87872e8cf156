"""The CUDA kernels under SGLang's three runners, in torch. The runners and quantisation methods are the real ones."""

import functools
import inspect
from types import SimpleNamespace

import torch
from torch.nn.functional import silu

from support.installed import stands_in

_RUNNERS = "sglang/srt/layers/moe/moe_runner"
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def python_body(custom_op):
    """SGLang registers its custom ops for no CPU tensors."""
    return getattr(custom_op, "op_func", None) or inspect.unwrap(custom_op)


def quantise(x):
    groups = x.float().unflatten(-1, (-1, 128))
    scales = groups.abs().amax(dim=-1).clamp(min=1e-10) / 448
    return (groups / scales[..., None]).flatten(-2).to(torch.float8_e4m3fn), scales


def dequantise(values, scales=None):
    """One matrix, with a scale for each block of whatever size. FP4 has two values to a byte."""
    if values.dtype in (torch.int8, torch.uint8):
        codes = values.view(torch.uint8).long()
        values = FP4_VALUES[torch.stack((codes & 15, codes >> 4), dim=-1).flatten(-2)]
    if scales is None or not len(values):
        return values.float()
    rows, columns = (size // blocks for size, blocks in zip(values.shape, scales.shape, strict=True))
    return (values.float().reshape(len(scales), rows, -1, columns) * scales.float()[:, None, :, None]).view(
        values.shape
    )


def swiglu(gate_up, limit=None):
    gate, up = gate_up.float().chunk(2, dim=-1)
    return silu(gate.clamp(max=limit)) * up.clamp(-limit, limit) if limit else silu(gate) * up


def mix(hidden, rows, weights, local_rows, expert):
    """expert(row, tokens) gives one row's output. Routes to any other row than the local ones are skipped."""
    total = torch.zeros(hidden.shape, dtype=torch.float32)
    for row in range(local_rows):
        tokens, columns = (rows == row).nonzero(as_tuple=True)
        if len(tokens):
            total.index_add_(0, tokens, weights[tokens, columns, None] * expert(row, hidden[tokens].float()))
    return total


def _experts(hidden, ids, weights, gate_up, down, limit):
    """gate_up, down: (weights, scales)."""
    assert ((ids >= -1) & (ids < len(down[0]))).all()

    def expert(row, tokens):
        first, second = (dequantise(w[row], None if scales is None else scales[row]) for w, scales in (gate_up, down))
        return swiglu(tokens @ first.T, limit) @ second.T

    return mix(hidden, ids, weights, len(down[0]), expert)


@stands_in("sglang/kernels/ops/quantization/fp8_kernel.py", "sglang_per_token_group_quant_fp8")
def per_token_group_quant(x, group_size):
    assert group_size == 128
    assert x.is_contiguous()
    return quantise(x)


@stands_in("deep_gemm/__init__.py", "m_grouped_fp8_fp4_gemm_nt_contiguous")
def _contiguous_fp8(a, b, d, grouped_layout):
    assert (a[0].dtype, a[1].dtype) == (torch.float8_e4m3fn, torch.float32)
    _contiguous(dequantise(*a), functools.cache(lambda row: dequantise(b[0][row], b[1][row])), d, grouped_layout)


@stands_in("deep_gemm/__init__.py", "m_grouped_bf16_gemm_nt_contiguous")
def _contiguous_bf16(a, b, d, grouped_layout):
    assert a.dtype == b.dtype == torch.bfloat16
    _contiguous(a.float(), lambda row: b[row].float(), d, grouped_layout)


def _contiguous(a, weights_of, d, layout):
    """As the kernel does, a block of 128 rows takes the weights that its first row names."""
    assert (layout.dtype, len(layout), len(a) % 128) == (torch.int32, len(a), 0)
    assert layout.is_contiguous()
    for start in range(0, len(a), 128):
        d[start : start + 128] = a[start : start + 128] @ weights_of(int(layout[start])).T


@stands_in("deep_gemm/__init__.py", "m_grouped_fp8_fp4_gemm_nt_masked")
def _masked_fp8(a, b, d, masked_m):
    for out, size, x, x_scales, *weights in zip(d, masked_m, *a, *b, strict=True):
        if size:
            out[:size] = dequantise(x[:size], x_scales[:size]) @ dequantise(*weights).T


@stands_in(f"{_RUNNERS}/deep_gemm.py", "_varlen_deep_gemm_silu_mul_quant")
def _masked_activation(gateup_output, swiglu_limit):
    return quantise(swiglu(gateup_output, swiglu_limit))


@stands_in("sglang/kernels/ops/activation/silu_and_mul_clamp.py", "silu_and_mul_clamp")
def clamped_activation(input, output, swiglu_limit):
    output.copy_(swiglu(input, swiglu_limit))


@stands_in("sglang/kernels/ops/activation/activation.py", "silu_and_mul")
def _activation(input, out):
    out.copy_(swiglu(input))


@stands_in(f"{_RUNNERS}/triton_utils/fused_moe.py", "_prepare_fused_moe_run")
def _prepare_triton():
    return {}, None, False, False, None, None, None


@stands_in(f"{_RUNNERS}/triton_utils/fused_moe.py", "_fused_moe_kernel_sequence")
def _run_triton(
    hidden_states,
    w1,
    w2,
    w1_scale,
    w2_scale,
    topk_weights,
    topk_ids,
    routed_scaling_factor,
    filter_expert,
    swiglu_limit,
    inplace,
):
    assert (hidden_states.dtype, topk_ids.dtype, filter_expert) == (torch.bfloat16, torch.int32, True)
    total = _experts(hidden_states.float(), topk_ids, topk_weights, (w1, w1_scale), (w2, w2_scale), swiglu_limit)
    return (hidden_states if inplace else torch.empty_like(hidden_states)).copy_(total * (routed_scaling_factor or 1))


@stands_in("sglang/srt/layers/quantization/humming_utils.py", "prepare_humming_moe_layer")
def _prepare_humming(layer):
    """Leaves the weights packed as they came, and describes them as Humming does."""
    from humming.config import config
    from humming.layer import HummingLayerMeta
    from sglang.srt.layers.quantization.humming_utils import configure_humming_deepep_dispatch

    config.current_device = SimpleNamespace(sm_version=90, is_ppu=False)
    configure_humming_deepep_dispatch(layer)
    types = {"a_dtype": "float8e4m3", "b_dtype": "float4e2m1", "c_dtype": "bfloat16", "bs_dtype": "float8e8m0"}
    sizes = {"shape_n": 256, "shape_k": 128, "input_scale_group_size": 128, "weight_scale_group_size": 32}
    layer.humming_metas = {
        name: HummingLayerMeta(sublayer_name=name, num_experts=layer.num_local_experts, **types, **sizes)
        for name in ("w13", "w2")
    }


@stands_in(f"{_RUNNERS}/humming.py", "humming_moe_runner_core_run")
def _run_humming(
    moe_runner_id, hidden_states, hidden_states_scale, topk_ids, topk_weights, apply_routed_scaling_factor
):
    from sglang.srt.layers.moe.moe_runner.humming import HummingRunnerCore

    core = HummingRunnerCore.runner_cores[moe_runner_id]
    layer, hidden = core.layer, dequantise(hidden_states, hidden_states_scale)
    for meta in layer.humming_metas.values():
        # Its launcher checks each tensor against the number that the kernel was compiled for.
        sizes = {len(getattr(layer, name)) for name in (meta.weight_name, meta.weight_scale_name)}
        assert sizes == {meta.num_experts} == {core.num_experts} != {core.global_num_experts}
    matrices = (layer.w13_weight, layer.w13_weight_scale), (layer.w2_weight, layer.w2_weight_scale)
    total = _experts(hidden, topk_ids, topk_weights, *matrices, core.swiglu_limit)
    return (total * ((apply_routed_scaling_factor and core.config.routed_scaling_factor) or 1)).bfloat16()


def install():
    from sglang.kernels.ops.quantization import fp8_kernel
    from sglang.srt.layers import deep_gemm_wrapper
    from sglang.srt.layers.moe.moe_runner import deep_gemm, humming
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
    from sglang.srt.layers.quantization import humming_utils, unquant

    deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM, deep_gemm_wrapper.DEEPGEMM_NEED_TMA_ALIGNED_SCALES = True, False
    deep_gemm_wrapper.compile_utils._maybe_compile_deep_gemm_one_type_all = lambda *_: None
    deep_gemm_wrapper.entrypoint._ensure_cuda = lambda tensors: tensors
    deep_gemm_wrapper.entrypoint.deep_gemm = deep_gemm_wrapper.compile_utils.deep_gemm = SimpleNamespace(
        m_grouped_fp8_gemm_nt_contiguous=_contiguous_fp8,
        m_grouped_bf16_gemm_nt_contiguous=_contiguous_bf16,
        fp8_m_grouped_gemm_nt_masked=_masked_fp8,
        get_mk_alignment_for_contiguous_layout=lambda: 128,
        get_num_sms=lambda: 132,
        set_num_sms=lambda _: None,
    )
    fp8_kernel.sglang_per_token_group_quant_fp8 = per_token_group_quant
    deep_gemm.silu_and_mul_clamp, deep_gemm._legacy_silu_and_mul = clamped_activation, _activation
    deep_gemm._varlen_deep_gemm_silu_mul_quant = _masked_activation
    fused_moe._prepare_fused_moe_run, fused_moe._fused_moe_kernel_sequence = _prepare_triton, _run_triton
    fused_moe.inplace_fused_experts = python_body(fused_moe.inplace_fused_experts)
    fused_moe.outplace_fused_experts = python_body(fused_moe.outplace_fused_experts)
    humming_utils.prepare_humming_moe_layer, humming.humming_moe_runner_core_run = _prepare_humming, _run_humming
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    method = unquant.UnquantizedFusedMoEMethod
    method.forward = method.forward_cuda
