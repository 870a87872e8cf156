"""Our Prometheus metrics. One rank keeps them, and they cover all ranks."""

import math
from functools import partial
from itertools import product

from sglang_ep.balancing.windows import PHASES
from sglang_ep.config import MODES, TRIAL

SKIP_REASONS = ("balanced", "not_worth_it", "no_load", "failed")
TRIAL_FIGURES = ("speed_up", "low", "high")
AUDITED = ("experts", "routes")
JOBS = ("counts", "slots", "table", "placement", "baseline", "costs", "save")


class Metrics:
    def __init__(self) -> None:
        # Only now: the library looks for SGLang's multiprocess folder when it is imported.
        from prometheus_client import Counter, Gauge, Summary

        gauge = partial(Gauge, multiprocess_mode="mostrecent")
        self.balancedness = gauge(
            "sglang_ep_phase_balancedness", "Mean rank load over the busiest rank's, of late.", ["phase", "stage"]
        )
        self.crossings = gauge(
            "sglang_ep_crossings_per_token", "Slow links that a token crosses in a layer, of late.", ["phase", "stage"]
        )
        self.step_share = gauge("sglang_ep_step_share", "Each part's share of a step, of late.", ["phase", "part"])
        self.slowness = gauge("sglang_ep_rank_slowness", "A rank's time for its load over a typical one's.", ["rank"])
        self.costs = gauge("sglang_ep_cost_seconds", "What a route, a crossing and a move take.", ["of"])
        self.trial = gauge("sglang_ep_trial", "The last trial's speed-up, and its interval.", ["phase", "figure"])
        self.mode = gauge("sglang_ep_mode", "1 for the mode that is in effect.", ["mode"])
        self.memory = gauge("sglang_ep_memory_bytes", "Device memory that balancing takes on each rank.", ["use"])
        self.steps = Counter("sglang_ep_steps", "Steps whose balance has been measured.", ["phase"])
        self.planner = Summary("sglang_ep_planner_seconds", "Time spent planning.", ["planner"])
        # Prometheus keeps the label `job` for itself.
        self.late = Counter("sglang_ep_late_jobs", "Background jobs that missed their deadline.", ["work"])
        self.copies = Counter("sglang_ep_prefetch_copies", "Experts copied into prefetch slots.")
        self.hits = Counter("sglang_ep_prefetch_slot_hits", "Uses of a prefetch slot that needed no copy.")
        self.moves = Counter("sglang_ep_moves", "Experts that a rebalance brought to a rank that lacked them.")
        self.rebalances = Counter("sglang_ep_rebalances", "Rebalances carried out.")
        self.skipped = Counter("sglang_ep_skipped_rebalances", "Rebalances not carried out.", ["reason"])
        self.audited = Counter("sglang_ep_audited", "Experts in rows, and routes, that the audit has checked.", ["of"])
        # An alert cannot see the first increase of a series that did not exist before.
        for metric, labels in (
            (self.planner, ("step", "slots", "table", "placement", "baseline", "costs")),
            (self.skipped, SKIP_REASONS),
            (self.late, JOBS),
            (self.audited, AUDITED),
            (self.steps, PHASES),
            (self.mode, (*MODES, TRIAL)),
        ):
            for label in labels:
                metric.labels(label)
        for phase, figure in product(PHASES, TRIAL_FIGURES):
            self.trial.labels(phase, figure).set(math.nan)
