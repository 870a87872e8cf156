"""What the balancer's kernels share. A thread has one token, and a tuple has an entry for each of its routes."""

# Triton builds a tuple by adding to an empty one, and takes no annotation for that.
# mypy: disable-error-code="assignment"

import functools
from dataclasses import dataclass

import triton
import triton.language as tl

from sglang_ep.kernels import balance

_TOKENS, _BY_RANK = tl.constexpr(balance.TOKENS), tl.constexpr(balance.BY_RANK)
_AS_ROUTED, _AS_COMPUTED = tl.constexpr(balance.AS_ROUTED), tl.constexpr(balance.AS_COMPUTED)
_SAMPLE_STRIDE, _LAYER_OFFSET = tl.constexpr(balance.SAMPLE_STRIDE), tl.constexpr(balance.LAYER_OFFSET)

# Sizes that change with the batch, and addresses that change with the layer, are not specialised on. So no batch has to
# wait for the compiler.
kernel = triton.jit(
    do_not_specialize=["tokens", "stride", "first_counted", "source", "span", "programs", "last_round"],
    do_not_specialize_on_alignment=[
        *("ids", "live", "counted", "turns", "bins", "replicas", "shares"),
        *("state", "plain", "counts", "traffic", "sample"),
    ],
)


@dataclass(frozen=True)
class Sizes:
    """What a kernel is compiled for. sampled: the sample's rows. The last four are `Source`'s."""

    top_k: tl.constexpr
    experts: tl.constexpr
    turns: tl.constexpr
    ranks: tl.constexpr
    width: tl.constexpr
    sampled: tl.constexpr
    node_size: tl.constexpr
    unit: tl.constexpr
    once: tl.constexpr
    shared: tl.constexpr

    @staticmethod
    @functools.cache
    def of(*sizes: int) -> "Sizes":
        return Sizes(*map(tl.constexpr, sizes))


@triton.jit
def load_experts(
    ids: tl.tensor, token: tl.tensor, exists: tl.tensor, stride: tl.tensor, live: tl.tensor, SIZES: tl.constexpr
) -> tl.tuple:
    """Load the tokens' expert ids, with -1 for padding and for a token that does not exist."""
    if live is not None:
        exists &= token < tl.load(live)
    experts = ()
    for route in tl.static_range(SIZES.top_k):
        experts += (tl.load(ids + token * stride + route, exists, other=-1).to(tl.int32),)
    return experts


@triton.jit
def is_routed(expert: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    return (expert >= 0) & (expert < SIZES.experts)


@triton.jit
def has_route(experts: tl.tuple, SIZES: tl.constexpr) -> tl.tensor:
    found = is_routed(experts[0], SIZES)
    for route in tl.static_range(1, SIZES.top_k):
        found |= is_routed(experts[route], SIZES)
    return found


@triton.jit
def row_in_turn(
    turns: tl.tensor, expert: tl.tensor, token: tl.tensor, source: tl.tensor, wanted: tl.tensor, SIZES: tl.constexpr
) -> tl.tensor:
    entry = turns + expert * SIZES.turns + (token + tl.maximum(source, 0)) % SIZES.turns
    return tl.load(entry, wanted & is_routed(expert, SIZES), other=0)


@triton.jit
def store_rows(
    rows: tl.tensor, with_shared: tl.tensor, token: tl.tensor, exists: tl.tensor,
    experts: tl.tuple, chosen: tl.tuple, shared_rank: tl.tensor, SIZES: tl.constexpr,
) -> None:  # fmt: skip
    for route in tl.static_range(SIZES.top_k):
        routed, row = is_routed(experts[route], SIZES), chosen[route]
        tl.store(rows + token * SIZES.top_k + route, tl.where(routed, row, experts[route]), exists)
        if SIZES.shared:
            spaced = tl.where(routed, row + row // SIZES.width * SIZES.shared, experts[route])
            tl.store(with_shared + token * (SIZES.top_k + SIZES.shared) + route, spaced, exists)
    for index in tl.static_range(SIZES.shared):
        row = tl.where(has_route(experts, SIZES), shared_rank * (SIZES.width + SIZES.shared) + SIZES.width + index, -1)
        tl.store(with_shared + token * (SIZES.top_k + SIZES.shared) + SIZES.top_k + index, row, exists)


@triton.jit
def record(
    token: tl.tensor, experts: tl.tuple, chosen: tl.tuple, shared_rank: tl.tensor, source: tl.tensor,
    first_counted: tl.tensor, counted: tl.tensor, state: tl.tensor, plain: tl.tensor, counts: tl.tensor,
    traffic: tl.tensor, sample: tl.tensor, step: tl.tensor, SIZES: tl.constexpr,
) -> None:  # fmt: skip
    """Count the routes and the crossings, and sample some tokens."""
    own = has_route(experts, SIZES)
    if counted is not None:
        token -= first_counted
        own &= (token >= 0) & (token < tl.load(counted))
    # The loads come first, since the compiler cannot move them past a store.
    word, layer = tl.load(step), tl.load(state + 1)
    home, as_routed, as_computed = tl.zeros_like(token) + source, (), ()
    for route in tl.static_range(SIZES.top_k):
        routed = own & is_routed(experts[route], SIZES)
        as_routed += (tl.where(routed, tl.load(plain + tl.where(routed, experts[route], 0)), home),)
        as_computed += (tl.where(routed, chosen[route] // SIZES.width, home),)
    for route in tl.static_range(SIZES.top_k):
        tl.atomic_add(counts + chosen[route], 1, own & is_routed(experts[route], SIZES), sem="relaxed")
    if SIZES.shared:
        tl.atomic_add(traffic + _BY_RANK + shared_rank, SIZES.shared, own, sem="relaxed")
        as_computed += (tl.where(own, shared_rank, home),)
    # One sum for all three counts, in twenty bits each.
    packed, column = own.to(tl.int64) << 20 * _TOKENS, tl.arange(0, 4)
    if SIZES.unit:
        packed += _crossings(as_routed, source, SIZES).to(tl.int64) << 20 * _AS_ROUTED
        packed += _crossings(as_computed, source, SIZES).to(tl.int64) << 20 * _AS_COMPUTED
    sums = (tl.sum(packed) >> column * 20 & 0xFFFFF).to(tl.int32)
    tl.atomic_add(traffic + column, sums, column < _BY_RANK, sem="relaxed")

    if SIZES.sampled:
        period, position = (word >> 33).to(tl.int32), (word & 0xFFFFFF).to(tl.int32)
        # No two of a batch's tokens have one place, since the stride is odd.
        place = (token + position).to(tl.uint32) * _SAMPLE_STRIDE + layer.to(tl.uint32) * _LAYER_OFFSET
        place = place.to(tl.int32) & (period - 1)
        taken = own & (token < period) & (place < SIZES.sampled)
        for route in tl.static_range(SIZES.top_k):
            expert = tl.where(is_routed(experts[route], SIZES), experts[route], -1)
            tl.store(sample + tl.where(taken, place, 0) * SIZES.top_k + route, expert, taken)


@triton.jit
def _crossings(ranks: tl.tuple, source: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    total = tl.zeros_like(ranks[0])
    for route in tl.static_range(len(ranks)):
        unit = ranks[route] // SIZES.unit
        crosses = unit != source // SIZES.unit
        for earlier in tl.static_range(route * SIZES.once):
            crosses &= unit != ranks[earlier] // SIZES.unit
        total += crosses.to(tl.int32)
    return total
