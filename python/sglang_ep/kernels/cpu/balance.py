"""The balancer's kernels in Numba. `kernels/balance.py` describes them."""

import numpy as np
import torch

from sglang_ep.jit.cache import cached
from sglang_ep.kernels.balance import LayerTables, Source, Tokens
from sglang_ep.planning.dispatch.local_split import share_out


def look_up(ids: torch.Tensor, tables: LayerTables, tokens: Tokens, source: Source) -> torch.Tensor:
    return _run(ids, tables, tokens, source, False)


def split(ids: torch.Tensor, tables: LayerTables, tokens: Tokens, source: Source) -> torch.Tensor:
    return _run(ids, tables, tokens, source, True)


def _run(ids: torch.Tensor, tables: LayerTables, tokens: Tokens, source: Source, splits: bool) -> torch.Tensor:
    # One dtype and layout, so that no batch has to wait for the compiler.
    rows = np.array(ids.numpy(), np.int32, order="C")
    live, counted = (len(ids) if size is None else int(size) for size in (tokens.live, tokens.counted))
    turns, bins, replicas, counts = (table.numpy() for table in tables)
    _rewrite(rows, turns, bins, replicas, counts, live, tokens.first_counted, counted, *source, splits)
    return torch.from_numpy(rows).to(ids.dtype)


@cached()
def _rewrite(
    ids: np.ndarray,
    turns: np.ndarray,
    bins: np.ndarray,
    replicas: np.ndarray,
    counts: np.ndarray,
    live: int,
    first_counted: int,
    counted: int,
    source: int,
    node_size: int,
    splits: bool,
) -> None:
    ids[live:] = -1
    shared = len(replicas) if splits else 0
    quotas = _quotas(ids, bins, replicas, source, node_size) if splits else np.zeros((0, 0), np.int64)
    next_rank = np.zeros(shared, np.int64)
    for token in range(len(ids)):
        turn = 0 if splits else (token + max(source, 0)) % turns.shape[1]
        for choice, expert in enumerate(ids[token]):
            if not 0 <= expert < len(turns):
                continue
            row, index = turns[expert, turn], bins[expert]
            if index < shared:
                while quotas[index, next_rank[index]] == 0:
                    next_rank[index] += 1
                quotas[index, next_rank[index]] -= 1
                row = replicas[index, next_rank[index]]
            ids[token, choice] = row
            counts[row] += first_counted <= token < first_counted + counted


@cached()
def _quotas(ids: np.ndarray, bins: np.ndarray, replicas: np.ndarray, source: int, node_size: int) -> np.ndarray:
    shared, ranks = replicas.shape
    routes = np.zeros(shared + ranks, np.int64)
    for expert in ids.ravel():
        if 0 <= expert < len(bins):
            routes[bins[expert]] += 1
    return share_out(routes[:shared], routes[shared:], replicas >= 0, source, node_size)
