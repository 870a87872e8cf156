"""Serve requests on DP ranks, step by step on an estimated clock, under our policy for requests or one of SGLang's.

Our policy is the server's own code. It is told only what a server tells it: the ranks' states a step late, and each
step's time with noise.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from itertools import islice

import numpy as np

from sglang_ep.config import BALANCED
from sglang_ep.requests.choose import PrefixIndex, RankChooser, RankState, Request
from sglang_ep.requests.cost import CostFit, StepCost
from sglang_ep.requests.cut import Budget, Span, time_limit, uncut_batch
from sglang_ep.simulator.prompts import BLOCK, Prompt

# SGLang's router, where it names the rank. The other methods have the names of `--load-balance-method`.
CACHE_AWARE = "cache_aware"
_PAGE, _NOISE = 64, 0.03


class _TraceIndex(PrefixIndex):
    """A trace has the blocks' hashes in place of the tokens."""

    def hashes(self, tokens: Iterable[int], namespace: Hashable) -> list[int]:
        return list(tokens)


@dataclass
class _Job:
    prompt: Prompt
    key: int
    done: int
    begun: bool = False


@dataclass
class Outcome:
    """finished: the prompts that have been prefilled. tokens: of prompts, the `cached` too; or those generated."""

    finished: int = 0
    seconds: float = 0
    steps: int = 0
    tokens: int = 0
    cached: int = 0

    @property
    def throughput(self) -> float:
        return self.finished / self.seconds


def _by_sglang(method: str, key: int, requests: list[int], tokens: list[int], rng: np.random.Generator) -> int:
    """Choose a rank. requests, tokens: those that each rank has. `follow_bootstrap_room` is as good as random."""
    if method in ("total_requests", "total_tokens"):
        return int(np.argmin(requests if method == "total_requests" else tokens))
    return key % len(requests) if method == "round_robin" else int(rng.integers(len(requests)))


class PrefillServer:
    """seconds: a step's, for each rank's batch. guess: our policy's first. capacity, chunk: each rank's, in tokens."""

    def __init__(
        self,
        ranks: int,
        method: str,
        seconds: Callable[[list[list[Span]]], float],
        guess: StepCost,
        capacity: int,
        chunk: int,
    ) -> None:
        self._ranks, self._method, self._seconds = range(ranks), method, seconds
        self._capacity, self._chunk, self._queues = capacity, chunk, [deque[_Job]() for _ in range(ranks)]
        self._caches, self._sent = _TraceIndex(ranks, BLOCK), _TraceIndex(ranks, BLOCK)
        self._fit, self._rng, self._keys = CostFit(guess), np.random.default_rng(0), [0] * ranks
        self.outcome = Outcome()
        self._chooser = RankChooser(ranks, guess, self._sent, prefills=True, decodes=False)
        self._earlier: np.ndarray | None = None
        self._tell()

    def serve(self, prompts: list[Prompt], *, clients: int) -> Outcome:
        """Keep so many requests open until the last has been sent."""
        waiting = deque(enumerate(prompts, 1))
        while waiting:
            while waiting and sum(map(len, self._queues)) < clients:
                self.receive(*waiting.popleft())
            self.step()
        return self.outcome

    def receive(self, key: int, prompt: Prompt) -> None:
        """key: rises from 1."""
        rank = self._choose(key, prompt)
        done = min(self._caches.cached(rank, prompt.blocks), prompt.length - 1)
        self._queues[rank].append(_Job(prompt, key, done))
        self._keys[rank], self.outcome.cached = key, self.outcome.cached + done

    def _choose(self, key: int, prompt: Prompt) -> int:
        if self._method == BALANCED:
            return self._chooser.choose(Request(key, prompt.length, prompt.blocks), self._ranks)
        sizes = list(map(len, self._queues))
        if self._method != CACHE_AWARE:
            tokens = [sum(job.prompt.length for job in queue) for queue in self._queues]
            return _by_sglang(self._method, key, sizes, tokens, self._rng)
        # With thresholds that suit one node: by prefix, unless the match is poor or the ranks are uneven.
        matches = np.array([min(self._sent.cached(rank, prompt.blocks), prompt.length - 1) for rank in self._ranks])
        by_prefix = matches.max() > 0.3 * prompt.length and np.ptp(sizes) <= 8
        rank = int(np.lexsort((sizes, -matches * by_prefix))[0])
        self._sent.add(rank, prompt.blocks, self._capacity)
        return rank

    def _uncut(self, rank: int) -> list[Span]:
        return uncut_batch(((job.done, job.prompt.length - job.done) for job in self._queues[rank]), self._chunk)

    def step(self) -> list[int]:
        """Run a step, and return the keys of the prompts that it finishes."""
        finished, outcome = list[int](), self.outcome
        batches = [self._form_batch(rank, finished) for rank in self._ranks]
        self._tell()
        seconds = self._seconds(batches)
        if self._method == BALANCED:
            counts = np.array([(sum(n for _, n in own), sum(n * (at + n / 2) for at, n in own)) for own in batches])
            if self._earlier is not None:
                self._fit.add(self._earlier, counts, seconds * self._rng.lognormal(0, _NOISE))
            self._earlier = counts if any(self._queues) else None
        outcome.seconds, outcome.steps = outcome.seconds + seconds, outcome.steps + 1
        outcome.finished += len(finished)
        return finished

    def _form_batch(self, rank: int, finished: list[int]) -> list[Span]:
        queue, batch, left, limit = self._queues[rank], [], self._chunk, math.inf
        if self._method == BALANCED and queue:
            limit = time_limit([*self._told[:rank], self._uncut(rank), *self._told[rank + 1 :]], self._fit.cost)
        budget = Budget(limit, self._fit.cost, self._chunk, _PAGE)
        while queue and (tokens := budget.allows((job := queue[0]).done, min(job.prompt.length - job.done, left))):
            budget.spend(job.done, tokens)
            batch.append((job.done, tokens))
            self.outcome.tokens += tokens + job.done * (not job.begun)
            job.done, job.begun, left = job.done + tokens, True, left - tokens
            if job.done < job.prompt.length:
                break
            finished.append(queue.popleft().key)
            self._caches.add(rank, job.prompt.blocks, self._capacity)
        return batch

    def _tell(self) -> None:
        """Do what the all-gather does, once the batches are formed."""
        self._told, states = [self._uncut(rank) for rank in self._ranks], []
        for key, queue in zip(self._keys, self._queues, strict=True):
            begun = [(job.done, job.prompt.length - job.done) for job in islice(queue, 1) if job.begun]
            start, left = begun[0] if begun else (0, 0)
            states.append(RankState(key, len(queue) - len(begun), start, left, used=start, capacity=self._capacity))
        self._chooser.update(states)
        self._chooser.cost = self._fit.cost


class DecodeServer:
    """seconds: a step's, for each rank's requests and their tokens. capacity, batch: a rank's tokens, and requests."""

    def __init__(
        self,
        ranks: int,
        method: str,
        seconds: Callable[[np.ndarray, np.ndarray], float],
        guess: StepCost,
        capacity: int,
        batch: int,
    ) -> None:
        self._ranks, self._method, self._seconds = range(ranks), method, seconds
        self._capacity, self._batch, self._queues = capacity, batch, [deque[Prompt]() for _ in range(ranks)]
        self._running, self._used, self._keys = np.zeros((3, ranks), np.int64)
        self._chooser = RankChooser(ranks, guess, None, prefills=False, decodes=True)
        self._rng = np.random.default_rng(0)

    def serve(self, prompts: list[Prompt], *, clients: int) -> Outcome:
        """Keep so many requests open until the last has been sent."""
        # The first are part of the way through, so that requests of one length do not all end together.
        begun = [each._replace(output=int(self._rng.integers(each.output)) + 1) for each in prompts[:clients]]
        waiting, outcome, ending = deque(enumerate(begun + prompts[clients:], 1)), Outcome(), defaultdict(list)
        while waiting:
            for _ in range(min(clients - self._running.sum() - sum(map(len, self._queues)), len(waiting))):
                self._receive(*waiting.popleft())
            for rank, queue in enumerate(self._queues):
                while queue and self._has_room(rank, queue[0]):
                    ending[outcome.steps + queue[0].output].append((rank, queue[0].length + queue[0].output))
                    self._running[rank] += 1
                    self._used[rank] += queue.popleft().length
            self._chooser.update([self._state(rank) for rank in self._ranks])
            # Nothing changes but the contexts, until the next request ends.
            steps = min(ending) - outcome.steps
            outcome.seconds += steps * self._seconds(self._running, self._used + self._running * steps / 2)
            outcome.steps, outcome.tokens = outcome.steps + steps, outcome.tokens + steps * int(self._running.sum())
            self._used += self._running * steps
            for rank, tokens in ending.pop(outcome.steps):
                self._running[rank] -= 1
                self._used[rank] -= tokens
        return outcome

    def _state(self, rank: int) -> RankState:
        key, running, used = (int(each[rank]) for each in (self._keys, self._running, self._used))
        return RankState(key, len(self._queues[rank]), 0, 0, running, used, self._capacity, self._batch)

    def _has_room(self, rank: int, prompt: Prompt) -> bool:
        fits = self._used[rank] + prompt.length <= self._capacity and self._running[rank] < self._batch
        return bool(fits or not self._running[rank])

    def _receive(self, key: int, prompt: Prompt) -> None:
        if self._method == BALANCED:
            rank = self._chooser.choose(Request(key, prompt.length, output=None), self._ranks)
        else:
            requests = self._running + list(map(len, self._queues))
            tokens = self._used + [sum(each.length for each in queue) for queue in self._queues]
            rank = _by_sglang(self._method, key, requests.tolist(), tokens.tolist(), self._rng)
        self._queues[rank].append(prompt)
        self._keys[rank] = key
