"""SGLang's attention over MLA's cache, which has one latent and one rotary key for each token."""

import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.models.deepseek_common.utils import FORWARD_ABSORB_CORE_ATTENTION_BACKENDS


class LatentCacheAttention(RadixAttention):
    def __init__(self, heads: int, latent_size: int, rotary_size: int, scale: float, index: int, prefix: str) -> None:
        super().__init__(heads, latent_size + rotary_size, scale, 1, index, v_head_dim=latent_size, prefix=prefix)

    def forward(
        self,
        query: torch.Tensor,
        query_rotary: torch.Tensor,
        latent: torch.Tensor,
        key_rotary: torch.Tensor,
        forward_batch: ForwardBatch,
    ) -> torch.Tensor:
        """Each is [tokens, heads or 1, its size]. Returns [tokens, heads, latent_size]."""
        backend, decoding = get_attn_backend(), forward_batch.forward_mode.is_decode_or_idle()
        name = backend.decode_attention_backend_str if decoding else backend.prefill_attention_backend_str
        # Some of SGLang's backends take the rotary parts on their own, and the others take whole rows.
        if name in FORWARD_ABSORB_CORE_ATTENTION_BACKENDS:
            mixed = super().forward(query, latent, latent, forward_batch, q_rope=query_rotary, k_rope=key_rotary)
        else:
            whole_query, key = torch.cat([query, query_rotary], dim=-1), torch.cat([latent, key_rotary], dim=-1)
            mixed = super().forward(whole_query, key, latent, forward_batch)
        return mixed.view(query.shape)
