"""A rank's timers: of a sample of the steps, and of every step of a trial."""

import random
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from sglang_ep.balancing.balancer import StepCounts
from sglang_ep.balancing.collectives import HostCollectives, to_device
from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.interfaces import Transfers
from sglang_ep.balancing.telemetry import SPANS, StepTimes, TimeFigures, divide
from sglang_ep.balancing.trial import BINS, COUNTING, LATENCIES, MEASURING, SIDES, Step, TrialResults, add_latency
from sglang_ep.balancing.windows import DECODE, PHASES, PREFILL
from sglang_ep.config import ON
from sglang_ep.kernels.balance import AS_COMPUTED, BY_RANK
from sglang_ep.kernels.choice import Stamp
from sglang_ep.planning.cost.measured import Measured, Work, fit_costs
from sglang_ep.planning.transfers import link_time

# Time a sample of the steps, and of the moves. The times stay on the device until the ranks' are summed.


_MOVES = "moves"
# One in so many is timed, but all of the first few in a mode, so that there soon are figures.
_ONE_IN, _FIRST = {PREFILL: 8, DECODE: 64, _MOVES: 4}, 8
# A server's first steps compile and allocate.
_WARM_UP_STEPS = 2
# A timed step times at most so many layers, in turn. A graph times the same ones in every replay, one in so many.
_MOST_LAYERS, _ONE_LAYER_IN = 8, 16
# The costs are fitted to this many of each kind, and again after so many new ones.
_KEPT, _A_FIT = 64, 8
# A rank's entries for a layer: its spans, the crossings that it sent, and its routes to `Deployment.shared_at_home`.
_CROSSINGS, _AT_HOME, _ENTRIES = range(len(SPANS), len(SPANS) + 3)


class StepTimer:
    """Every rank makes the same calls between steps, and so times the same ones."""

    def __init__(
        self,
        deployment: Deployment,
        shape: tuple[int, Sequence[int]],
        rank: int,
        stamp: Stamp,
        collectives: HostCollectives,
        device: torch.device,
    ) -> None:
        """shape: the model's layers, and the MoE layers among them that call `start` and `stop`."""
        self._deployment, self._rank, self._stamp, self._collectives = deployment, rank, stamp, collectives
        # After the layers' rows comes the whole step's. Only this rank's column is written, so the sum has them all.
        self._times = torch.zeros((shape[0] + 1, deployment.ranks, _ENTRIES), dtype=torch.int64, device=device)
        self._flat, self._layers = self._times.view(-1), list(shape[1])
        self._move_times = self._times.new_zeros(deployment.ranks)
        self._whole = self._index(shape[0], 0)
        middle = min(_ONE_LAYER_IN, len(self._layers)) // 2
        self._in_graphs = frozenset(self._layers[middle::_ONE_LAYER_IN] if device.type != "cpu" else ())
        self._random, self._sampled = random.Random(0), Counter[str]()
        self._steps = self._turn = self._unfitted = 0
        self._phase: str | None = None
        self._timed, self._within = frozenset[int](), False
        # Only the thread that sums uses these.
        self._work = {phase: deque[Work](maxlen=_KEPT) for phase in PHASES}
        self._moves_us = deque[float](maxlen=_KEPT)
        # No kernel may be compiled while a graph is captured.
        stamp(self._flat, self._whole, 0)

    def restart(self) -> None:
        """Time the next few steps, as in a new mode."""
        self._sampled.clear()

    def before_step(self, phase: str, tokens: int, always: bool = False) -> None:
        """tokens: those that this rank will route."""
        self._steps += 1
        if self._steps <= _WARM_UP_STEPS or not (self._takes(phase) or always):
            return
        turns, self._turn = max(-(-len(self._layers) // _MOST_LAYERS), 1), self._turn + 1
        self._phase, self._timed = phase, frozenset(self._layers[self._turn % turns :: turns])
        self._times.zero_()
        if at_home := tokens * self._deployment.shared_at_home:
            self._times[:-1, self._rank, _AT_HOME].fill_(at_home)
        self._stamp(self._flat, self._whole, -1)

    def start(self, layer: int, span: int) -> bool:
        """Start a span, if it is to be timed and is not within another. Returns whether `stop` must be called."""
        wanted = layer in self._timed or (layer in self._in_graphs and torch.cuda.is_current_stream_capturing())
        if not wanted or self._within:
            return False
        self._within = True
        self._stamp(self._flat, self._index(layer, span), -1)
        return True

    def stop(self, layer: int, span: int) -> None:
        self._stamp(self._flat, self._index(layer, span), 1)
        self._within = False

    def after_step(self, counts: StepCounts | None, then: Callable[[StepTimes], None]) -> None:
        """then: is told of the step if it was timed, on the thread that sums."""
        phase, self._phase, self._timed = self._phase, None, frozenset()
        if not phase or counts is None:
            return
        self._stamp(self._flat, self._whole, 1)
        tensors = [self._times, counts.computed]
        if counts.traffic is not None:
            self._times[:-1, self._rank, _CROSSINGS] = counts.traffic[:, AS_COMPUTED]
            tensors.append(counts.traffic)
        self._collectives.submit(tensors, partial(self._summed, phase, then))
        self._unfitted += 1

    @contextmanager
    def moving(self, moves: Transfers) -> Iterator[None]:
        """Time the block, which sends these experts."""
        far = self._deployment.costs.far
        size = link_time(np.concatenate(list(moves.values())), self._deployment.node_size, far) / far
        if not size or not self._takes(_MOVES):
            yield
            return
        self._move_times.zero_()
        self._stamp(self._move_times, self._rank, -1)
        yield
        self._stamp(self._move_times, self._rank, 1)
        self._collectives.submit([self._move_times], lambda times: self._moves_us.append(self._us(times.max()) / size))

    def take_fit(self) -> Callable[[Measured], Measured] | None:
        if self._unfitted < _A_FIT:
            return None
        self._unfitted, work = 0, self._work
        kept = self._collectives.afterwards(lambda: (list(work[PREFILL]), list(work[DECODE]), list(self._moves_us)))
        return lambda old: fit_costs(*kept.result(), old)

    def _takes(self, kind: str) -> bool:
        """At random, since traffic may have a period of its own."""
        taken = self._sampled[kind] < _FIRST or self._random.random() * _ONE_IN[kind] < 1
        self._sampled[kind] += taken
        return taken

    def _index(self, layer: int, entry: int) -> int:
        return (layer * self._deployment.ranks + self._rank) * _ENTRIES + entry

    def _us(self, nanoseconds: np.ndarray) -> np.ndarray:
        """The ranks that share a rank's experts under tensor parallelism have added to its column too."""
        return nanoseconds / (1e3 * self._collectives.ranks / self._deployment.ranks)

    def _summed(
        self,
        phase: str,
        then: Callable[[StepTimes], None],
        times: np.ndarray,
        computed: np.ndarray,
        traffic: np.ndarray | None = None,
    ) -> None:
        deployment, links = self._deployment, self._deployment.links
        timed = np.flatnonzero((times[:-1, :, : len(SPANS)] > 0).all(axis=(1, 2)))
        if not len(timed):
            return
        by_row, crossings = computed[timed].reshape(len(timed), deployment.ranks, -1), np.zeros(len(timed))
        if deployment.shared_at_home or traffic is not None:
            shared = times[timed, :, _AT_HOME] + (0 if traffic is None else traffic[timed, BY_RANK:])
            by_row = np.dstack((by_row, shared))
        if links.unit and links.once_in_prefill:
            crossings = times[timed, :, _CROSSINGS].reshape(len(timed), -1, links.unit).mean(axis=2).max(axis=1)
        # The last rank to begin the step has not waited for the others to do so.
        step_us, spans_us = float(self._us(times[-1, :, 0].min())), self._us(times[timed, :, : len(SPANS)])
        step = divide(phase, step_us, spans_us, by_row, crossings, len(self._layers))
        self._work[phase].append(step.work)
        then(step)


# Time every step of a trial and the tokens that it gives its clients, and bring them to the first rank's results.


# The ranks' times are brought together after so many steps.
_STEPS_A_SUM = 256


class BatchLoad(NamedTuple):
    """One rank's part of the fields of the same names of `Step`."""

    tokens: int = 0
    pairs: int = 0
    cached_tokens: int = 0
    cached_pairs: int = 0
    queued: bool = False


class _Kind(NamedTuple):
    """followed: the next step came with no idle time between, so that the scheduler's time until then is this one's."""

    phase: str
    side: str
    measured: bool
    followed: bool = True


class TrialTimer:
    """One trial's. Every rank makes the same calls. results: None but on the first rank."""

    def __init__(
        self, results: TrialResults | None, stamp: Stamp, collectives: HostCollectives, device: torch.device
    ) -> None:
        self.results, self._stamp, self._collectives = results, stamp, collectives
        # The device's clock at each step's start and end, and at the start of the step after the last.
        self._times = torch.zeros((_STEPS_A_SUM + 1, 2), dtype=torch.int64, device=device)
        self._kinds: list[_Kind] = []
        # None until the scheduler has described the step.
        self._loads: list[BatchLoad | None] = []
        self._latencies = np.zeros((len(SIDES), len(LATENCIES), BINS + 1))

    def before_step(self, phase: str, side: str, measured: bool) -> None:
        if len(self._kinds) == _STEPS_A_SUM:
            self._send()
        self._stamp(self._times.view(-1), 2 * len(self._kinds), 1)
        self._kinds.append(_Kind(phase, side, measured))
        self._loads.append(None)

    def after_step(self) -> None:
        self._stamp(self._times.view(-1), 2 * len(self._kinds) - 1, 1)

    def describe(self, load: BatchLoad) -> None:
        """Take this rank's part of the step that has just been launched. A batch that ran no step is ignored."""
        if self._loads and self._loads[-1] is None:
            self._loads[-1] = load

    def leave_out(self) -> None:
        """Count the last step for neither side."""
        if self._kinds:
            self._kinds[-1] = self._kinds[-1]._replace(measured=False)

    def idle(self) -> None:
        if self._kinds:
            self._kinds[-1] = self._kinds[-1]._replace(followed=False)

    def gave_tokens(self, first: bool, seconds: float, tokens: int) -> None:
        """Take note that a request has waited so long for its first token, or since its last for some more."""
        if self._kinds and (kind := self._kinds[-1]).measured:
            add_latency(self._latencies[SIDES.index(kind.side), int(not first)], seconds / tokens, tokens)

    def end_pair(self) -> None:
        self._send()
        ended = self.results.end_pair if self.results else lambda _: None
        self._collectives.submit([torch.from_numpy(self._latencies)], ended)
        self._latencies.fill(0)

    def _send(self) -> None:
        """Call it as a step starts."""
        if steps := len(self._kinds):
            self._stamp(self._times.view(-1), 2 * steps, 1)
            loads = to_device(np.array([load or BatchLoad() for load in self._loads], np.int64), self._times.device)
            starts, ends = self._times[: steps + 1].T
            own = torch.column_stack((ends[:-1] - starts[:-1], starts.diff(), loads))
            self._collectives.gather(own, partial(self._gathered, self._kinds))
            self._times.zero_()
            self._kinds, self._loads = [], []

    def _gathered(self, kinds: list[_Kind], every: np.ndarray) -> None:
        """every: [ranks, steps, 2 + BatchLoad's fields], beginning with the nanoseconds to its end and to the next."""
        assert self.results
        for kind, (to_end, to_next, *sizes, queued) in zip(kinds, every.sum(axis=0).tolist(), strict=True):
            seconds, side = (to_next if kind.followed else to_end) / len(every) / 1e9, (kind.phase, kind.side == ON)
            self.results.add(Step(*side, seconds, *sizes)._replace(queued=bool(queued), measured=kind.measured))


class RankTimes:
    """The controller's `Times` on a server. steps: times a sample of them. trial: the timer of one that runs."""

    def __init__(
        self, steps: StepTimer, stamp: Stamp, collectives: HostCollectives, device: torch.device, figures: TimeFigures
    ) -> None:
        self.steps, self._collectives, self._figures = steps, collectives, figures
        self._new_timer = partial(TrialTimer, stamp=stamp, collectives=collectives, device=device)
        self.trial: TrialTimer | None = None
        self._side: str | None = None

    def before_step(self, phase: str, side: str, stage: str | None, tokens: int) -> None:
        """stage: the trial's, if one runs. tokens: those that this rank will route."""
        # So that a trial on a new server plans with measured costs.
        self.steps.before_step(phase, tokens, always=stage == COUNTING)
        self._side, self.trial = side if stage == MEASURING else None, self.trial if stage else None
        if self.trial:
            self.trial.before_step(phase, side, stage == MEASURING)

    def after_step(self, counts: StepCounts | None) -> None:
        if self.trial:
            self.trial.after_step()
        self.steps.after_step(counts, partial(self._timed, self.trial.results if self.trial else None, self._side))

    def take_fit(self) -> Callable[[Measured], Measured] | None:
        return self.steps.take_fit()

    def begin_trial(self, number: int, balances_requests: bool) -> None:
        self.trial = self._new_timer(TrialResults(number, balances_requests) if self._collectives.is_first else None)
        self._publish()

    def end_pair(self) -> None:
        assert self.trial
        self.trial.end_pair()
        self._publish()

    def is_sure(self) -> bool:
        return bool(self.trial and self.trial.results and self.trial.results.figures["sure"])

    def _publish(self) -> None:
        if self.trial and (results := self.trial.results):
            self._collectives.afterwards(lambda: self._figures.tried(results.figures))

    def _timed(self, results: TrialResults | None, side: str | None, step: StepTimes) -> None:
        self._figures.timed(step)
        if results and side:
            results.add_parts(side, step)
