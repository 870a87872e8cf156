"""The innermost loop of the matmul, written as vector IR: LLVM does not find this register tiling alone.

A tile is up to 4 tokens by 3 weight rows. Its 12 accumulators, 3 weight vectors and 1 token vector fill
AVX2's 16 registers. Weights are read where they lie, so moving or reloading an expert needs no repacking.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sglang_ep.kernels.cpu.storage import BFLOAT16, FLOAT16

TILE_TOKENS = 4
TILE_ROWS = 3
LANES = 8
STEP = 2 * LANES

_I32 = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_WORDS = ir.VectorType(_I32, LANES)


@intrinsic
def interleaves(typing_context: Any, weight: Any) -> tuple[Any, Callable[..., Any]]:
    """Whether `dot_tile` wants each step of a token as its even columns, then its odd ones.

    A shift and a mask widen 16 bfloat16s without a shuffle, but leave them in that order.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.get_constant(types.boolean, weight.dtype == BFLOAT16)

    return types.boolean(weight), generate


def _load(builder: Any, pointer: Any, offset: Any, vector: Any) -> Any:
    return builder.load(builder.bitcast(builder.gep(pointer, [offset]), vector.as_pointer()), align=2)


def _load_weights(builder: Any, dtype: Any, row: Any, column: Any, half: int) -> Any:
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


def _pairwise_sums(builder: Any, left: Any, right: Any) -> Any:
    """x86's horizontal add, as shuffles that any target can lower."""
    evens = [0, 2, 8, 10, 4, 6, 12, 14]
    picks = [builder.shuffle_vector(left, right, _WORDS([lane + odd for lane in evens])) for odd in (0, 1)]
    return builder.fadd(*picks)


def _lane_sums(builder: Any, vectors: list[Any]) -> list[Any]:
    """The sum of each of TILE_ROWS vectors."""
    first, second, third = vectors
    halves = _pairwise_sums(builder, _pairwise_sums(builder, first, second), _pairwise_sums(builder, third, third))
    sums = builder.fadd(halves, builder.shuffle_vector(halves, halves, _WORDS([4, 5, 6, 7, 0, 1, 2, 3])))
    return [builder.extract_element(sums, _I32(lane)) for lane in range(TILE_ROWS)]


def _emit_tile(builder: Any, dtype: Any, tokens: int, packed: Any, rows: list[Any], steps: Any, ahead: Any) -> Any:
    """Emit the loop for a fixed number of tokens. Returns the sums, [tokens][TILE_ROWS]."""
    module, index = builder.module, steps.type
    fma = cgutils.get_or_insert_function(module, ir.FunctionType(_FLOATS, [_FLOATS] * 3), "llvm.fmuladd.v8f32")
    prefetch = cgutils.get_or_insert_function(
        module, ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32]), "llvm.prefetch.p0"
    )
    totals = [[cgutils.alloca_once_value(builder, _FLOATS([0.0] * LANES)) for _ in rows] for _ in range(tokens)]
    with cgutils.for_range(builder, steps) as loop:
        column = builder.mul(loop.index, index(STEP))
        # The next tile's rows are one run of memory, and a step consumes TILE_ROWS * STEP of it.
        for part in (0, TILE_ROWS * STEP // 2):
            upcoming = builder.gep(ahead, [builder.add(builder.mul(column, index(TILE_ROWS)), index(part))])
            builder.call(prefetch, [builder.bitcast(upcoming, cgutils.voidptr_t), _I32(0), _I32(2), _I32(1)])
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
    typing_context: Any, packed: Any, tile: Any, tokens: Any, weight: Any, row: Any, out: Any, route: Any
) -> tuple[Any, Callable[..., Any]]:
    """out[route + t, row + r] = packed[tile, :, t] . weight[row + r], over the columns that fill whole steps.

    packed: [tiles, steps, TILE_TOKENS, STEP] float32; weight: [N, K]; out: [routes, N] float32; all contiguous.
    tokens: 1 to TILE_TOKENS. Rows past N repeat the last one, so a ragged edge needs no code of its own.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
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
