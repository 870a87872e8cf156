"""Fit a placement to another number of slots, where there is no load to plan from."""

import numpy as np

from sglang_ep.planning.dispatch.plain import replica_numbers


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
