"""What the planners ask of a load: how even it is, which steps judge a plan, and when it has changed."""

import numpy as np
from numpy.typing import ArrayLike

# In a sample of a layer's tokens. More hardly improve a plan, and the search takes time in proportion.
SAMPLED_TOKENS = 8192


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
    replicas = np.array([np.bincount(row, minlength=load.shape[-1]) for row in placement])
    shares = load[..., layers, placement] / replicas[layers, placement]
    return shares.reshape(*shares.shape[:-1], ranks, -1).sum(axis=-1)


def arrivals(before: ArrayLike, after: ArrayLike, ranks: int) -> np.ndarray:
    """Count the experts that each rank gains, [layers, ranks]. before, after: placements, [layers, slots]."""
    before, after = np.asarray(before), np.asarray(after)
    shape = len(before) * ranks, int(max(before.max(), after.max())) + 1
    return (holders(after, *shape) & ~holders(before, *shape)).sum(axis=1).reshape(-1, ranks)


def holders(slots: np.ndarray, owners: int, experts: int) -> np.ndarray:
    """Mark the experts that each rank or node has, bool [owners, experts]. Each owns an equal run of the slots."""
    held = np.zeros((owners, experts + 1), np.bool_)
    held[np.arange(owners)[:, None], slots.reshape(owners, -1)] = True
    return held[:, :experts]


# Divide recorded steps into those that a plan is fitted to and those that judge it, and let few stand for many.


# With fewer steps, plans are fitted to them all.
LEAST_STEPS = 8


def judging(steps: int) -> np.ndarray:
    """Mark the half of the steps that plans are judged on. It comes in runs: a long prompt fills several in a row."""
    return np.arange(steps) * LEAST_STEPS // max(steps, 1) % 2 == 1


def with_totals(steps: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Scale each expert's routes in some steps to its total over many more, keeping how the steps differ.

    steps: [steps, ..., experts]. totals: [..., experts].
    """
    # An expert that these steps lack gets its routes by their sizes.
    steps = steps + 1e-6 * steps.mean(axis=-1, keepdims=True) + 1e-30
    return np.asarray(steps / steps.sum(axis=0) * totals)


# Find where a load has changed abruptly, so that plans need not wait for the windows before that to be forgotten.


# A change is this many times the usual difference between neighbouring windows, of which there must be this many.
_TIMES_USUAL, _LEAST_WINDOWS = 2.5, 4


def windows_since_change(loads: np.ndarray) -> np.ndarray:
    """Mark the windows from each layer's last abrupt change on, or all if there is none.

    loads: [windows, layers, experts], oldest first. Returns bool [windows, layers].
    """
    if len(loads) < _LEAST_WINDOWS:
        return np.ones(loads.shape[:2], np.bool_)
    shares = loads / np.maximum(loads.sum(axis=2, keepdims=True), 1e-30)
    differences = np.abs(np.diff(shares, axis=0)).sum(axis=2)
    changes = (differences > _TIMES_USUAL * np.median(differences, axis=0)) & loads[1:].any(axis=2)
    so_far = np.vstack((np.zeros(loads.shape[1]), changes.cumsum(axis=0)))
    return so_far == so_far[-1]
