"""DeepGEMM's MegaMoE over gloo. It reads the weights in the layouts that SGLang's own code has built."""

import sys
from types import SimpleNamespace

import torch
import torch.distributed as dist

from support.fake_gemms import dequantise, mix, swiglu
from support.installed import stands_in

_TOP, _MEGA = "deep_gemm/__init__.py", "deep_gemm/mega/__init__.py"


@stands_in(_TOP, "get_symm_buffer_for_mega_moe")
def _buffer(group, num_experts):
    """Lists stand for its tensors, since they take a batch of any size."""
    return SimpleNamespace(group=group, num_experts=num_experts, x=[], x_sf=None, topk_idx=[], topk_weights=[])


@stands_in("sglang/kernels/ops/moe/dsv4.py", "mega_moe_pre_dispatch")
def _pre_dispatch(x, topk_idx, topk_weights, buf_x, buf_topk_idx, buf_topk_weights, topk_weight_scale=1):
    assert (topk_idx.dtype, topk_weights.dtype) == (torch.int32, torch.float32)
    buf_x[:], buf_topk_idx[:], buf_topk_weights[:] = [x], [topk_idx], [topk_weights * topk_weight_scale]


@stands_in(_TOP, "mega_moe_pre_dispatch_sm90")
def _pre_dispatch_sm90(x, topk_idx, topk_weights, buf_x, buf_topk_idx, buf_topk_weights, routed_scaling_factor):
    _pre_dispatch(x, topk_idx, topk_weights * routed_scaling_factor, buf_x, None, buf_topk_idx, buf_topk_weights)


@stands_in(_TOP, "transform_sf_into_required_layout")
def _pack_scales(sf):
    """Four exponents to an int32, and column-major, so that an expert's scales are not contiguous."""
    return (sf.float().log2() + 127).to(torch.uint8).view(torch.int32).mT.contiguous().mT


def _unpack_scales(packed):
    """One expert's, whose rows SGLang has transposed within each 128."""
    rows = packed.unflatten(0, (-1, 32, 4)).transpose(1, 2).flatten(0, 2)
    return 2.0 ** (rows.flatten().view(torch.uint8).view(len(rows), -1).float() - 127)


def _in_halves(matrix):
    """The gate's rows and the up projection's alternate in eights."""
    return matrix.unflatten(0, (-1, 2, 8)).transpose(0, 1).flatten(0, 2)


def _run(y, buffer, local_rows, matrices, limit):
    group = buffer.group
    everyone = [None] * group.size()
    dist.all_gather_object(everyone, (*buffer.x, *buffer.topk_idx, *buffer.topk_weights), group=group)
    hidden, ids, weights = (torch.cat(parts) for parts in zip(*everyone, strict=True))
    assert buffer.num_experts == local_rows * group.size()
    assert ((ids >= -1) & (ids < buffer.num_experts)).all()

    def expert(row, tokens):
        first, second = matrices(row)
        return swiglu(tokens @ first.T, limit) @ second.T

    total = mix(hidden, ids - group.rank() * local_rows, weights, local_rows, expert)
    dist.all_reduce(total, group=group)
    own = total.split([len(parts[0]) for parts in everyone])[group.rank()]
    y[: len(own)] = own


@stands_in(_TOP, "fp8_mega_moe")
def _fp8(y, l1_weights, l2_weights, sym_buffer, activation_clamp):
    (w13, s13), (w2, s2) = l1_weights, l2_weights

    def matrices(row):
        return dequantise(_in_halves(w13[row]), s13[row]), dequantise(w2[row], s2[row])

    _run(y, sym_buffer, len(w13), matrices, activation_clamp)


@stands_in(_MEGA, "fp8_fp4_mega_moe")
def _fp4(y, l1_weights, l2_weights, sym_buffer, activation_clamp):
    def matrices(row):
        first, second = (dequantise(w[row], _unpack_scales(scales[row])) for w, scales in (l1_weights, l2_weights))
        return _in_halves(first), second

    _run(y, sym_buffer, len(l1_weights[0]), matrices, activation_clamp)


def install():
    from sglang.srt.layers.moe import mega_moe

    mega_moe.mega_moe_pre_dispatch, mega_moe._mega_moe_max_num_sms = _pre_dispatch, lambda *_: None
    # SGLang 1.0 would pass this hint, which the installed DeepGEMM is too old to take.
    mega_moe._mega_moe_global_tokens_hint = lambda _: None
    # The real package does not import without a GPU.
    sys.modules["deep_gemm"] = SimpleNamespace(
        get_symm_buffer_for_mega_moe=_buffer,
        get_num_sms=lambda: 132,
        transform_sf_into_required_layout=_pack_scales,
        mega_moe_pre_dispatch_sm90=_pre_dispatch_sm90,
        fp8_mega_moe=_fp8,
        fp8_fp4_mega_moe=_fp4,
    )
