"""MiniMax-M2's attention has a norm that SGLang runs only on CUDA. It has nothing to do with the experts."""

from torch.nn.functional import rms_norm


def minimax_norm_in_torch():
    """For ranks that each have all the heads."""
    from sglang.srt.models.minimax_m2 import MiniMaxM2QKRMSNorm

    def forward(norm, q, k):
        pairs = ((q, norm._q_norm), (k, norm._k_norm))
        return tuple(rms_norm(values, values.shape[1:], own.weight, norm._eps) for values, own in pairs)

    MiniMaxM2QKRMSNorm.forward = forward
