"""The `compressed` attention backend: caches the new tokens, compresses the blocks that they complete, and attends."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from torch import Tensor

from sglang_ep.kernels.gathered_attention import Keys, attend, best_entries
from sglang_ep.layers.compressed.pool import CompressedPool, Compression, Selection, blocks_pooled

# Which cache rows a batch writes and reads. They depend on the batch alone, so all layers share them.


@dataclass(frozen=True)
class EntryRows:
    """The rows for one compression ratio. An entry is closed (written) by the last token of its block.

    closed: [closing] the rows of the new entries; starts: [closing] each one's first position.
    pooled: [closing, pooled tokens] the window rows that each is made from, oldest first.
    of_request: [requests, most entries] each one's entries, in order; seen: [tokens] how many a token may see.
    """

    closed: Tensor
    starts: Tensor
    pooled: Tensor
    of_request: Tensor
    seen: Tensor


@dataclass(frozen=True)
class BatchRows:
    """request_of: [tokens]; window: [tokens, window] rows, the token's own first; window_seen: [tokens]."""

    request_of: Tensor
    window: Tensor
    window_seen: Tensor
    entries: dict[int, EntryRows]

    @classmethod
    def plan(
        cls, pool: CompressedPool, req_to_token: Tensor, requests: Tensor, lengths: Tensor, new: Tensor
    ) -> "BatchRows":
        """requests: [batch] rows of `req_to_token`; lengths: [batch], the `new` [batch] tokens included."""
        request_of = torch.repeat_interleave(new)
        positions = torch.arange(len(request_of), device=new.device) + (lengths - new.cumsum(0))[request_of]
        table_rows, longest = requests[request_of], int(lengths.max())

        def recent(tokens: Tensor | slice, count: int) -> Tensor:
            """The window rows of the last `count` positions, newest first. Position 0 stands for any before it."""
            earlier = (positions[tokens, None] - torch.arange(count, device=new.device)).clamp_(min=0)
            return pool.translate_loc_from_full_to_swa(req_to_token[table_rows[tokens, None], earlier].long()).long()

        entries = {}
        for ratio in pool.present_ratios:
            closing = ((positions + 1) % ratio == 0).nonzero().flatten()
            # A page holds whole blocks, so an entry's row is the location of any of its tokens // ratio.
            entries[ratio] = EntryRows(
                closed=req_to_token[table_rows[closing], positions[closing]].long() // ratio,
                starts=positions[closing] + 1 - ratio,
                pooled=recent(closing, blocks_pooled(ratio) * ratio).flip(1),
                of_request=req_to_token[requests, : longest // ratio * ratio : ratio].long() // ratio,
                seen=(positions + 1) // ratio,
            )
        return cls(request_of, recent(slice(None), min(pool.sliding_window, longest)), positions + 1, entries)


# The `compressed` attention backend: caches the new tokens, compresses the blocks that they complete, and attends.


if TYPE_CHECKING:
    from sglang.srt.layers.radix_attention import RadixAttention
    from sglang.srt.model_executor.model_runner import ModelRunner


class CompressedAttention(AttentionBackend):
    """Prefill and decode are one path, batched over requests. Its shapes vary, so it cannot be graph-captured."""

    def __init__(self, model_runner: "ModelRunner") -> None:
        super().__init__()
        self.req_to_token_pool = model_runner.req_to_token_pool
        self.token_to_kv_pool: CompressedPool = model_runner.token_to_kv_pool

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        """The length of the dummy requests that pad a DP batch."""
        return 1

    get_cpu_graph_seq_len_fill_value = get_cuda_graph_seq_len_fill_value

    def init_forward_metadata(self, forward_batch: ForwardBatch) -> None:
        if forward_batch.forward_mode.is_idle():
            return
        lengths = forward_batch.seq_lens.long()
        new = torch.ones_like(lengths)
        if not forward_batch.forward_mode.is_decode():
            new = forward_batch.extend_seq_lens.long()
        table, requests = self.req_to_token_pool.req_to_token, forward_batch.req_pool_indices
        self._rows = BatchRows.plan(self.token_to_kv_pool, table, requests, lengths, new)

    def forward_extend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        layer: "RadixAttention",
        forward_batch: ForwardBatch,
        save_kv_cache: bool = True,
        *,
        sinks: torch.Tensor,
        compression: Compression | None = None,
        selection: Selection | None = None,
    ) -> torch.Tensor:
        """q: [tokens, heads, D]; k, which is also v: [tokens, 1, D]. Returns [tokens, heads * D]."""
        pool, rows = self.token_to_kv_pool, self._rows
        real = len(rows.request_of)
        window, raw, index_raw = pool.window(layer.layer_id)
        window[rows.window[:, 0]] = k[:real, 0].to(window.dtype)
        key_sets = [Keys(window, rows.window, rows.window_seen)]

        if compression:
            entry_rows, entries = rows.entries[pool.compression_ratios[layer.layer_id]], pool.entries(layer.layer_id)
            self._compress(compression, raw, entries, entry_rows)
            if selection:
                self._compress(selection.keys, index_raw, pool.index_keys(layer.layer_id), entry_rows)
            key_sets.append(Keys(entries, self._choose(layer.layer_id, entry_rows, selection), entry_rows.seen))

        out = attend(q[:real], key_sets, sinks, layer.scaling).flatten(1)
        return torch.nn.functional.pad(out, (0, 0, 0, len(q) - real)) if real < len(q) else out

    forward_decode = forward_extend

    def _compress(self, compression: Compression, raw: torch.Tensor, entries: torch.Tensor, rows: EntryRows) -> None:
        own = self._rows.window[:, 0]
        raw[own] = compression.raw[: len(own)].to(raw.dtype)
        if len(rows.closed):
            entries[rows.closed] = compression.pool(raw[rows.pooled], rows.starts).to(entries.dtype)

    def _choose(self, layer: int, rows: EntryRows, selection: Selection | None) -> torch.Tensor:
        """[tokens, N] the entries that each token attends to, with the visible ones first."""
        request_of = self._rows.request_of
        if selection is None or rows.of_request.shape[1] <= selection.kept:
            return rows.of_request[request_of]
        query, head_weights = selection.query[: len(request_of)], selection.head_weights[: len(request_of)]
        keys = self.token_to_kv_pool.index_keys(layer)
        return best_entries(query, head_weights, keys, rows.of_request, request_of, rows.seen, selection.kept)
