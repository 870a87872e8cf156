"""Our Prometheus metrics. One rank keeps them, and they cover all ranks."""

from collections import defaultdict

import numpy as np

from sglang_ep.eplb.meter import Balance

SKIP_REASONS = ("balanced", "not_worth_it", "no_load", "failed")
# The gauges follow about the last fifty steps.
_DECAY = 0.98


class Metrics:
    def __init__(self) -> None:
        # Only now: the library looks for SGLang's multiprocess folder when it is imported.
        from prometheus_client import Counter, Gauge, Summary

        meaning = "Mean rank load over the busiest rank's, of late"
        self._balancedness = Gauge("sglang_ep_balancedness", f"{meaning}.", ["stage"], multiprocess_mode="mostrecent")
        self._by_phase = Gauge(
            "sglang_ep_phase_balancedness", f"{meaning}, by phase.", ["phase", "stage"], multiprocess_mode="mostrecent"
        )
        self.planner = Summary("sglang_ep_planner_seconds", "Time spent planning.", ["planner"])
        self.copies = Counter("sglang_ep_prefetch_copies", "Experts copied into prefetch slots.")
        self.hits = Counter("sglang_ep_prefetch_slot_hits", "Uses of a prefetch slot that needed no copy.")
        self.moves = Counter("sglang_ep_moves", "Experts that a rebalance brought to a rank that lacked them.")
        self.rebalances = Counter("sglang_ep_rebalances", "Rebalances carried out.")
        self.skipped = Counter("sglang_ep_skipped_rebalances", "Rebalances not carried out.", ["reason"])
        for reason in SKIP_REASONS:
            self.skipped.labels(reason)
        # The mean and the two peaks, for each phase and, under None, for both.
        self._recent: dict[str | None, np.ndarray] = defaultdict(lambda: np.zeros(3))

    def measured(self, phase: str, window: Balance) -> None:
        for key, gauge, labels in ((None, self._balancedness, ()), (phase, self._by_phase, (phase,))):
            latest = (window.mean_load, window.peak_as_routed, window.peak_as_computed)
            mean, routed, computed = self._recent[key] = self._recent[key] * _DECAY**window.steps + latest
            if window.mean_load:
                gauge.labels(*labels, "routed").set(mean / routed)
                gauge.labels(*labels, "computed").set(mean / computed)
