"""An estimate of how long a server takes to plan, so that a replay lags as the server would."""

# Seconds for the slowest layer, a little above what `benchmark.bench_controller` measures on V3 with 2 slots: the
# slots' times the ranks squared, and the table's times the ranks. A placement's are few beside its interval.
_SLOTS, _TABLE = 20e-6, 110e-6
# For each rank that a plan passes through on its way round. Not measured.
_EXCHANGE = 100e-6


def planning_seconds(job: str, layers: int, ranks: int) -> float:
    """Estimate the time from a window's sum until every rank has the plan. job: `slots`, `table` or `placement`."""
    a_layer = {"slots": _SLOTS * ranks**2, "table": _TABLE * ranks}.get(job, 0.0)
    return -(-layers // ranks) * a_layer + _EXCHANGE * ranks
