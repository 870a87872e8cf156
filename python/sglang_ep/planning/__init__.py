"""Planners and metrics: functions of arrays, in NumPy and Numba. They keep no state between calls."""
