"""Our Prometheus metrics. One rank keeps them, and they cover all ranks."""

from sglang_ep.layers.moe.moonep.stats import MoonEPStats

SKIP_REASONS = ("balanced", "not_worth_it", "no_load", "failed")
# The gauges follow about the last fifty steps.
_DECAY = 0.98


class Metrics:
    def __init__(self) -> None:
        # Only now: the library looks for SGLang's multiprocess folder when it is imported.
        from prometheus_client import Counter, Gauge, Summary

        self._balancedness = Gauge(
            "sglang_ep_balancedness",
            "Mean rank load over the busiest rank's, of late.",
            ["stage"],
            multiprocess_mode="mostrecent",
        )
        self._planner = Summary("sglang_ep_planner_seconds", "Time spent planning.", ["planner"])
        self._copies = Counter("sglang_ep_prefetch_copies", "Experts copied into prefetch slots.")
        self._hits = Counter("sglang_ep_prefetch_slot_hits", "Uses of a prefetch slot that needed no copy.")
        self.moves = Counter("sglang_ep_moves", "Experts that a rebalance brought to a rank that lacked them.")
        self.rebalances = Counter("sglang_ep_rebalances", "Rebalances carried out.")
        self.skipped = Counter("sglang_ep_skipped_rebalances", "Rebalances not carried out.", ["reason"])
        for reason in SKIP_REASONS:
            self.skipped.labels(reason)
        self._last, self._seconds = MoonEPStats(), {"step": 0.0, "table": 0.0}
        self._mean = self._routed = self._computed = 0.0

    def planner_ran(self, planner: str, seconds: float) -> bool:
        """seconds: its sum since the start. Returns whether that has grown."""
        more, self._seconds[planner] = seconds - self._seconds[planner], seconds
        if more:
            self._planner.labels(planner).observe(more)
        return more > 0

    def step_planned(self, totals: MoonEPStats) -> None:
        """totals: since the start."""
        last, self._last = self._last, totals
        self._copies.inc(totals.copies - last.copies)
        self._hits.inc(totals.slot_hits - last.slot_hits)
        self._mean = self._mean * _DECAY + totals.mean_load - last.mean_load
        self._routed = self._routed * _DECAY + totals.peak_as_routed - last.peak_as_routed
        self._computed = self._computed * _DECAY + totals.peak_as_computed - last.peak_as_computed
        if self._routed:
            self._set_balancedness(self._mean / self._routed, self._mean / self._computed)

    def placement_planned(self, balancedness: float, seconds: float) -> None:
        self._planner.labels("placement").observe(seconds)
        # With no planner for each batch, routes are computed as routed, and only the rebalancer sees all ranks'.
        if not self._routed:
            self._set_balancedness(balancedness, balancedness)

    def _set_balancedness(self, routed: float, computed: float) -> None:
        self._balancedness.labels("routed").set(routed)
        self._balancedness.labels("computed").set(computed)
