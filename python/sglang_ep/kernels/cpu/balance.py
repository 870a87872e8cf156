"""The balancer's kernels in Numba. `kernels/balance.py` describes them."""

import numpy as np
import torch

from sglang_ep.jit import cached
from sglang_ep.kernels.balance import (
    AS_COMPUTED,
    AS_ROUTED,
    BY_RANK,
    LAYER_OFFSET,
    SAMPLE_STRIDE,
    TOKENS,
    LayerTables,
    Rewritten,
    Source,
    Tokens,
)
from sglang_ep.planning.dispatch.joint_choice import PAUSED, ChoiceSetting, choose_rows
from sglang_ep.planning.dispatch.local_split import share_out


def look_up(ids: torch.Tensor, tables: LayerTables, tokens: Tokens, source: Source) -> Rewritten:
    experts = _live_ids(ids, tokens)
    return _finish(ids, experts, _look_up(experts, tables.turns.numpy(), max(source.rank, 0)), tables, tokens, source)


def split(ids: torch.Tensor, tables: LayerTables, tokens: Tokens, source: Source) -> Rewritten:
    if tables.state.numpy()[0] == PAUSED:
        return look_up(ids, tables, tokens, source)
    experts, arrays = _live_ids(ids, tokens), (table.numpy() for table in (*tables[:3], tables.shares))
    return _finish(ids, experts, _split(experts, *arrays, source.rank, source.node_size), tables, tokens, source)


def choose(ids: torch.Tensor, tables: LayerTables, tokens: Tokens, source: Source) -> Rewritten:
    state, _, crossing = tables.state.tolist()
    if state == PAUSED:
        return look_up(ids, tables, tokens, source)
    experts, ranks = _live_ids(ids, tokens), tables.replicas.shape[1]
    layout = source.rank, ranks, len(tables.counts) // ranks, source.unit, crossing, source.shared
    setting = ChoiceSetting(*layout, state, int(tables.step) >> 24 & 511)
    chosen = choose_rows(experts, tables.offers.numpy(), tables.shares.numpy(), setting)
    return _finish(ids, experts, chosen, tables, tokens, source)


def _live_ids(ids: torch.Tensor, tokens: Tokens) -> np.ndarray:
    # One dtype and layout, so that no batch has to wait for the compiler.
    experts = np.array(ids.numpy(), np.int32, order="C")
    if tokens.live is not None:
        experts[int(tokens.live) :] = -1
    return experts


def _finish(
    ids: torch.Tensor, experts: np.ndarray, chosen: np.ndarray, tables: LayerTables, tokens: Tokens, source: Source
) -> Rewritten:
    """Count and sample the routes, and build the result. chosen: as `choose_rows` returns it."""
    first, ranks = tokens.first_counted, tables.replicas.shape[1]
    own = slice(0, None) if tokens.counted is None else slice(first, first + int(tokens.counted))
    state, plain, counts, traffic, sample, step = (table.numpy() for table in tables[5:])
    _count(experts[own], chosen[own], plain, counts, traffic, max(source.rank, 0), *source[2:4], source.shared)
    _sample(experts[own], chosen[own], sample, step[0], state[1])

    routed, rank = chosen[:, :-1], chosen[:, -1:]
    rows, width = np.where(routed < 0, experts, routed), len(counts) // ranks
    if not (shared := source.shared):
        return Rewritten(torch.from_numpy(rows).to(ids.dtype), None)
    columns = np.where(rank < 0, -1, rank * (width + shared) + width + np.arange(shared))
    with_shared = np.hstack((rows + routed.clip(0) // width * shared, columns))
    return Rewritten(torch.from_numpy(rows).to(ids.dtype), torch.from_numpy(with_shared).to(ids.dtype))


@cached()
def _look_up(ids: np.ndarray, turns: np.ndarray, source: int) -> np.ndarray:
    rows = np.full((len(ids), ids.shape[1] + 1), -1, np.int32)
    for token in range(len(ids)):
        for route, expert in enumerate(ids[token]):
            if 0 <= expert < len(turns):
                rows[token, route], rows[token, -1] = turns[expert, (token + source) % turns.shape[1]], source
    return rows


@cached()
def _split(
    ids: np.ndarray,
    turns: np.ndarray,
    bins: np.ndarray,
    replicas: np.ndarray,
    shares: np.ndarray,
    source: int,
    node_size: int,
) -> np.ndarray:
    shared, ranks = replicas.shape
    routes, next_rank = np.zeros(shared + ranks, np.int64), np.zeros(shared, np.int64)
    for expert in ids.ravel():
        if 0 <= expert < len(bins):
            routes[bins[expert]] += 1
    quotas = share_out(routes[:shared], routes[shared:], replicas >= 0, shares, source, node_size)
    rows = np.full((len(ids), ids.shape[1] + 1), -1, np.int32)
    for token in range(len(ids)):
        for route, expert in enumerate(ids[token]):
            if not 0 <= expert < len(turns):
                continue
            row, index = turns[expert, 0], bins[expert]
            if index < shared:
                while quotas[index, next_rank[index]] == 0:
                    next_rank[index] += 1
                quotas[index, next_rank[index]] -= 1
                row = replicas[index, next_rank[index]]
            rows[token, route], rows[token, -1] = row, max(source, 0)
    return rows


@cached()
def _count(
    ids: np.ndarray,
    chosen: np.ndarray,
    plain: np.ndarray,
    counts: np.ndarray,
    traffic: np.ndarray,
    source: int,
    unit: int,
    once: bool,
    shared: int,
) -> None:
    ranks, top_k = len(traffic) - BY_RANK, ids.shape[1]
    # By stage and unit, the last token that was sent there.
    width, last = len(counts) // ranks, np.full((BY_RANK, ranks), -1)
    for token in range(len(ids)):
        if chosen[token, top_k] < 0:
            continue
        traffic[TOKENS] += 1
        traffic[BY_RANK + chosen[token, top_k]] += shared
        for route in range(top_k + (shared > 0)):
            row = chosen[token, route]
            if row < 0:
                continue
            as_routed, as_computed = source, row
            if route < top_k:
                counts[row] += 1
                as_routed, as_computed = plain[ids[token, route]], row // width
            for stage, rank in ((AS_ROUTED, np.int64(as_routed)), (AS_COMPUTED, np.int64(as_computed))):
                if unit and rank // unit != source // unit and not (once and last[stage, rank // unit] == token):
                    traffic[stage] += 1
                    last[stage, rank // unit] = token


@cached()
def _sample(ids: np.ndarray, chosen: np.ndarray, sample: np.ndarray, step: int, layer: int) -> None:
    period = step >> 33
    for token in range(min(len(ids), period)):
        place = ((token + step % 2**24) * SAMPLE_STRIDE + layer * LAYER_OFFSET) & (period - 1)
        if place < len(sample) and chosen[token, -1] >= 0:
            for route in range(ids.shape[1]):
                sample[place, route] = ids[token, route] if chosen[token, route] >= 0 else -1
