"""Find where a load has changed abruptly, so that plans need not wait for the windows before that to be forgotten."""

import numpy as np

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
