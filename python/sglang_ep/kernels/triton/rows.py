"""Move hidden states: tokens out to their routes' rows, and the rows' results back. Each token is touched once."""

import torch
import triton
import triton.language as tl

from sglang_ep.kernels.counted import BLOCK, Counted, blocks_of
from sglang_ep.kernels.triton.routes import places_of

# Sixteen bytes, the widest access, for each of a program's 128 threads.
_BYTES = 2048


def gather_rows(
    counted: Counted,
    starts: torch.Tensor,
    hidden: torch.Tensor,
    grouped: torch.Tensor,
    scales: torch.Tensor | None = None,
    grouped_scales: torch.Tensor | None = None,
) -> torch.Tensor:
    (tokens, top_k), places = counted.ids.shape, torch.empty_like(counted.earlier)
    source, target = hidden.view(torch.uint8), grouped.view(torch.uint8)
    width, columns = source.shape[1], 0 if scales is None else scales.shape[1]
    strides = (0,) * 4 if scales is None or grouped_scales is None else (*scales.stride(), *grouped_scales.stride())
    _gather[(tokens, triton.cdiv(width, _BYTES))](
        *(*counted, starts, places, blocks_of(counted.ids)),
        *(source, target, source.stride(0), target.stride(0), scales, grouped_scales, *strides),
        SIZE=counted.size,
        BLOCK=BLOCK,
        TOP_K=top_k,
        CHOICES=triton.next_power_of_2(top_k),
        WIDTH=width,
        BYTES=_BYTES,
        SCALES=columns,
        SCALE_LANES=triton.next_power_of_2(columns),
    )
    return places


def weighted_sum(values: torch.Tensor, places: torch.Tensor, weights: torch.Tensor | None = None) -> torch.Tensor:
    (tokens, top_k), width, lanes = places.shape, values.shape[1], _BYTES // values.itemsize
    out = values.new_empty((tokens, width))
    _weighted_sum[(tokens, triton.cdiv(width, lanes))](
        *(values.contiguous(), places.contiguous(), weights if weights is None else weights.contiguous(), out),
        *(top_k, width, lanes),
    )
    return out


@triton.jit(do_not_specialize=["blocks", "scale_step", "grouped_scale_step"], do_not_specialize_on_alignment=["starts"])
def _gather(
    ids: tl.tensor,
    running: tl.tensor,
    earlier: tl.tensor,
    starts: tl.tensor,
    places: tl.tensor,
    blocks: tl.tensor,
    hidden: tl.tensor,
    grouped: tl.tensor,
    hidden_stride: tl.tensor,
    grouped_stride: tl.tensor,
    scales: tl.tensor,
    grouped_scales: tl.tensor,
    scale_stride: tl.tensor,
    scale_step: tl.tensor,
    grouped_scale_stride: tl.tensor,
    grouped_scale_step: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
    BYTES: tl.constexpr,
    SCALES: tl.constexpr,
    SCALE_LANES: tl.constexpr,
) -> None:
    token, part, choice = tl.program_id(0), tl.program_id(1), tl.arange(0, CHOICES)
    column = part * BYTES + tl.arange(0, BYTES)
    data = tl.load(hidden + token.to(tl.int64) * hidden_stride + column, column < WIDTH)
    place = places_of(ids, running, earlier, starts, token * TOP_K + choice, choice < TOP_K, blocks, SIZE, BLOCK)
    row = place.to(tl.int64)[:, None]
    tl.store(grouped + row * grouped_stride + column[None, :], data[None, :], (row >= 0) & (column[None, :] < WIDTH))
    if part == 0:
        tl.store(places + token * TOP_K + choice, place, choice < TOP_K)
        if SCALES > 0:
            lane = tl.arange(0, SCALE_LANES)[None, :]
            scale = tl.load(scales + token * scale_stride + lane * scale_step, lane < SCALES)
            targets = grouped_scales + row * grouped_scale_stride + lane * grouped_scale_step
            tl.store(targets, scale, (row >= 0) & (lane < SCALES))


@triton.jit
def _weighted_sum(
    values: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * LANES + tl.arange(0, LANES)
    total = tl.zeros((LANES,), tl.float32)
    # Unrolled and with no branch, so that all of a token's rows are on their way at once.
    for choice in tl.static_range(TOP_K):
        row = tl.load(places + token * TOP_K + choice).to(tl.int64)
        term = tl.load(values + row * WIDTH + column, (row >= 0) & (column < WIDTH), other=0.0).to(tl.float32)
        if weights is not None:
            term *= tl.load(weights + token * TOP_K + choice, row >= 0, other=0.0).to(tl.float32)
        total += term
    tl.store(out + token * WIDTH + column, total, column < WIDTH)
