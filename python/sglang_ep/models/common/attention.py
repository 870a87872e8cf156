"""Grouped-query attention with rotary positions, sharded over a replica's ranks."""

import torch
from sglang.srt.layers.linear import QKVParallelLinear, RowParallelLinear
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.rotary_embedding import get_rope
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from torch import nn
from transformers import PretrainedConfig


class GroupedQueryAttention(nn.Module):
    """Attention whose output is this rank's partial sum, which the layer's communicator reduces."""

    def __init__(self, config: PretrainedConfig, index: int, *, scale: float, prefix: str) -> None:
        super().__init__()
        hidden, heads, bias = config.hidden_size, config.num_attention_heads, config.attention_bias
        head_dim = getattr(config, "head_dim", None) or hidden // heads
        self.qkv_proj = QKVParallelLinear(
            hidden,
            head_dim,
            heads,
            config.num_key_value_heads,
            bias,
            prefix=f"{prefix}.qkv_proj",
            parallel_group="attn_tp",
        )
        self.o_proj = RowParallelLinear(
            heads * head_dim,
            hidden,
            bias,
            reduce_results=False,
            prefix=f"{prefix}.o_proj",
            parallel_group="attn_tp",
        )
        rope = config.rope_parameters
        self.rotary_emb = get_rope(head_dim, head_dim, config.max_position_embeddings, rope["rope_theta"], True, rope)
        own_heads, own_kv_heads = self.qkv_proj.num_heads, self.qkv_proj.num_kv_heads
        self.attn = RadixAttention(own_heads, head_dim, scale, own_kv_heads, index, prefix=f"{prefix}.attn")
        self._widths = [count * head_dim for count in (own_heads, own_kv_heads, own_kv_heads)]

    def forward(self, positions: torch.Tensor, hidden: torch.Tensor, forward_batch: ForwardBatch) -> torch.Tensor:
        query, key, value = self.qkv_proj(hidden)[0].split_with_sizes(self._widths, dim=-1)
        query, key = self.rotary_emb(positions, query, key)
        return self.o_proj(self.attn(query, key, value, forward_batch))[0]
