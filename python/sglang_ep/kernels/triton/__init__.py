"""The dispatch kernels in Triton. Each has the arguments and the result of its namesake in `kernels/reference.py`."""

from sglang_ep.kernels.triton.routes import assign_routes, count_routes, first_visits
from sglang_ep.kernels.triton.rows import gather_rows, weighted_sum
from sglang_ep.kernels.triton.table import look_up

__all__ = ["assign_routes", "count_routes", "first_visits", "gather_rows", "look_up", "weighted_sum"]
