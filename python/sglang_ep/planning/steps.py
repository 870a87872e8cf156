"""Divide recorded steps into those that a plan is fitted to and those that judge it, and let few stand for many."""

import numpy as np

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
