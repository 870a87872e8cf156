"""Grouped matmul that reads weights as they are stored and computes in float32."""

import numpy as np
import torch
from numba import prange

from sglang_ep.jit import cached
from sglang_ep.kernels.cpu.storage import as_array, as_float32, widen
from sglang_ep.kernels.cpu.tile import LANES, STEP, TILE_ROWS, TILE_TOKENS, dot_tile, interleaves

# A block of weight rows stays in L2 while each tile of a chunk's tokens, in L1, passes over it.
_BLOCK_BYTES = 96 * 1024
_CHUNK_TOKENS = 128 // TILE_TOKENS * TILE_TOKENS


def grouped_matmul(
    x: torch.Tensor, weight: torch.Tensor, cu_seqlens: np.ndarray, source: np.ndarray | None = None
) -> torch.Tensor:
    """out[i] = weight[g] @ x[source[i]], where group g holds the routes from cu_seqlens[g - 1] to cu_seqlens[g].

    x: [tokens, K]; weight: [groups, N, K], contiguous; cu_seqlens: [groups] end offsets.
    source: [routes] rows of x, or None for all of them in order. Returns float32 [routes, N].
    """
    if source is None:
        source = np.arange(len(x))
    if weight.ndim != 3 or x.shape[1:] != weight.shape[2:] or not weight.is_contiguous():
        raise ValueError(f"weight must be contiguous [groups, N, {x.shape[-1]}], got {list(weight.shape)}")
    if len(cu_seqlens) != len(weight):
        raise ValueError(f"cu_seqlens has {len(cu_seqlens)} groups, but the weights have {len(weight)} rows")
    out = torch.empty((len(source), weight.shape[1]), dtype=torch.float32)
    _grouped_matmul(as_float32(x), source, as_array(weight), cu_seqlens, out.numpy(), torch.get_num_threads())
    return out


def linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """x: [..., K]; weight: [N, K]. Returns [..., N] in x's dtype."""
    tokens = x.reshape(-1, x.shape[-1])
    out = grouped_matmul(tokens, weight[None], np.array([len(tokens)]))
    return out.view(*x.shape[:-1], len(weight)).to(x.dtype)


def grouped_linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """x: [tokens, groups, K]; weight: [groups, N, K]. Returns [tokens, groups, N] in x's dtype."""
    tokens, groups = x.shape[:2]
    by_group = np.arange(tokens * groups).reshape(tokens, groups).T.ravel()
    out = grouped_matmul(x.flatten(0, 1), weight, tokens * np.arange(1, groups + 1), by_group)
    return out.view(groups, tokens, weight.shape[1]).transpose(0, 1).to(x.dtype)


@cached()
def _aligned_floats(size: int) -> np.ndarray:
    """Aligned to a cache line, so that no vector load straddles two."""
    spare = np.empty(size + 16, np.float32)
    skip = -(np.int64(spare.ctypes.data) // 4) % 16
    return spare[skip : skip + size]


@cached()
def _pack(x: np.ndarray, source: np.ndarray, packed: np.ndarray, even_then_odd: bool) -> None:
    """Gather tokens into tiles. source: [tokens]; packed: [tiles, steps, TILE_TOKENS, STEP]."""
    for token in range(len(source)):
        values = x[source[token]]
        tile, place = token // TILE_TOKENS, token % TILE_TOKENS
        for step in range(packed.shape[1]):
            columns, target = values[step * STEP :], packed[tile, step, place]
            if even_then_odd:
                for lane in range(LANES):
                    target[lane], target[LANES + lane] = columns[2 * lane], columns[2 * lane + 1]
            else:
                for lane in range(STEP):
                    target[lane] = columns[lane]


@cached()
def _multiply_chunk(
    x: np.ndarray,
    source: np.ndarray,
    weight: np.ndarray,
    out: np.ndarray,
    top: int,
    bottom: int,
    packed: np.ndarray,
) -> None:
    """out[:, top:bottom] = x[source] @ weight[top:bottom].T, where top is a multiple of TILE_ROWS."""
    tokens, depth = len(source), weight.shape[1]
    _pack(x, source, packed, interleaves(weight))
    block_rows = max(_BLOCK_BYTES // (depth * weight.itemsize * TILE_ROWS), 1) * TILE_ROWS
    if tokens <= 2 * TILE_TOKENS:
        # All the tokens fit in L1. Short blocks then let reading the weights overlap with computing.
        block_rows = TILE_ROWS
    for block in range(top, bottom, block_rows):
        for token in range(0, tokens, TILE_TOKENS):
            for row in range(block, min(block + block_rows, bottom), TILE_ROWS):
                dot_tile(packed, token // TILE_TOKENS, min(TILE_TOKENS, tokens - token), weight, row, out, token)
    for column in range(packed.shape[1] * STEP, depth):
        for token in range(tokens):
            for row in range(top, bottom):
                out[token, row] += x[source[token], column] * widen(weight[row, column])


@cached()
def _run_thread(
    x: np.ndarray,
    source: np.ndarray,
    weight: np.ndarray,
    ends: np.ndarray,
    out: np.ndarray,
    thread: int,
    threads: int,
) -> None:
    """One thread's share: the same slice of every group's weight rows, so that uneven groups do not matter."""
    height, depth = weight.shape[1:]
    tiles = -(-height // TILE_ROWS)
    top, bottom = (
        tiles * thread // threads * TILE_ROWS,
        min(tiles * (thread + 1) // threads * TILE_ROWS, height),
    )
    if top >= bottom:
        return
    shape = (-(-min(len(source), _CHUNK_TOKENS) // TILE_TOKENS), depth // STEP, TILE_TOKENS, STEP)
    packed = _aligned_floats(shape[0] * shape[1] * TILE_TOKENS * STEP).reshape(shape)
    for group in range(len(ends)):
        for start in range(ends[group - 1] if group else 0, ends[group], _CHUNK_TOKENS):
            stop = min(start + _CHUNK_TOKENS, ends[group])
            _multiply_chunk(x, source[start:stop], weight[group], out[start:stop], top, bottom, packed)


@cached(parallel=True)
def _run_threads(
    x: np.ndarray, source: np.ndarray, weight: np.ndarray, ends: np.ndarray, out: np.ndarray, threads: int
) -> None:
    for thread in prange(threads):
        _run_thread(x, source, weight, ends, out, np.int64(thread), threads)


@cached(nogil=True)
def _grouped_matmul(
    x: np.ndarray, source: np.ndarray, weight: np.ndarray, ends: np.ndarray, out: np.ndarray, threads: int
) -> None:
    if len(ends) and (ends[0] < 0 or ends[-1] != len(source) or (ends[1:] < ends[:-1]).any()):
        raise ValueError("cu_seqlens must rise to the number of routes")
    if len(source) and (source.min() < 0 or source.max() >= len(x)):
        raise ValueError("source names a token that x does not have")
    if threads == 1:
        _run_thread(x, source, weight, ends, out, np.int64(0), threads)
    else:
        _run_threads(x, source, weight, ends, out, threads)


# Per-route bookkeeping for the CPU runner. An id of -1 is a dead route, and is skipped everywhere.


@cached()
def group_by_row(row_ids: np.ndarray, weights: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sort the live routes by physical row, keeping token order within a row.

    row_ids, weights: [tokens, top_k]. Returns each route's token and weight, [routes], and cu_seqlens, [rows].
    """
    counts = np.zeros(rows, np.int64)
    for row in row_ids.ravel():
        if not -1 <= row < rows:
            raise ValueError("A route names an expert slot that the layer does not have")
        if row >= 0:
            counts[row] += 1
    ends = np.cumsum(counts)
    cursor = ends - counts
    token_of = np.empty(counts.sum(), np.int64)
    weight_of = np.empty(len(token_of), np.float32)
    for token in range(row_ids.shape[0]):
        for choice in range(row_ids.shape[1]):
            row = row_ids[token, choice]
            if row >= 0:
                token_of[cursor[row]], weight_of[cursor[row]] = token, weights[token, choice]
                cursor[row] += 1
    return token_of, weight_of, ends


@cached(fastmath={"contract"})
def weighted_sum(values: np.ndarray, token_of: np.ndarray, weight_of: np.ndarray, tokens: int) -> np.ndarray:
    """values: [routes, hidden]; token_of, weight_of: [routes]. Returns each token's sum, float32 [tokens, hidden]."""
    out = np.zeros((tokens, values.shape[1]), np.float32)
    for route in range(len(token_of)):
        total, value, weight = out[token_of[route]], values[route], weight_of[route]
        for column in range(len(value)):
            total[column] += weight * value[column]
    return out
