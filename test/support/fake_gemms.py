"""The CUDA kernels under SGLang's DeepGEMM and Triton runners, in torch. The runners are the real ones."""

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


def decoded_once(decode):
    """Decoding an expert takes longer than using it. So results are kept, by the bytes that they were decoded from."""
    kept = {}

    @functools.wraps(decode)
    def decoded(*tensors):
        key = tuple(
            (each.shape, each.dtype, hash(each.flatten().view(torch.uint8).numpy().tobytes())) for each in tensors
        )
        if key not in kept:
            if len(kept) > 256:
                kept.clear()
            kept[key] = decode(*tensors)
        return kept[key]

    return decoded


matrix = decoded_once(dequantise)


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
        first, second = (
            w[row].float() if scales is None else matrix(w[row], scales[row]) for w, scales in (gate_up, down)
        )
        return swiglu(tokens @ first.T, limit) @ second.T

    return mix(hidden, ids, weights, len(down[0]), expert)


@stands_in("sglang/kernels/ops/quantization/fp8_kernel.py", "sglang_per_token_group_quant_fp8")
def per_token_group_quant(x, group_size):
    assert group_size == 128
    assert x.is_contiguous()
    return quantise(x)


def _check_operands(a, b, d):
    """DeepGEMM's own conditions. It takes int8 for packed FP4."""
    assert (a[0].dtype, a[1].dtype, d.dtype) == (torch.float8_e4m3fn, torch.float32, torch.bfloat16)
    fp4_on_blackwell = b[0].dtype == torch.int8 and torch.cuda.get_device_capability()[0] in (10, 12)
    assert b[0].dtype == torch.float8_e4m3fn or fp4_on_blackwell, "DeepGEMM takes FP4 weights only on Blackwell"
    assert a[0].stride(-1) == b[0].stride(-1) == d.stride(-1) == 1
    assert d.shape[-1] == b[0].shape[-2]


@stands_in("deep_gemm/__init__.py", "fp8_fp4_gemm_nt")
def _dense_fp8(a, b, d):
    _check_operands(a, b, d)
    d.copy_(dequantise(*a) @ matrix(*b).T)


@stands_in("deep_gemm/__init__.py", "m_grouped_fp8_fp4_gemm_nt_contiguous")
def _contiguous_fp8(a, b, d, grouped_layout):
    _check_operands(a, b, d)
    _contiguous(dequantise(*a), lambda row: matrix(b[0][row], b[1][row]), d, grouped_layout)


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
    _check_operands(a, b, d)
    assert masked_m.dtype == torch.int32
    for out, size, x, x_scales, *weights in zip(d, masked_m, *a, *b, strict=True):
        if size:
            out[:size] = dequantise(x[:size], x_scales[:size]) @ matrix(*weights).T


@stands_in(f"{_RUNNERS}/deep_gemm.py", "_varlen_deep_gemm_silu_mul_quant")
def _masked_activation(gateup_output, swiglu_limit):
    return quantise(swiglu(gateup_output, swiglu_limit))


@stands_in("sglang/kernels/ops/activation/silu_and_mul_clamp.py", "silu_and_mul_clamp")
def clamped_activation(input, output, swiglu_limit):
    output.copy_(swiglu(input, swiglu_limit))


@stands_in("sglang/kernels/ops/activation/activation.py", "silu_and_mul")
def activation(input, out):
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


def install():
    from sglang.kernels.ops.quantization import fp8_kernel
    from sglang.srt.layers import deep_gemm_wrapper
    from sglang.srt.layers.moe.moe_runner import deep_gemm
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
    from sglang.srt.layers.quantization import unquant

    deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM, deep_gemm_wrapper.DEEPGEMM_NEED_TMA_ALIGNED_SCALES = True, False
    deep_gemm_wrapper.compile_utils._maybe_compile_deep_gemm_one_type_all = lambda *_: None
    deep_gemm_wrapper.entrypoint._ensure_cuda = lambda tensors: tensors
    deep_gemm_wrapper.entrypoint.deep_gemm = deep_gemm_wrapper.compile_utils.deep_gemm = SimpleNamespace(
        fp8_gemm_nt=_dense_fp8,
        m_grouped_fp8_gemm_nt_contiguous=_contiguous_fp8,
        m_grouped_bf16_gemm_nt_contiguous=_contiguous_bf16,
        fp8_m_grouped_gemm_nt_masked=_masked_fp8,
        get_mk_alignment_for_contiguous_layout=lambda: 128,
        get_num_sms=lambda: 132,
        set_num_sms=lambda _: None,
    )
    fp8_kernel.sglang_per_token_group_quant_fp8 = per_token_group_quant
    deep_gemm.silu_and_mul_clamp, deep_gemm._legacy_silu_and_mul = clamped_activation, activation
    deep_gemm._varlen_deep_gemm_silu_mul_quant = _masked_activation
    fused_moe._prepare_fused_moe_run, fused_moe._fused_moe_kernel_sequence = _prepare_triton, _run_triton
    fused_moe.inplace_fused_experts = python_body(fused_moe.inplace_fused_experts)
    fused_moe.outplace_fused_experts = python_body(fused_moe.outplace_fused_experts)
    method = unquant.UnquantizedFusedMoEMethod
    method.forward = method.forward_cuda
