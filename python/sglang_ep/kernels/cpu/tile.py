"""The innermost loop of the matmul, written as vector IR: LLVM does not find this register tiling alone.

A tile is a few tokens by a few weight rows, sized so that its accumulators, its weight vectors and one token vector
fill the registers: 16 of 8 lanes with AVX2, and 32 of 16 with AVX-512. Weights are read in place, so moving or
reloading an expert needs no repacking.
"""

from collections.abc import Callable, Sequence

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core import cgutils, codegen, config
from numba.core.base import BaseContext
from numba.core.types import Array, Integer, Number
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from sglang_ep.kernels.cpu.storage import BFLOAT16, FLOAT16, emit_prefetch, line_elements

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
