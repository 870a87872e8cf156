"""Time a sample of the steps, and of the moves. The times stay on the device until the ranks' are summed."""

import random
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch

from sglang_ep.balancing.balancer import StepCounts
from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.interfaces import Transfers
from sglang_ep.balancing.ranks import RankSum
from sglang_ep.balancing.timing.step_times import SPANS, StepTimes, divide
from sglang_ep.balancing.windows import DECODE, PHASES, PREFILL
from sglang_ep.kernels.balance import AS_COMPUTED, BY_RANK
from sglang_ep.kernels.clock import Stamp
from sglang_ep.planning.cost.measured import Measured, Work, fit_costs
from sglang_ep.planning.transfers import link_time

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
        rank_sum: RankSum,
        device: torch.device,
    ) -> None:
        """shape: the model's layers, and the MoE layers among them that call `start` and `stop`."""
        self._deployment, self._rank, self._stamp, self._rank_sum = deployment, rank, stamp, rank_sum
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
        self._rank_sum.submit(tensors, partial(self._summed, phase, then))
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
        self._rank_sum.submit([self._move_times], lambda times: self._moves_us.append(self._us(times.max()) / size))

    def take_fit(self) -> Callable[[Measured], Measured] | None:
        if self._unfitted < _A_FIT:
            return None
        self._unfitted, work = 0, self._work
        kept = self._rank_sum.afterwards(lambda: (list(work[PREFILL]), list(work[DECODE]), list(self._moves_us)))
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
        return nanoseconds / (1e3 * self._rank_sum.ranks / self._deployment.ranks)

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
