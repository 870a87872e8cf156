"""A trial: serve live traffic as the baseline and as ours by turns, and compare what its clients get."""

import itertools
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import nnls
from scipy.special import stdtrit

from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.eplb.schedule import EplbSchedule
from sglang_ep.balancing.interfaces import LaggedVote, Messages, Times, TrialRequest
from sglang_ep.balancing.telemetry import NO_INTERVAL, NO_STEPS, StepTimes, parts_of
from sglang_ep.balancing.windows import DECODE, LENGTHS, PHASES
from sglang_ep.config import BASELINE, ON

# A trial's schedule. It goes by steps, so that every rank follows the same one.


COUNTING, PLANNING, MOVING, SETTLING, MEASURING = "counting", "planning", "moving", "settling", "measuring"
# As `LENGTHS` counts steps: the load that a new server first gathers, a block, and the wait before one.
# Decode's table is planned within that wait. The slots need a whole block, but only once.
_LEAST_LOAD, _BLOCK, _SETTLING = 320, 64, 24
# Where the requests are balanced too, a prefill server's queues take this long to become a side's own.
_BLOCK_FOR_QUEUES, _SETTLING_FOR_QUEUES = 512, 192
# Blocks grow by their first length after so many pairs, so that a long trial moves fewer weights.
_PAIRS_A_LENGTH = 16


class Trial:
    """Runs pairs of blocks, one on each side, in random order.

    stage: what the step that is running is for. planned: both sides have a placement for the recent load.
    """

    def __init__(
        self,
        request: TrialRequest,
        seed: int,
        deployment: Deployment,
        eplb: EplbSchedule | None,
        serve: Callable[[str], None],
        times: Times,
        ranks: Messages,
    ) -> None:
        """serve: changes sides."""
        self.request, self._random, self._interval, self._eplb = request, random.Random(seed), deployment.interval, eplb
        queues = deployment.config.plan.requests and deployment.prefills
        self._block, self._settling = (_BLOCK_FOR_QUEUES, _SETTLING_FOR_QUEUES) if queues else (_BLOCK, _SETTLING)
        self._serve, self._times, self._over = serve, times, LaggedVote(ranks.vote)
        self._stages, self.stage, self.planned = self._run(), COUNTING, False
        self._steps = self._length = 0
        times.begin_trial(request.number, queues)

    def before_step(self, phase: str) -> bool:
        """Returns False if the trial is over, which it is once any rank has said so."""
        if any(self._over.result()):
            return False
        self._over.post([not self.request.running or self._times.is_sure()])
        self.stage = next(self._stages)
        self._steps, self._length = self._steps + 1, self._length + LENGTHS[phase]
        return True

    def _run(self) -> Iterator[str]:
        """Yield each step's stage."""
        eplb, planned_at, last = self._eplb, -self._interval, ""
        while eplb and eplb.recent.steps < self._interval and eplb.recent.length < _LEAST_LOAD:
            yield COUNTING
        for pair in itertools.count():
            # Both are planned from the same load, and so grow stale alike.
            if eplb and self._steps - planned_at >= self._interval:
                eplb.refit_both()
                while eplb.planning:
                    yield PLANNING
                planned_at, last, self.planned = self._steps, "", True
            for side in self._random.sample((ON, BASELINE), 2):
                if side != last:
                    self._serve(last := side)
                    while eplb and not eplb.settled:
                        yield MOVING
                    yield from self._lasting(SETTLING, max(self._settling, _BLOCK * (not pair)))
                yield from self._lasting(MEASURING, self._block * (1 + pair // _PAIRS_A_LENGTH))
            self._times.end_pair()

    def _lasting(self, stage: str, length: int) -> Iterator[str]:
        end = self._length + length
        while self._length < end:
            yield stage


# What a trial has found: each side's throughput and latencies, and the speed-up, with 95% intervals.
#
# A step's *work* is the time that its tokens and their context take, by one model that is fitted to both sides. A
# side's speed is all its work over all its time, so a rare long step counts for as long as it took. The sides get the
# same traffic, so the model only takes out noise. Neighbouring steps share their noise, so the intervals come from
# resampling whole pairs of blocks.


SIDES, LATENCIES = (BASELINE, ON), ("first_token", "between_tokens")
# Latencies are counted in bins that are 4% wide, from 0.1 ms to three hours. One more entry has their sum.
_SHORTEST, _BIN, BINS = 1e-4, 0.04, 464
LEAST_PAIRS, _RESAMPLES, _ROUNDS = 4, 200, 10
# A side may not yet have met a rare step. The interval allows for one that takes this many times the mean.
_UNSEEN_STALL = 15
# A 99th percentile needs this many latencies.
_LEAST_FOR_P99 = 200
# A trial is sure after so many pairs, once the interval reaches no further than 1%, or than a fifth of the difference.
# Stopping as soon as an interval left out 1 would find gains that are not there.
_SURE_PAIRS, _PRECISION, _OF_DIFFERENCE = 8, 0.01, 0.2
# A phase that takes less of the time than this has no say in the overall speed-up.
_NEGLIGIBLE = 0.05


class Step(NamedTuple):
    """All ranks' part of one step. A pair is a token and one before it in its request.

    cached_tokens, cached_pairs: what prefix caches have spared the requests that begin in it.
    queued: prompt tokens were left waiting. measured: it is in a block, and not between two.
    """

    phase: str
    ours: bool
    seconds: float
    tokens: float
    pairs: float = 0
    cached_tokens: float = 0
    cached_pairs: float = 0
    queued: bool = False
    measured: bool = True


def add_latency(counts: np.ndarray, seconds: float, tokens: int = 1) -> None:
    """Count some tokens that have taken so many seconds each. counts: float64 [BINS + 1]."""
    counts[min(int(math.log(max(seconds / _SHORTEST, 1)) / _BIN), BINS - 1)] += tokens
    counts[BINS] += seconds * tokens


# The sums that are kept of a side's steps. The first three are what its work is made of.
_FIXED, _TOKENS, _PAIRS, _SECONDS, _STEPS, _BUSY_TOKENS, _BUSY_SECONDS = range(_SUMS := 7)


class _Phase:
    """One phase's steps. open: those of the pair of blocks that is running.

    by_pair: each [sides, sums]. whole: [sums] with the steps between the blocks.
    """

    def __init__(self, decodes: bool, balances_requests: bool) -> None:
        self._decodes, self._balances_requests, self.open = decodes, balances_requests and not decodes, list[Step]()
        self.by_pair: list[np.ndarray] = []
        self.whole, self.longest, self._products = np.zeros(_SUMS), 0.0, np.zeros((2, 4, 4))
        # By the rounded logarithm of a step's tokens: each side's steps, tokens and seconds.
        self._by_size: dict[int, np.ndarray] = defaultdict(lambda: np.zeros((2, 3)))

    def end_pair(self) -> None:
        columns = np.array([step[1:] for step in self.open], np.float64).reshape(-1, len(Step._fields) - 1).T
        ours, seconds, tokens, pairs, cached_tokens, cached_pairs, queued, measured = columns
        # A step's fixed time is work if the traffic has sized the step. A side that cuts batches has chosen to pay it.
        fixed, busy = 1 - queued * self._balances_requests, np.maximum(queued, self._decodes)
        computed = np.array([fixed, tokens, pairs, seconds])
        sums = np.vstack((computed, np.ones_like(busy), busy * (tokens + cached_tokens), busy * seconds))
        # A side that chooses the ranks has earned its cache hits.
        sums[[_TOKENS, _PAIRS]] += np.array([cached_tokens, cached_pairs]) * self._balances_requests
        by_side = np.array([1 - ours, ours]) * measured
        self.by_pair.append(by_side @ sums.T)
        self.whole += sums.sum(axis=1)
        self._products += by_side[:, None] * computed @ computed.T
        self.longest, self.open = max(self.longest, (seconds * measured).max(initial=0)), []
        for size in np.unique(sizes := np.rint(2 * np.log2(tokens))):
            self._by_size[size] += by_side * (sizes == size) @ np.column_stack((np.ones_like(busy), tokens, seconds))

    @property
    def total(self) -> np.ndarray:
        return np.reshape(self.by_pair, (-1, 2, _SUMS)).sum(axis=0)

    @property
    def pairs(self) -> int:
        """Count those in which both sides had this phase."""
        return int(np.reshape(self.by_pair, (-1, 2, _SUMS))[..., _STEPS].all(axis=1).sum())

    def work_model(self) -> np.ndarray:
        """Fit the seconds of a step, a token and a pair. Our steps are scaled by the speed-up, which is not theirs."""
        speed_up, total = 1.0, self.total
        for _ in range(_ROUNDS):
            scale = np.array([1, 1, 1, speed_up])
            products = self._products[0] + self._products[1] * np.outer(scale, scale)
            sizes = np.sqrt(products.diagonal()) + 1e-30
            # Any square root of the products stands for the steps in a least-squares fit.
            values, vectors = np.linalg.eigh(products / np.outer(sizes, sizes))
            root = (vectors * np.sqrt(values.clip(0))).T
            model = nnls(root[:, :3], root[:, 3])[0] * sizes[3] / sizes[:3]
            speed_up = float(np.divide(*_speeds(total, model)[::-1]))
        return np.asarray(model)

    def unseen(self) -> float:
        """Return the share of a side's time that one rare step would add."""
        seconds, steps = self.total[:, _SECONDS], self.total[:, _STEPS]
        return float(max(_UNSEEN_STALL / steps.min(), self.longest / seconds.min()))

    def sizes(self) -> list[dict[str, float]]:
        """List each side's mean step for each number of tokens that both have had."""
        rows = []
        for steps, tokens, seconds in (self._by_size[size].T for size in sorted(self._by_size)):
            if steps.all():
                times = {f"{side}_ms": float(1e3 * own) for side, own in zip(SIDES, seconds / steps, strict=True)}
                rows.append({"tokens": float(tokens.sum() / steps.sum()), "steps": int(steps.sum()), **times})
        return rows


class TrialResults:
    """figures: in JSON's types. They are replaced whole after each pair of blocks, so any thread may read them."""

    def __init__(self, number: int, balances_requests: bool = False) -> None:
        self._phases = {phase: _Phase(phase == DECODE, balances_requests) for phase in PHASES}
        self._latencies: list[np.ndarray] = []
        self._timed: dict[tuple[str, str], list[tuple[float, ...]]] = defaultdict(list)
        self._history: dict[str, list[list[float]]] = defaultdict(list)
        self._number = number
        self.figures: dict[str, Any] = {"number": number, "pairs": 0, "sure": False, **dict.fromkeys(PHASES, NO_STEPS)}

    def add(self, step: Step) -> None:
        if step.tokens and step.seconds > 0:
            self._phases[step.phase].open.append(step)

    def add_parts(self, side: str, step: StepTimes) -> None:
        self._timed[step.phase, side].append(step.parts)

    def end_pair(self, latencies: np.ndarray) -> None:
        """latencies: [sides, LATENCIES, BINS + 1] of its blocks, from `add_latency`."""
        for phase in self._phases.values():
            phase.end_pair()
        self._latencies.append(latencies)
        self._update()

    def _update(self) -> None:
        pairs = len(self._latencies)
        # How often each pair is taken: once in the first row, which is the estimate, and at random in the others.
        weights = np.random.default_rng(0).multinomial(pairs, np.ones(pairs) / pairs, _RESAMPLES + 1)
        weights[0] = 1
        models = {name: phase.work_model() for name, phase in self._phases.items() if phase.pairs >= LEAST_PAIRS}
        with np.errstate(divide="ignore", invalid="ignore"):
            sums = {name: np.tensordot(weights, phase.by_pair, 1) for name, phase in self._phases.items()}
            figures = {name: self._of_phase(name, sums[name], models.get(name)) for name in PHASES}
            overall, cost = self._overall(sums, models)
            clients = self._clients(sums, weights)
        sure = pairs >= _SURE_PAIRS and bool(overall["speed_up"])
        if sure:
            gain, reach = abs(math.log(overall["speed_up"])), math.log(overall["high"] / overall["speed_up"])
            sure = reach <= max(_PRECISION, _OF_DIFFERENCE * gain)
        whole = {"number": self._number, "pairs": pairs, "sure": sure, "faster": _faster(overall)}
        self.figures = whole | figures | {"overall": overall, "clients": clients, "cost": cost}

    def _of_phase(self, name: str, sums: np.ndarray, model: np.ndarray | None) -> dict[str, Any]:
        phase, found = self._phases[name], dict(NO_INTERVAL)
        if model is not None:
            speeds = _speeds(sums, model)
            found |= _interval(speeds[:, 1] / speeds[:, 0], phase.pairs, phase.unseen(), "speed_up") or {}
        if found["speed_up"]:
            self._history[name].append([len(self._latencies), *found.values()])
        steps, seconds = phase.total[:, [_STEPS, _SECONDS]].sum(axis=0).tolist()
        found |= {"steps": int(steps), "pairs": phase.pairs, "seconds": seconds, "sizes": phase.sizes()}
        time = {side: parts_of(self._timed[name, side]) for side in SIDES}
        return found | {"history": list(self._history[name]), "time": time}

    def _overall(self, sums: dict[str, np.ndarray], models: dict[str, np.ndarray]) -> tuple[dict[str, Any], Any]:
        """Return the speed-up on all the traffic, and what the trial has cost beside the faster side alone."""
        seconds = {name: phase.total[:, _SECONDS].sum() for name, phase in self._phases.items()}
        shares = {name: own / sum(seconds.values()) for name, own in seconds.items()}
        main = {name: self._phases[name] for name, share in shares.items() if share > _NEGLIGIBLE}
        if not main or main.keys() - models.keys():
            return NO_INTERVAL, None
        # The seconds that each side would have taken for all the work that was done during the trial.
        alone = np.sum([main[name].whole[:3] @ models[name] / _speeds(sums[name], models[name]) for name in main], 0)
        unseen = math.hypot(*(shares[name] * phase.unseen() for name, phase in main.items()))
        pairs, spent = min(phase.pairs for phase in main.values()), sum(each.whole[_SECONDS] for each in main.values())
        lost = float(max(spent - alone[0].min(), 0))
        found = _interval(alone[:, 0] / alone[:, 1], pairs, unseen, "speed_up")
        return found or NO_INTERVAL, {"seconds": lost, "share": float(lost / spent)}

    def _clients(self, sums: dict[str, np.ndarray], weights: np.ndarray) -> dict[str, Any]:
        """Give each figure that clients see, for both sides and as ours over the baseline's."""
        values = {
            f"{name}_tokens_per_second": own[..., _BUSY_TOKENS] / own[..., _BUSY_SECONDS] for name, own in sums.items()
        }
        for name, by_pair in zip(LATENCIES, np.moveaxis(np.array(self._latencies), 2, 0), strict=True):
            if len(bins := np.flatnonzero(by_pair[..., :BINS].any(axis=(0, 1)))):
                below = np.tensordot(weights, by_pair[..., bins], 1).cumsum(axis=2)
                values[f"{name}_mean_ms"] = 1e3 * weights @ by_pair[..., BINS] / below[..., -1]
                if below[0, :, -1].min() >= _LEAST_FOR_P99:
                    at = bins[(below >= 0.99 * below[..., -1:]).argmax(axis=2)]
                    values[f"{name}_p99_ms"] = 1e3 * _SHORTEST * np.exp((at + 0.5) * _BIN)
        found = {}
        for name, own in values.items():
            columns = {BASELINE: own[:, 0], ON: own[:, 1], "ratio": own[:, 1] / own[:, 0]}
            # A percentile is known only to its bin.
            least = _BIN if "p99" in name else 0
            row = {column: _interval(each, len(self._latencies), least) for column, each in columns.items()}
            if all(row.values()):
                found[name] = row
        return found


def _faster(overall: dict[str, Any]) -> str | None:
    if not overall["speed_up"] or overall["low"] <= 1 <= overall["high"]:
        return None
    return ON if overall["low"] > 1 else BASELINE


def _speeds(sums: np.ndarray, model: np.ndarray) -> np.ndarray:
    """Return the work that is done in a second. sums: [..., sums]."""
    return np.asarray(sums[..., :3] @ model / sums[..., _SECONDS])


def _interval(values: np.ndarray, pairs: int, unseen: float = 0, name: str = "value") -> dict[str, float] | None:
    """values: the estimate, and then the resampled ones. Returns None while the interval would say nothing."""
    logs = np.log(values)
    known = logs[np.isfinite(logs)]
    if pairs < LEAST_PAIRS or not np.isfinite(logs[0]) or len(known) < 0.95 * len(logs):
        return None
    reach = math.hypot(stdtrit(pairs - 1, 0.975) * known.std() * math.sqrt(pairs / (pairs - 1)), unseen)
    value = float(values[0])
    return {name: value, "low": value / math.exp(reach), "high": value * math.exp(reach)} if reach < 2 else None
