"""Which cache rows a batch writes and reads. They depend on the batch alone, so all layers share them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sglang_ep.layers.compressed.inputs import blocks_pooled
from sglang_ep.layers.compressed.pool import CompressedPool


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
