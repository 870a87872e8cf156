"""How even a load is."""

import numpy as np
from numpy.typing import ArrayLike


def balancedness(rank_loads: ArrayLike) -> float:
    """Summed mean load over summed peak load; 1 is perfect, and so is no load at all.

    rank_loads: [..., ranks]. Each row is one wait for the busiest rank, so pass steps and layers unsummed.
    """
    loads = np.asarray(rank_loads)
    peak = loads.max(axis=-1).sum()
    return float(loads.mean(axis=-1).sum() / peak) if peak else 1.0


def rank_loads(load: ArrayLike, placement: ArrayLike, ranks: int) -> np.ndarray:
    """load: [..., layers, experts]; placement: [layers, slots]. Returns [..., layers, ranks]. Replicas share."""
    load, placement = np.asarray(load), np.asarray(placement)
    layers = np.arange(len(placement))[:, None]
    replicas = _holdings(placement, 1, load.shape[-1])[:, 0]
    shares = load[..., layers, placement] / replicas[layers, placement]
    return shares.reshape(*shares.shape[:-1], ranks, -1).sum(axis=-1)


def arrivals(before: ArrayLike, after: ArrayLike, ranks: int) -> np.ndarray:
    """before, after: [layers, slots]. Returns [layers, ranks] the moves: experts that a rank gains and had not."""
    before, after = np.asarray(before), np.asarray(after)
    experts = int(max(before.max(), after.max())) + 1
    return ((_holdings(after, ranks, experts) > 0) & (_holdings(before, ranks, experts) == 0)).sum(axis=2)


def _holdings(placement: np.ndarray, ranks: int, experts: int) -> np.ndarray:
    """[layers, ranks, experts] how many slots each has there."""
    rows = placement.reshape(len(placement) * ranks, -1)
    flat = rows + np.arange(len(rows))[:, None] * experts
    return np.bincount(flat.ravel(), minlength=len(rows) * experts).reshape(len(placement), ranks, experts)
