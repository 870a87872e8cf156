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
    """Return each rank's load, [..., layers, ranks], if an expert's replicas share its routes evenly.

    load: [..., layers, experts]. placement: [layers, slots].
    """
    load, placement = np.asarray(load), np.asarray(placement)
    layers = np.arange(len(placement))[:, None]
    replicas = _holdings(placement, 1, load.shape[-1])[:, 0]
    shares = load[..., layers, placement] / replicas[layers, placement]
    return shares.reshape(*shares.shape[:-1], ranks, -1).sum(axis=-1)


def arrivals(before: ArrayLike, after: ArrayLike, ranks: int) -> np.ndarray:
    """Count the experts that each rank gains, [layers, ranks]. before, after: placements, [layers, slots]."""
    before, after = np.asarray(before), np.asarray(after)
    experts = int(max(before.max(), after.max())) + 1
    return ((_holdings(after, ranks, experts) > 0) & (_holdings(before, ranks, experts) == 0)).sum(axis=2)


def _holdings(placement: np.ndarray, ranks: int, experts: int) -> np.ndarray:
    """Count the slots that each expert has on each rank. Returns [layers, ranks, experts]."""
    rows = placement.reshape(len(placement) * ranks, -1)
    flat = rows + np.arange(len(rows))[:, None] * experts
    return np.bincount(flat.ravel(), minlength=len(rows) * experts).reshape(len(placement), ranks, experts)
