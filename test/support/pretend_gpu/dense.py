"""The kernels outside the experts and attention: norms, the router's product, and V4's hyper-connections."""

import torch
from sglang.kernels.ops.layernorm import mhc
from sglang.srt.models import deepseek_v4
from torch.nn.functional import rms_norm

from support import fake_gemms
from support.installed import stands_in

_OPS = "sglang/kernels/ops"
_MHC = f"{_OPS}/layernorm/mhc.py"


def _normed(x, weight, eps):
    return x if weight is None else rms_norm(x.float(), x.shape[-1:], weight.float(), eps).to(x.dtype)


# SGLang's kernel library, which not every environment has, takes these two from FlashInfer.
@stands_in("flashinfer/norm/__init__.py", "rmsnorm")
def _norm(input, weight, eps):
    return _normed(input, weight, eps)


@stands_in("flashinfer/norm/__init__.py", "fused_add_rmsnorm")
def _add_and_norm(input, residual, weight, eps):
    input.copy_(_normed(residual.add_(input), weight, eps))


@stands_in(f"{_OPS}/layernorm/fused_eh_norm.py", "fused_eh_norm")
def _drafts_norms(inputs_embeds, previous_hidden, enorm_weight, hnorm_weight, eps):
    return torch.cat((_normed(inputs_embeds, enorm_weight, eps), _normed(previous_hidden, hnorm_weight, eps)), dim=1)


@stands_in(f"{_OPS}/gemm/tiny_gemm.py", "tiny_gemm_bf16")
def _router_product(x, w, out_dtype):
    return (x.float() @ w.float().T).to(out_dtype)


@stands_in(_MHC, "mhc_pre")
def _mix_streams(
    residual,
    fn,
    hc_scale,
    hc_base,
    rms_eps,
    hc_pre_eps,
    hc_sinkhorn_eps,
    hc_post_mult_value,
    sinkhorn_repeat,
    norm_weight,
    norm_eps,
):
    numbers = rms_eps, hc_pre_eps, hc_sinkhorn_eps, hc_post_mult_value, sinkhorn_repeat
    post, mixing, x = mhc._mhc_pre_torch(residual, fn, hc_scale, hc_base, *numbers)
    return post, mixing, _normed(x, norm_weight, norm_eps)


def _add_and_mix_streams(x, residual, post_layer_mix, comb_res_mix, *args, tile_n=None, **options):
    residual = _add_to_streams(x, residual, post_layer_mix, comb_res_mix)
    return residual, *_mix_streams(residual, *args, **options)


@stands_in(_MHC, "mhc_post")
def _add_to_streams(x, residual, post_layer_mix, comb_res_mix):
    return mhc._mhc_post_torch(x, residual, post_layer_mix.view(*residual.shape[:2], 1), comb_res_mix)


@stands_in(f"{_OPS}/layernorm/mhc_head.py", "fused_hc_head")
def _join_streams(x, hc_fn, hc_scale, hc_base, norm_eps, hc_eps):
    return deepseek_v4.hc_head_torch(x, hc_fn, hc_scale, hc_base, norm_eps=norm_eps, hc_eps=hc_eps)


@stands_in(f"{_OPS}/attention/clamp_position.py", "clamp_position_cuda")
def _last_positions(seq_lens):
    return (seq_lens - 1).clamp(min=0)


@stands_in(_MHC, "hc_broadcast")
def _fork_streams(x, hc_mult):
    return x[:, None].repeat(1, hc_mult, 1)


# By a name under which SGLang has the kernel.
STAND_INS = {
    "sglang.srt.layers.layernorm.rmsnorm": _norm,
    "sglang.srt.layers.layernorm.fused_add_rmsnorm": _add_and_norm,
    "sglang.srt.layers.activation.silu_and_mul": fake_gemms.activation,
    "sglang.srt.models.deepseek_v2.silu_and_mul_clamp": fake_gemms.clamped_activation,
    "sglang.srt.models.deepseek_v2.tiny_gemm_bf16": _router_product,
    "sglang.kernels.ops.layernorm.fused_eh_norm.fused_eh_norm": _drafts_norms,
    "sglang.kernels.ops.attention.clamp_position.clamp_position_cuda": _last_positions,
    "sglang.kernels.ops.layernorm.mhc.hc_broadcast": _fork_streams,
    "sglang.kernels.ops.layernorm.mhc.mhc_pre": _mix_streams,
    "sglang.kernels.ops.layernorm.mhc.mhc_post": _add_to_streams,
    "sglang.kernels.ops.layernorm.mhc.mhc_fused_post_pre": _add_and_mix_streams,
    "sglang.kernels.ops.layernorm.mhc.prewarm_mhc_pre": lambda **_: None,
    "sglang.kernels.ops.layernorm.mhc_head.fused_hc_head": _join_streams,
    "sglang.srt.layers.quantization.fp8_utils.sglang_per_token_group_quant_fp8": fake_gemms.per_token_group_quant,
}
