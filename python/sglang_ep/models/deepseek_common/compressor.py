"""V4's compressor, which pools each block of tokens into one KV entry, and the indexer that picks among entries."""

from typing import TYPE_CHECKING

import torch
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.linear import MergedColumnParallelLinear, ReplicatedLinear
from torch import nn
from transformers import PretrainedConfig

from sglang_ep.layers.compressed.inputs import Compression, Selection, blocks_pooled
from sglang_ep.models.deepseek_common.rotary import Rotary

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
