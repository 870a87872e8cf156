"""The method of SGLang's `deepseek` algorithms, for comparing with it where SGLang is not installed."""

import numpy as np


def eplb_rule(load: np.ndarray, *, ranks: int, redundant: int, nodes: int = 1, groups: int | None = None) -> np.ndarray:
    """Deal whole groups to nodes, replicate the heaviest experts of each, and deal the replicas to its ranks.

    load: [layers, experts]. Returns [layers, experts + redundant]. It takes no notice of where experts are.
    """
    layers, experts = load.shape
    nodes, groups = (nodes, groups) if groups else (1, 1)
    members = np.arange(experts).reshape(groups, -1)
    on_node = members[_deal(load[:, members].sum(axis=2), nodes)].reshape(layers * nodes, -1)
    weights = np.take_along_axis(load.repeat(nodes, axis=0), on_node, axis=1).astype(np.float32)

    rows, replicas = np.arange(len(weights)), np.ones_like(weights)
    seats = np.tile(np.arange((experts + redundant) // nodes), (len(weights), 1))
    for spare in range(weights.shape[1], seats.shape[1]):
        seats[:, spare] = (weights / replicas).argmax(axis=1)
        replicas[rows, seats[:, spare]] += 1
    order = _deal(np.take_along_axis(weights / replicas, seats, axis=1), ranks // nodes)
    return np.take_along_axis(on_node, np.take_along_axis(seats, order, axis=1), axis=1).reshape(layers, -1)


def _deal(weights: np.ndarray, hands: int) -> np.ndarray:
    """Heaviest first, each to the lightest hand that has room. weights: [rows, items]. Returns them hand by hand."""
    rows, size = np.arange(len(weights)), weights.shape[1] // hands
    if size == 1:
        return np.tile(np.arange(hands), (len(rows), 1))
    dealt = np.empty((len(rows), hands, size), np.int64)
    held, carried = np.zeros((len(rows), hands), np.int64), np.zeros((len(rows), hands))
    for items in np.argsort(-weights, axis=1, kind="stable").T:
        hand = np.where(held < size, carried, np.inf).argmin(axis=1)
        dealt[rows, hand, held[rows, hand]] = items
        held[rows, hand] += 1
        carried[rows, hand] += weights[rows, items]
    return dealt.reshape(len(rows), -1)
