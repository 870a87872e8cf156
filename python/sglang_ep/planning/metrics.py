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
