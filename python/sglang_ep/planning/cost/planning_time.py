"""An estimate of how long a server takes to plan, so that a replay lags as the server would."""

# Seconds for one layer, as `benchmark.bench_planning` measures them on V3's loads with 2 slots: the slots' for each
# pair of ranks, and the table's for each rank. A placement's lag is small beside its interval, and is not estimated.
_SLOTS, _TABLE = 20e-6, 250e-6
# For each rank that a plan passes through on its way round. Not measured.
_EXCHANGE = 100e-6


def planning_seconds(job: str, layers: int, ranks: int) -> float:
    """Estimate the time from a window's sum until every rank has the plan. job: `slots`, `table` or `placement`."""
    a_layer = {"slots": _SLOTS * ranks**2, "table": _TABLE * ranks}.get(job, 0.0)
    return -(-layers // ranks) * a_layer + _EXCHANGE * ranks
