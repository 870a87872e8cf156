"""Ranks that differ in speed, and the routes that each should then take."""

from collections.abc import Sequence

import numpy as np

# A rank that is slower than this is planned for as if it were not. It should be replaced.
_SLOWEST = 3


def rank_shares(ranks: int, slowness: Sequence[float] = ()) -> np.ndarray:
    """Return each rank's routes over the mean, if all are to finish together. float32 [ranks].

    slowness: each one's time for a route over a typical rank's, or none if all are alike.
    """
    speeds = 1 / np.clip(slowness if len(slowness) else np.ones(ranks), 1 / _SLOWEST, _SLOWEST)
    return (speeds / speeds.mean()).astype(np.float32)
