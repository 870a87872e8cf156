"""DeepSeek-V4's attention, on any device: a window of recent tokens, and compressed entries for the rest.

The cache is plain float rows, where SGLang packs FP8 ones. `patches/core/model_files.py` builds a pool of them.
A token's window row also holds its raw compressor inputs. All state is then in pages, so prefix hits, chunked
prefill and retraction need nothing further.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from torch import Tensor

from sglang_ep.kernels.gathered_attention import Keys, attend, best_entries

if TYPE_CHECKING:
    from sglang.srt.model_executor.model_runner import ModelRunner

ATTENTION_BACKEND = "compressed"

# Tokens per entry: the two ratios that SGLang's pool supports. Sparse entries overlap, and have an indexer.
SPARSE_RATIO, HEAVY_RATIO = 4, 128


class Compression(NamedTuple):
    """raw: [tokens, raw_width] each token's values and gates for the entries that it is part of.

    pool: from raw [entries, pooled_tokens, raw_width] and each entry's first position [entries], to [entries, D].
    """

    raw: Tensor
    pool: Callable[[Tensor, Tensor], Tensor]


class Selection(NamedTuple):
    """The indexer, which picks `kept` entries for each token.

    query: [tokens, heads, D]; head_weights: [tokens, heads].
    """

    keys: Compression
    query: Tensor
    head_weights: Tensor
    kept: int


def blocks_pooled(ratio: int) -> int:
    """How many blocks of `ratio` tokens go into one entry."""
    return 2 if ratio == SPARSE_RATIO else 1


def _raw_width(ratio: int, head_dim: int) -> int:
    """A value and a gate for each entry that a token is part of."""
    return 2 * blocks_pooled(ratio) * head_dim if ratio else 0


def window_widths(ratio: int, head_dim: int, index_dim: int) -> list[int]:
    """The parts of a window row: the key, the compressor's inputs, and the indexer's."""
    return [head_dim, _raw_width(ratio, head_dim), _raw_width(ratio, index_dim) if ratio == SPARSE_RATIO else 0]


class PagedRows:
    """A buffer for each layer, [pages, page_size * width], which is the shape that SGLang transfers."""

    def __init__(self, size: int, page_size: int, widths: Sequence[int], dtype: torch.dtype, device: str) -> None:
        self.size, self.page_size = size, page_size
        # One extra page, since padding tokens write to page 0.
        pages = -(-size // page_size) + 1
        self.kv_buffer = [torch.zeros(pages, page_size * width, dtype=dtype, device=device) for width in widths]

    def rows(self, layer: int) -> Tensor:
        return self.kv_buffer[layer].view(-1, self.kv_buffer[layer].shape[1] // self.page_size)

    def contiguous_page_row_buffers(self) -> list[Tensor]:
        return self.kv_buffer


class CompressedPool(Protocol):
    """What attention reads of the pool. `window` gives the three parts of `window_widths`, each [rows, width]."""

    compression_ratios: Sequence[int]
    present_ratios: Sequence[int]
    sliding_window: int

    def window(self, layer: int) -> list[Tensor]: ...
    def entries(self, layer: int) -> Tensor: ...
    def index_keys(self, layer: int) -> Tensor: ...
    def translate_loc_from_full_to_swa(self, locations: Tensor, /) -> Tensor: ...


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
    """The cache rows that a batch writes and reads. They depend on the batch alone, so all layers share them.

    request_of: [tokens]; window: [tokens, window] rows, the token's own first; window_seen: [tokens].
    """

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


class CompressedAttention(AttentionBackend):
    """Caches the new tokens, compresses the blocks that they complete, and attends.

    Prefill and decode are one path, batched over requests. Its shapes vary, so it cannot be graph-captured.
    """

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
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: RadixAttention,
        forward_batch: ForwardBatch,
        save_kv_cache: bool = True,
        *,
        sinks: Tensor,
        compression: Compression | None = None,
        selection: Selection | None = None,
    ) -> Tensor:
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

    def _compress(self, compression: Compression, raw: Tensor, entries: Tensor, rows: EntryRows) -> None:
        own = self._rows.window[:, 0]
        raw[own] = compression.raw[: len(own)].to(raw.dtype)
        if len(rows.closed):
            entries[rows.closed] = compression.pool(raw[rows.pooled], rows.starts).to(entries.dtype)

    def _choose(self, layer: int, rows: EntryRows, selection: Selection | None) -> Tensor:
        """[tokens, N] the entries that each token attends to, with the visible ones first."""
        request_of = self._rows.request_of
        if selection is None or rows.of_request.shape[1] <= selection.kept:
            return rows.of_request[request_of]
        query, head_weights = selection.query[: len(request_of)], selection.head_weights[: len(request_of)]
        keys = self.token_to_kv_pool.index_keys(layer)
        return best_entries(query, head_weights, keys, rows.of_request, request_of, rows.seen, selection.kept)
