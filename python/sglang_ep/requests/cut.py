"""Cut each rank's prefill batch by time, so that the ranks reach each MoE layer together."""

import math
from collections.abc import Iterable, Sequence

from sglang_ep.requests.cost import StepCost

# A part of a prompt: the tokens before it, and its own.
Span = tuple[int, int]

# The spans that a rank tells the others of.
SPANS = 3
# A cut is made only if it is estimated to do this much more work in a second.
LEAST_GAIN = 1.01
# A batch is not cut to less than this part of a chunk, so that no request starves.
_LEAST_PART = 64


def uncut_batch(queue: Iterable[Span], chunk: int) -> list[Span]:
    """Return a queue's first `chunk` tokens as at most `SPANS` spans. The last stands for all that are left."""
    spans: list[Span] = []
    for start, tokens in queue:
        if chunk <= 0:
            break
        tokens = min(tokens, chunk)
        chunk -= tokens
        if len(spans) == SPANS:
            # One span with the tokens and the pairs of the two. It may start below zero.
            last, had = spans.pop()
            start, tokens = round((had * last + tokens * (start - had)) / max(had + tokens, 1)), had + tokens
        spans.append((start, tokens))
    return spans


def time_limit(batches: Sequence[Sequence[Span]], cost: StepCost) -> float:
    """Return the most own work that a rank should take, for the step to do the most work in a second.

    batches: each rank's, uncut. The limit is infinite if no cut pays, as for a rank that is alone.
    """
    busy = [
        (sum(cost.own(*span) for span in batch), sum(tokens for _, tokens in batch), batch)
        for batch in batches
        if batch
    ]

    def speed(limit: float) -> float:
        own = [min(work, limit) for work, _, _ in busy]
        tokens = [whole if work <= limit else _tokens_within(batch, limit, cost) for work, whole, batch in busy]
        done = sum(own) + (cost.travel + cost.experts) * sum(tokens)
        return done / cost.step(max(own), max(tokens), sum(tokens) / len(batches))

    works = sorted(work for work, _, _ in busy)
    if len(works) < 2:
        return math.inf
    # Between two ranks' works the speed only rises or only falls. Of many ranks, a few evenly spaced ones are tried.
    best, limit = max((speed(work), work) for work in works[: -1 : -(-len(works) // 8)])
    return limit if best > LEAST_GAIN * speed(math.inf) else math.inf


def _tokens_within(batch: Sequence[Span], seconds: float, cost: StepCost) -> float:
    taken = 0.0
    for start, tokens in batch:
        if (own := cost.own(start, tokens)) > seconds:
            return taken + cost.tokens_within(seconds, max(start, 0))
        taken, seconds = taken + tokens, seconds - own
    return taken


class Budget:
    """The time that is left in one rank's batch, as requests are added to it."""

    def __init__(self, limit: float, cost: StepCost, chunk: int, page: int) -> None:
        self._left, self._cost, self._page, self._empty = limit, cost, page, True
        self._least = -(-chunk // (_LEAST_PART * page)) * page

    def allows(self, start: int, tokens: int) -> int:
        """Return how many of a span's tokens fit. A cut leaves whole pages, and a batch's first request gets some."""
        if self._cost.own(start, tokens) <= self._left * (1 + 1e-9):
            return tokens
        fits = round(self._cost.tokens_within(self._left, start) / self._page) * self._page
        return min(max(fits, self._least) if self._empty or fits >= self._least else 0, tokens)

    def spend(self, start: int, tokens: int) -> None:
        self._left, self._empty = self._left - self._cost.own(start, tokens), False
