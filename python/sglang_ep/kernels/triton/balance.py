"""Launch the balancer's kernels in Triton. `kernels/balance.py` describes them.

No program waits for another, and no working memory outlives a call, as two batches in flight require.
"""

# Triton builds a tuple by adding to an empty one, and takes no annotation for that.
# mypy: disable-error-code="assignment"

from typing import Any

import torch
import triton
import triton.language as tl

from sglang_ep.kernels.balance import LayerTables, Rewritten, Source, Tokens
from sglang_ep.kernels.triton.joint_choice import choose_jointly
from sglang_ep.kernels.triton.local_split import count_routes, split_routes
from sglang_ep.kernels.triton.tokens import Sizes, kernel, load_experts, record, row_in_turn, store_rows
from sglang_ep.planning.dispatch.joint_choice import ROUNDS, SPAN

_LOOK_UP_TOKENS = 32
# Each of the split's programs reads the counts of all. This many fit on an H100 at once.
_MOST_PROGRAMS = 128
# What one thread keeps of a two-dimensional block, in registers.
_VALUES_A_THREAD = 32


def look_up(ids: torch.Tensor, tables: LayerTables, tokens: Tokens, source: Source) -> Rewritten:
    """Run `BalanceKernels.look_up` in one launch."""
    result, arguments, sizes = _prepare(ids, tables, tokens, source)
    _look_up[(triton.cdiv(len(ids), _LOOK_UP_TOKENS),)](*arguments, tables.turns, sizes, _LOOK_UP_TOKENS, num_warps=1)
    return result


def split(ids: torch.Tensor, tables: LayerTables, tokens: Tokens, source: Source) -> Rewritten:
    """Two launches. In the first, each program counts a span of the tokens.

    In the second, each works out the same split from all those counts, and applies it to its span.
    """
    (result, arguments, sizes), (shared, ranks) = _prepare(ids, tables, tokens, source), tables.replicas.shape
    height, width = triton.next_power_of_2(shared), triton.next_power_of_2(ranks)
    warps = min(max(height * width // (8 * _VALUES_A_THREAD), 4), 16)
    chunk = min(warps * 32 * _VALUES_A_THREAD // max(height, width), 256)
    span = max(triton.cdiv(len(ids), _MOST_PROGRAMS), chunk // ids.shape[1], 1)
    programs, blocks = triton.cdiv(len(ids), span), (sizes, shared, height, width, chunk)
    partial = torch.empty((programs, height + width), dtype=torch.int32, device=ids.device)
    count_routes[(programs,)](*arguments[:4], result.rows, tables.bins, span, partial, *blocks, num_warps=warps)
    split_routes[(programs,)](
        *arguments, *tables[:3], tables.shares, span, partial, programs, *blocks, _MOST_PROGRAMS, num_warps=warps
    )
    return result


def choose(ids: torch.Tensor, tables: LayerTables, tokens: Tokens, source: Source) -> Rewritten:
    """Run `BalanceKernels.choose`. A batch of several spans needs a first launch, which finds its totals."""
    result, arguments, sizes = _prepare(ids, tables, tokens, source)
    programs, ranks = triton.cdiv(len(ids), SPAN), tables.replicas.shape[1]
    bins = max(triton.next_power_of_2(ranks + ranks // source.unit + 3), 8)
    scratch = torch.empty((programs, 4, bins), dtype=torch.int16, device=ids.device)
    for last_round in (0, ROUNDS) if programs > 1 else (ROUNDS,):
        choose_jointly[(programs,)](
            *(*arguments, tables.turns, tables.offers, tables.shares, scratch, programs, last_round),
            *(sizes, triton.next_power_of_2(ranks), bins),
            num_warps=SPAN // 32,
        )
    return result


def _prepare(
    ids: torch.Tensor, tables: LayerTables, tokens: Tokens, source: Source
) -> tuple[Rewritten, tuple[Any, ...], Sizes]:
    """Allocate the result. Also returns the arguments that the kernels begin with, and what they are compiled for."""
    (count, top_k), ranks = ids.shape, tables.replicas.shape[1]
    result = Rewritten(ids.new_empty(ids.shape), ids.new_empty(count, top_k + source.shared) if source.shared else None)
    layer = *tables.turns.shape, ranks, len(tables.counts) // ranks, len(tables.sample)
    sizes = Sizes.of(top_k, *layer, source.node_size, source.unit, source.once, source.shared)
    return result, (ids, count, ids.stride(0), *tokens, source.rank, *result, *tables[5:]), sizes


@kernel
def _look_up(
    ids: tl.tensor, tokens: tl.tensor, stride: tl.tensor, live: tl.tensor, first_counted: tl.tensor,
    counted: tl.tensor, source: tl.tensor, rows: tl.tensor, with_shared: tl.tensor,
    state: tl.tensor, plain: tl.tensor, counts: tl.tensor, traffic: tl.tensor, sample: tl.tensor, step: tl.tensor,
    turns: tl.tensor, SIZES: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    token, source = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.maximum(source, 0)
    experts, chosen, home = load_experts(ids, token, token < tokens, stride, live, SIZES), (), token * 0 + source
    for route in tl.static_range(SIZES.top_k):
        chosen += (row_in_turn(turns, experts[route], token, source, token < tokens, SIZES),)
    store_rows(rows, with_shared, token, token < tokens, experts, chosen, home, SIZES)
    record(
        token, experts, chosen, home, source, first_counted, counted, state, plain, counts, traffic, sample, step, SIZES
    )
