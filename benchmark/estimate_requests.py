"""Estimate a prefill server with DP attention on a trace of requests, step by step, under our policy and SGLang's.

    python -m benchmark.estimate_requests TRACE.jsonl.gz [--model v3] [--ranks 8]

TRACE has a request a line, with `input_length` and any `hash_ids`, one for each 512 tokens, as Mooncake's traces do.
Our policy is told only what a server tells it: the ranks' states a step late, and each step's time with noise.
"""

import argparse
import gzip
import json
import math
from collections import deque
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np

from sglang_ep.check.released import CONFIGS
from sglang_ep.requests.choose import RankChooser, RankState, Request
from sglang_ep.requests.cost import StepCost, first_guess
from sglang_ep.requests.cut import Budget, time_limit, uncut_batch
from sglang_ep.requests.fit import CostFit
from sglang_ep.requests.prefixes import PrefixIndex

# Fitted to SGLang's kernels as timed on H100s, in microseconds a layer, with an assumed 60 ms of launches in a step.
H100 = {
    "v4-flash": StepCost(*(43e-6 * each for each in (420, 0.66, 4.5e-6, 0.18, 0.25)), 0.06),
    "v3": StepCost(*(61e-6 * each for each in (1039, 0.44, 8.6e-5, 0.336, 0.585)), 0.06),
}
CACHE = {"v4-flash": 2_000_000, "v3": 400_000}
BLOCK, PAGE, CHUNK, CLIENTS_A_RANK, NOISE = 512, 64, 4096, 8, 0.03
METHODS = ("random", "total_tokens", "cache_aware", "balanced")


class Prompt(NamedTuple):
    length: int
    blocks: list[int]


class TraceIndex(PrefixIndex):
    """A trace has the blocks' hashes in place of the tokens."""

    def __init__(self, ranks: int) -> None:
        super().__init__(ranks, BLOCK)

    def hashes(self, tokens, namespace):
        return tokens


@dataclass
class Job:
    prompt: Prompt
    arrived: float
    done: int
    begun: bool = False


@dataclass
class Outcome:
    waits: list[float] = field(default_factory=list)
    seconds: float = 0
    cached: int = 0

    @property
    def throughput(self) -> float:
        return len(self.waits) / self.seconds


class Server:
    def __init__(self, model: str, ranks: int, method: str, guess: StepCost | None = None) -> None:
        self.truth, self.capacity, self.method, self.ranks = H100[model], CACHE[model], method, range(ranks)
        self.queues, self.caches, self.sent = [deque() for _ in self.ranks], TraceIndex(ranks), TraceIndex(ranks)
        self.fit, self.rng = CostFit(guess or first_guess(CONFIGS[model], CHUNK)), np.random.default_rng(0)
        self.chooser = RankChooser(ranks, self.fit.cost, self.sent, prefills=True, decodes=False)
        self.keys, self.told, self.earlier, self.outcome = [0] * ranks, [[]] * ranks, None, Outcome()
        self.tell()

    def receive(self, key: int, prompt: Prompt, arrived: float) -> None:
        rank = self.choose(key, prompt)
        done = min(self.caches.cached(rank, prompt.blocks), prompt.length - 1)
        self.queues[rank].append(Job(prompt, arrived, done))
        self.keys[rank], self.outcome.cached = key, self.outcome.cached + done

    def choose(self, key: int, prompt: Prompt) -> int:
        if self.method == "balanced":
            return self.chooser.choose(Request(key, *prompt), self.ranks)
        if self.method == "random":
            return self.rng.integers(len(self.ranks))
        if self.method == "total_tokens":
            return np.argmin([sum(job.prompt.length for job in queue) for queue in self.queues])
        # SGLang's router, with thresholds that suit one node: by prefix, unless the match is poor or the ranks uneven.
        sizes = np.array(list(map(len, self.queues)))
        matches = np.array([min(self.sent.cached(rank, prompt.blocks), prompt.length - 1) for rank in self.ranks])
        by_prefix = matches.max() > 0.3 * prompt.length and np.ptp(sizes) <= 8
        rank = np.lexsort((sizes, -matches * by_prefix))[0]
        self.sent.add(rank, prompt.blocks, self.capacity)
        return rank

    def spans(self, rank: int) -> list[tuple[int, int]]:
        return uncut_batch(((job.done, job.prompt.length - job.done) for job in self.queues[rank]), CHUNK)

    def step(self) -> None:
        counts, finished = np.zeros((len(self.ranks), 2)), []
        for rank, queue in enumerate(self.queues):
            batches = [self.spans(rank) if other == rank else self.told[other] for other in self.ranks]
            limit = time_limit(batches, self.fit.cost) if self.method == "balanced" and queue else math.inf
            budget = Budget(limit, self.fit.cost, CHUNK, PAGE)
            while queue and (job := queue[0]):
                if not (
                    tokens := budget.allows(job.done, min(job.prompt.length - job.done, CHUNK - int(counts[rank, 0])))
                ):
                    break
                budget.spend(job.done, tokens)
                counts[rank] += tokens, tokens * (job.done + tokens / 2)
                job.done, job.begun = job.done + tokens, True
                if job.done < job.prompt.length:
                    break
                finished.append(queue.popleft())
                self.caches.add(rank, job.prompt.blocks, self.capacity)
        self.tell()
        seconds = self.truth.step((counts @ self.truth[1:3]).max(), counts[:, 0].max(), counts[:, 0].mean())
        if self.earlier is not None and self.method == "balanced":
            self.fit.add(self.earlier, counts, seconds * self.rng.lognormal(0, NOISE))
        self.earlier = counts if any(self.queues) else None
        self.outcome.seconds += seconds
        self.outcome.waits += [self.outcome.seconds - job.arrived for job in finished]

    def tell(self) -> None:
        """Do what the all-gather does, once the batches are formed."""
        self.told, states = [self.spans(rank) for rank in self.ranks], []
        for key, queue in zip(self.keys, self.queues, strict=True):
            begun = [(job.done, job.prompt.length - job.done) for job in islice(queue, 1) if job.begun]
            start, left = begun[0] if begun else (0, 0)
            states.append(RankState(key, len(queue) - len(begun), start, left, used=start, capacity=self.capacity))
        self.chooser.update(states)
        self.chooser.cost = self.fit.cost

    def serve(self, prompts: list[Prompt], *, clients: int = 0, rate: float = 0) -> Outcome:
        """Keep so many requests open, or else take so many a second at random times."""
        arrivals = np.random.default_rng(0).exponential(1 / (rate or 1), len(prompts)).cumsum()
        waiting, outcome = deque(enumerate(prompts)), self.outcome
        while waiting or (rate and any(self.queues)):
            if rate and not any(self.queues):
                outcome.seconds = max(outcome.seconds, arrivals[waiting[0][0]])
            while waiting and (
                arrivals[waiting[0][0]] <= outcome.seconds if rate else sum(map(len, self.queues)) < clients
            ):
                number, prompt = waiting.popleft()
                self.receive(number + 1, prompt, arrivals[number] if rate else outcome.seconds)
            self.step()
        return outcome


def read(path: str, count: int) -> list[Prompt]:
    with gzip.open(path, "rt") as lines:
        return [
            Prompt(each["input_length"], each.get("hash_ids", [])) for each in map(json.loads, islice(lines, count))
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trace")
    parser.add_argument("--model", choices=H100, default="v4-flash")
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--requests", type=int, default=4000)
    parser.add_argument("--load", type=float, default=0.8, help="of the best throughput of SGLang's, for the latencies")
    args = parser.parse_args()
    prompts, layout = read(args.trace, args.requests), (args.model, args.ranks)
    full = {method: Server(*layout, method).serve(prompts, clients=CLIENTS_A_RANK * args.ranks) for method in METHODS}
    best = max(full[method].throughput for method in METHODS[:-1])
    for method, outcome in full.items():
        waits = Server(*layout, method).serve(prompts, rate=args.load * best).waits
        cached = outcome.cached / sum(prompt.length for prompt in prompts)
        print(
            f"{method:13} throughput {outcome.throughput / best:.3f}, cached {cached:.2f}; "
            f"first token in {np.mean(waits):.3f} s, p99 {np.quantile(waits, 0.99):.2f} s"
        )


if __name__ == "__main__":
    main()
