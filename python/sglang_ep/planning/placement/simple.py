"""Placements that take no search: SGLang's, and one that is resized."""

import numpy as np

from sglang_ep.planning.dispatch.plain import replica_numbers

# The method of SGLang's `deepseek` algorithms, for comparing with it where SGLang is not installed.


def eplb_rule(load: np.ndarray, *, ranks: int, redundant: int, nodes: int = 1, groups: int | None = None) -> np.ndarray:
    """Pack whole groups onto nodes, replicate the heaviest experts of each, and pack the replicas onto its ranks.

    load: [layers, experts]. Returns [layers, experts + redundant]. It takes no notice of where experts are.
    """
    layers, experts = load.shape
    nodes, groups = (nodes, groups) if groups else (1, 1)
    members = np.arange(experts).reshape(groups, -1)
    on_node = members[_pack(load[:, members].sum(axis=2), nodes)].reshape(layers * nodes, -1)
    weights = np.take_along_axis(load.repeat(nodes, axis=0), on_node, axis=1).astype(np.float32)

    rows, replicas = np.arange(len(weights)), np.ones_like(weights)
    slots = np.tile(np.arange((experts + redundant) // nodes), (len(weights), 1))
    for spare in range(weights.shape[1], slots.shape[1]):
        slots[:, spare] = (weights / replicas).argmax(axis=1)
        replicas[rows, slots[:, spare]] += 1
    order = _pack(np.take_along_axis(weights / replicas, slots, axis=1), ranks // nodes)
    return np.take_along_axis(on_node, np.take_along_axis(slots, order, axis=1), axis=1).reshape(layers, -1)


def _pack(weights: np.ndarray, packs: int) -> np.ndarray:
    """Give each item, heaviest first, to the lightest pack that has room.

    weights: [rows, items]. Returns the items' indices, pack by pack.
    """
    rows, size = np.arange(len(weights)), weights.shape[1] // packs
    if size == 1:
        return np.tile(np.arange(packs), (len(rows), 1))
    packed = np.empty((len(rows), packs, size), np.int64)
    held, loads = np.zeros((len(rows), packs), np.int64), np.zeros((len(rows), packs))
    for items in np.argsort(-weights, axis=1, kind="stable").T:
        pack = np.where(held < size, loads, np.inf).argmin(axis=1)
        packed[rows, pack, held[rows, pack]] = items
        held[rows, pack] += 1
        loads[rows, pack] += weights[rows, items]
    return packed.reshape(len(rows), -1)


# Fit a placement to another number of slots, where there is no load to plan from.


def resized(placement: np.ndarray, slots: int) -> np.ndarray:
    """Keep the experts in their order, so that those that were near stay near. placement: [layers, any slots].

    An expert's copies stand for its load: the last are dropped first, and the most copied experts get the new ones.
    """
    return np.stack([_with_fewer(row, slots) if slots <= len(row) else _with_more(row, slots) for row in placement])


def _with_fewer(row: np.ndarray, slots: int) -> np.ndarray:
    return row[np.sort(np.argsort(replica_numbers(row), kind="stable")[:slots])]


def _with_more(row: np.ndarray, slots: int) -> np.ndarray:
    more = slots - len(row)
    added = np.resize(np.argsort(-np.bincount(row), kind="stable"), more)
    # Spread evenly, and beginning far from the homes of the first, so that few share a rank with their other copies.
    return np.insert(row, (np.arange(more) + 1) * len(row) // more, added[::-1])
