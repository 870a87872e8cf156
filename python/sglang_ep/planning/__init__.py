"""Planners and metrics: pure functions of arrays, in NumPy and Numba."""
