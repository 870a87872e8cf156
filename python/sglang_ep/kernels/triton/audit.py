"""The audit's kernels in Triton, of one launch each. `kernels/audit.py` describes them."""

import torch
import triton
import triton.language as tl

from sglang_ep.kernels import audit

_CHECKED, _WRONG = tl.constexpr(audit.CHECKED), tl.constexpr(audit.WRONG)
_FIELD_BITS, _WORD_STRIDE = tl.constexpr(audit.FIELD_BITS), tl.constexpr(audit.WORD_STRIDE)
# For one program.
_WORDS, _TOKENS = 8192, 64


def add_checksums(words: torch.Tensor, rows: torch.Tensor, sums: torch.Tensor) -> None:
    length = words.shape[1]
    _add_checksums[(triton.cdiv(length, _WORDS), len(rows))](
        words, words.stride(0), length, rows, sums, _WORDS, num_warps=8
    )


def check_routes(
    ids: torch.Tensor,
    rows: torch.Tensor,
    live: torch.Tensor | None,
    held: torch.Tensor,
    tally: torch.Tensor,
    layer: int,
    experts: int,
) -> None:
    (tokens, top_k), columns = ids.shape, rows.shape[1]
    _check_routes[(triton.cdiv(tokens, _TOKENS),)](
        *(ids, ids.stride(0), rows, rows.stride(0), tokens, live, held, tally, layer),
        *(experts, len(held), top_k, columns, triton.next_power_of_2(columns), _TOKENS),
    )


@triton.jit(do_not_specialize_on_alignment=["rows", "sums"])
def _add_checksums(
    words: tl.tensor, stride: tl.tensor, length: tl.tensor, rows: tl.tensor, sums: tl.tensor, WORDS: tl.constexpr
) -> None:
    place, chosen = tl.program_id(0) * WORDS + tl.arange(0, WORDS), tl.program_id(1)
    word = tl.load(words + tl.load(rows + chosen) * stride + place, place < length, other=0)
    spread = place.to(tl.uint32) * _WORD_STRIDE
    products = word.to(tl.uint32).to(tl.uint64) * (spread ^ spread >> 15 | 1).to(tl.uint64)
    tl.atomic_add(sums + chosen, tl.sum(products).to(tl.int64), sem="relaxed")


# What changes with the batch or the layer is not specialised on, so that no batch has to wait for the compiler.
@triton.jit(
    do_not_specialize=["ids_stride", "rows_stride", "tokens", "layer"],
    do_not_specialize_on_alignment=["ids", "rows", "live", "held"],
)
def _check_routes(
    ids: tl.tensor, ids_stride: tl.tensor, rows: tl.tensor, rows_stride: tl.tensor, tokens: tl.tensor,
    live: tl.tensor, held: tl.tensor, tally: tl.tensor, layer: tl.tensor,
    EXPERTS: tl.constexpr, ROWS: tl.constexpr, TOP_K: tl.constexpr, COLUMNS: tl.constexpr,
    PADDED_COLUMNS: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    token, column = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS))[:, None], tl.arange(0, PADDED_COLUMNS)[None, :]
    exists = (token < tokens) & (column < COLUMNS)
    if live is not None:
        exists &= token < tl.load(live)
    # A token has shared experts if it has a first route.
    chosen = tl.load(ids + token * ids_stride + tl.where(column < TOP_K, column, 0), exists, other=-1).to(tl.int64)
    checked = (chosen >= 0) & (chosen < EXPERTS)
    expert = tl.where(column < TOP_K, chosen, EXPERTS + column - TOP_K)
    row = tl.load(rows + token * rows_stride + column, checked, other=-1).to(tl.int64)
    row = tl.where((row >= 0) & (row < ROWS), row, -1)
    found = tl.load(held + row, row >= 0, other=-1)
    packed = (layer.to(tl.int64) + 1 << _FIELD_BITS) + expert + 1
    packed = ((packed << _FIELD_BITS) + row + 1 << _FIELD_BITS) + found + 1
    tl.atomic_add(tally + _CHECKED, tl.sum(checked.to(tl.int64)), sem="relaxed")
    tl.atomic_max(tally + _WRONG, tl.max(tl.where(checked & (found != expert), packed, 0)), sem="relaxed")
