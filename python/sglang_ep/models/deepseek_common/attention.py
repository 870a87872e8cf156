"""The parts of DeepSeek's attention: rotary positions, MLA's cache, and V4's compressor."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.linear import MergedColumnParallelLinear, ReplicatedLinear
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.models.deepseek_common.utils import FORWARD_ABSORB_CORE_ATTENTION_BACKENDS
from torch import nn
from transformers import PretrainedConfig

from sglang_ep.layers.compressed.pool import Compression, Selection, blocks_pooled

# Rotary positions, plain or stretched by YaRN. Angles are computed for each batch: a table for V4 would be huge.


def rope_type(rope: Mapping[str, Any]) -> str:
    return str(rope.get("rope_type") or rope.get("type") or "default")


def yarn_gain(rope: Mapping[str, Any], strength: float) -> float:
    """What YaRN scales queries and keys by, to keep attention as sharp over a longer context."""
    return 1 + 0.1 * strength * math.log(max(rope["factor"], 1)) if rope_type(rope) == "yarn" else 1


class Rotary(nn.Module):
    """rope: a config's `rope_parameters`. interleaved: channels pair as (0, 1), not as (0, size / 2)."""

    inv_freq: torch.Tensor

    def __init__(self, size: int, rope: Mapping[str, Any], interleaved: bool = True) -> None:
        super().__init__()
        pairs = torch.arange(size // 2, dtype=torch.float32)
        frequencies = 1 / rope["rope_theta"] ** (2 * pairs / size)
        self._gain = 1.0
        if rope_type(rope) == "yarn":
            fast, slow = _yarn_band(size, rope)
            frequencies = frequencies.lerp(frequencies / rope["factor"], ((pairs - fast) / (slow - fast)).clamp(0, 1))
            self._gain = rope.get("attention_factor") or _rotary_gain(rope)
        # By this name, SGLang's weights checker knows that no checkpoint has it, and does not overwrite it.
        self.register_buffer("inv_freq", frequencies, persistent=False)
        self._interleaved = interleaved

    def freqs_cis(self, positions: torch.Tensor) -> torch.Tensor:
        """positions: [tokens]. Returns complex [tokens, 1, size / 2]."""
        angles = positions[:, None, None].float() * self.inv_freq
        return torch.polar(torch.full_like(angles, self._gain), angles)

    def forward(self, x: torch.Tensor, freqs_cis: torch.Tensor) -> torch.Tensor:
        """Rotate the last `size` channels of x, [tokens, heads, channels]. They come back interleaved."""
        size = 2 * freqs_cis.shape[-1]
        kept, rotary = x.split_with_sizes([x.shape[-1] - size, size], dim=-1)
        real, imaginary = (rotary[..., 0::2], rotary[..., 1::2]) if self._interleaved else rotary.chunk(2, dim=-1)
        rotated = torch.view_as_real(torch.complex(real.float(), imaginary.float()) * freqs_cis)
        return torch.cat([kept, rotated.flatten(-2).to(x.dtype)], dim=-1)


def _yarn_band(size: int, rope: Mapping[str, Any]) -> tuple[float, float]:
    """Pairs before the band rotate often enough within the trained context to be kept. Those after it are slowed."""

    def pair_with(turns: float) -> float:
        return size / 2 * math.log(rope["original_max_position_embeddings"] / (math.tau * turns), rope["rope_theta"])

    fast, slow = pair_with(rope.get("beta_fast") or 32), pair_with(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, size - 1)
    return fast, slow if slow != fast else slow + 1e-3


def _rotary_gain(rope: Mapping[str, Any]) -> float:
    """The softmax's scale already applies `mscale_all_dim`'s gain to every channel, so it is divided out here."""
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return yarn_gain(rope, rope["mscale"]) / yarn_gain(rope, rope["mscale_all_dim"])
    return yarn_gain(rope, 1)


# SGLang's attention over MLA's cache, which has one latent and one rotary key for each token.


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


# V4's compressor, which pools each block of tokens into one KV entry, and the indexer that picks among entries.


if TYPE_CHECKING:
    from sglang.srt.layers.quantization.base_config import QuantizationConfig


class Compressor(nn.Module):
    """Each channel of an entry is a softmax-weighted mean over its tokens.

    Where entries overlap, a token has two sets of values and gates: for the next block's entry, then for its own.
    """

    def __init__(self, config: PretrainedConfig, ratio: int, size: int, rotary: Rotary) -> None:
        super().__init__()
        self._ratio, self._blocks = ratio, blocks_pooled(ratio)
        width = self._blocks * size
        self.kv_gate_proj = MergedColumnParallelLinear(
            config.hidden_size, [width, width], bias=False, parallel_group="replicated"
        )
        self.position_bias = nn.Parameter(torch.empty(ratio, width, dtype=torch.float32), requires_grad=False)
        self.kv_norm = RMSNorm(size, eps=config.rms_norm_eps)
        self.rotary = rotary

    def forward(self, hidden: torch.Tensor) -> Compression:
        return Compression(self.kv_gate_proj(hidden)[0], self._pool)

    def _pool(self, raw: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
        values, gates = raw.float().unflatten(1, (self._blocks, self._ratio)).chunk(2, dim=-1)
        # From block b, take set b of the values and gates. Both become [entries, ratio, size, blocks].
        values, gates = (
            part.unflatten(-1, (self._blocks, -1)).diagonal(dim1=1, dim2=3)
            for part in (values, gates + self.position_bias)
        )
        # The first entry has no block before its own.
        gates[..., :-1].masked_fill_(starts.view(-1, 1, 1, 1) == 0, -torch.inf)
        weights = (gates - gates.logsumexp(dim=(1, 3), keepdim=True)).exp()
        entries = self.kv_norm((weights * values).sum(dim=(1, 3)).to(self.kv_norm.weight.dtype))
        return self.rotary(entries[:, None], self.rotary.freqs_cis(starts))[:, 0]


class Indexer(nn.Module):
    """Picks the compressed entries that each token attends to.

    Replicated, so all ranks pick the same entries. Only the scores' order matters, so none is scaled.
    """

    def __init__(
        self, config: PretrainedConfig, ratio: int, rotary: Rotary, quant: "QuantizationConfig | None", prefix: str
    ) -> None:
        super().__init__()
        self._heads, self._count = config.index_n_heads, config.index_topk
        self.compressor = Compressor(config, ratio, config.index_head_dim, rotary)
        self.q_b_proj = ReplicatedLinear(
            config.q_lora_rank,
            self._heads * config.index_head_dim,
            bias=False,
            quant_config=quant,
            prefix=f"{prefix}.q_b_proj",
        )
        self.weights_proj = ReplicatedLinear(config.hidden_size, self._heads, bias=False)

    def forward(self, hidden: torch.Tensor, low_rank_query: torch.Tensor, freqs_cis: torch.Tensor) -> Selection:
        query = self.compressor.rotary(self.q_b_proj(low_rank_query)[0].unflatten(1, (self._heads, -1)), freqs_cis)
        return Selection(self.compressor(hidden), query, self.weights_proj(hidden)[0], self._count)
