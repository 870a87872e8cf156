"""Grouped matmul that reads weights as they are stored and computes in float32."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import prange, types
from numba.core import cgutils, codegen, config
from numba.core.base import BaseContext
from numba.core.types import Array, Integer, Number
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from sglang_ep.jit import cached
from sglang_ep.kernels.cpu.storage import BFLOAT16, FLOAT16, as_array, as_float32, emit_prefetch, line_elements, widen

# The innermost loop of the matmul, written as vector IR: LLVM does not find this register tiling alone.
#
# A tile is a few tokens by a few weight rows, sized so that its accumulators, its weight vectors and one token vector
# fill the registers: 16 of 8 lanes with AVX2, and 32 of 16 with AVX-512. Weights are read in place, so moving or
# reloading an expert needs no repacking.


# Numba's cache is keyed by these features, so different CPUs that share a cache each get their own tile size.
_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
TILE_TOKENS, TILE_ROWS, LANES = (6, 4, 16) if "+avx512f" in _FEATURES.split(",") else (4, 3, 8)
STEP = 2 * LANES

_I32 = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_WORDS = ir.VectorType(_I32, LANES)


@intrinsic
def interleaves(_: Context, weight: Array) -> tuple[Signature, Callable[..., Value]]:
    """Whether `dot_tile` wants each step of a token as its even columns, then its odd ones.

    A shift and a mask widen a step of bfloat16s without a shuffle, but leave them in that order.
    """

    def generate(context: BaseContext, builder: IRBuilder, signature: Signature, args: Sequence[Value]) -> Value:
        return context.get_constant(types.boolean, weight.dtype == BFLOAT16)

    return types.boolean(weight), generate


def _load(builder: IRBuilder, pointer: Value, offset: Value, vector: ir.VectorType) -> Value:
    return builder.load(builder.bitcast(builder.gep(pointer, [offset]), vector.as_pointer()), align=2)


def _load_weights(builder: IRBuilder, dtype: Number, row: Value, column: Value, half: int) -> Value:
    """The first or second LANES of one step of a weight row, as float32."""
    if dtype == BFLOAT16:
        pairs = _load(builder, row, column, _WORDS)
        if half == 0:
            return builder.bitcast(builder.shl(pairs, _WORDS([16] * LANES)), _FLOATS)
        return builder.bitcast(builder.and_(pairs, _WORDS([-(1 << 16)] * LANES)), _FLOATS)
    column = builder.add(column, column.type(half * LANES))
    if dtype == FLOAT16:
        return builder.fpext(_load(builder, row, column, ir.VectorType(ir.HalfType(), LANES)), _FLOATS)
    return _load(builder, row, column, _FLOATS)


def _pairwise_sums(builder: IRBuilder, left: Value, right: Value) -> Value:
    """x86's horizontal add, as shuffles that any target can lower."""
    evens = [quad + lane for quad in range(0, LANES, 4) for lane in (0, 2, LANES, LANES + 2)]
    picks = [builder.shuffle_vector(left, right, _WORDS([lane + odd for lane in evens])) for odd in (0, 1)]
    return builder.fadd(*picks)


def _lane_sums(builder: IRBuilder, vectors: list[Value]) -> list[Value]:
    """The sum of each of TILE_ROWS vectors, which is 3 or 4."""
    sums = _pairwise_sums(
        builder, _pairwise_sums(builder, vectors[0], vectors[1]), _pairwise_sums(builder, vectors[2], vectors[-1])
    )
    for distance in (4, 8) if LANES == 16 else (4,):
        partners = _WORDS([lane ^ distance for lane in range(LANES)])
        sums = builder.fadd(sums, builder.shuffle_vector(sums, sums, partners))
    return [builder.extract_element(sums, _I32(lane)) for lane in range(TILE_ROWS)]


def _emit_tile(
    builder: IRBuilder, dtype: Number, tokens: int, packed: Value, rows: list[Value], steps: Value, ahead: Value
) -> list[list[Value]]:
    """Emit the loop for a fixed number of tokens. Returns the sums, [tokens][TILE_ROWS]."""
    module, index = builder.module, steps.type
    fma = cgutils.get_or_insert_function(module, ir.FunctionType(_FLOATS, [_FLOATS] * 3), f"llvm.fmuladd.v{LANES}f32")
    totals = [[cgutils.alloca_once_value(builder, _FLOATS([0.0] * LANES)) for _ in rows] for _ in range(tokens)]
    with cgutils.for_range(builder, steps) as loop:
        column = builder.mul(loop.index, index(STEP))
        # The next tile's rows are one run of memory, and a step consumes TILE_ROWS * STEP of it.
        for part in range(0, TILE_ROWS * STEP, line_elements(dtype)):
            emit_prefetch(builder, ahead, builder.add(builder.mul(column, index(TILE_ROWS)), index(part)))
        for half in range(2):
            # Without a fence LLVM keeps the first half's loads for the second, and spills accumulators.
            builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)
            weights = [_load_weights(builder, dtype, row, column, half) for row in rows]
            for token in range(tokens):
                offset = builder.add(builder.mul(column, index(TILE_TOKENS)), index(token * STEP + half * LANES))
                values = _load(builder, packed, offset, _FLOATS)
                for weight, total in zip(weights, totals[token], strict=True):
                    builder.store(builder.call(fma, [values, weight, builder.load(total)]), total)
    return [_lane_sums(builder, [builder.load(total) for total in of_token]) for of_token in totals]


@intrinsic
def dot_tile(
    _: Context, packed: Array, tile: Integer, tokens: Integer, weight: Array, row: Integer, out: Array, route: Integer
) -> tuple[Signature, Callable[..., None]]:
    """out[route + t, row + r] = packed[tile, :, t] . weight[row + r], over the columns that fill whole steps.

    packed: [tiles, steps, TILE_TOKENS, STEP] float32; weight: [N, K]; out: [routes, N] float32; all contiguous.
    tokens: 1 to TILE_TOKENS. Rows past N repeat the last one, so a partial tile needs no code of its own.
    """

    def generate(context: BaseContext, builder: IRBuilder, signature: Signature, args: Sequence[Value]) -> None:
        x, w, y = (context.make_array(signature.args[i])(context, builder, args[i]) for i in (0, 3, 5))
        tile_index, token_count, first_row, first_route = args[1], args[2], args[4], args[6]
        index = tile_index.type
        steps = builder.extract_value(x.shape, 1)
        height, depth = cgutils.unpack_tuple(builder, w.shape)
        last_row = builder.sub(height, index(1))
        wanted = [builder.add(first_row, index(r)) for r in range(TILE_ROWS)]
        row_ids = [builder.select(builder.icmp_signed("<", r, last_row), r, last_row) for r in wanted]
        rows = [builder.gep(w.data, [builder.mul(r, depth)]) for r in row_ids]
        ahead = builder.gep(rows[0], [builder.mul(depth, index(TILE_ROWS))])
        start = builder.gep(x.data, [builder.mul(builder.mul(tile_index, steps), index(TILE_TOKENS * STEP))])
        for count in range(1, TILE_TOKENS + 1):
            with builder.if_then(builder.icmp_signed("==", token_count, index(count))):
                for token, sums in enumerate(_emit_tile(builder, weight.dtype, count, start, rows, steps, ahead)):
                    base = builder.mul(builder.add(first_route, index(token)), height)
                    for row_id, value in zip(row_ids, sums, strict=True):
                        builder.store(value, builder.gep(y.data, [builder.add(base, row_id)]))

    return types.void(packed, types.intp, types.intp, weight, types.intp, out, types.intp), generate


# Grouped matmul that reads weights as they are stored and computes in float32.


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
