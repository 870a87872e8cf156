"""Send each request to the DP rank on which it costs the least time: its own, and that of the requests after it."""

from array import array
from bisect import bisect_left
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from sglang_ep.requests.cost import StepCost

# Which prompts' prefixes each rank is likely to have cached, by what it has been sent. Only hashes are kept.


_LEAST_BLOCK = 64


class PrefixIndex:
    """Forgets as a radix cache does: the least recently used first, and a prompt's end before its start."""

    def __init__(self, ranks: int, page: int) -> None:
        self.block = -(-_LEAST_BLOCK // page) * page
        self._blocks: list[OrderedDict[int, None]] = [OrderedDict() for _ in range(ranks)]

    def hashes(self, tokens: Iterable[int], namespace: Hashable) -> list[int]:
        """Hash each whole block with all before it. namespace: what keeps equal prompts apart in the cache."""
        raw, size = array("q", tokens).tobytes(), 8 * self.block
        # Python's hash of bytes has a secret key for each process.
        last, hashes = hash(namespace), []
        for end in range(size, len(raw) + 1, size):
            hashes.append(last := hash((last, raw[end - size : end])))
        return hashes

    def cached(self, rank: int, hashes: Sequence[int]) -> int:
        """Return the tokens of a prompt that a rank has. If it has a block, it has all before it."""
        blocks = self._blocks[rank]
        return self.block * bisect_left(hashes, True, key=lambda each: each not in blocks)

    def add(self, rank: int, hashes: Sequence[int], capacity: int) -> None:
        """capacity: the tokens that the rank's cache holds."""
        blocks = self._blocks[rank]
        for each in reversed(hashes):
            blocks[each] = None
            blocks.move_to_end(each)
        for _ in range(len(blocks) - capacity // self.block):
            blocks.popitem(last=False)

    def clear(self) -> None:
        for blocks in self._blocks:
            blocks.clear()


# Work that a cache would have spared also delays later requests: this many for each that the mean rank has queued.
LATER_REQUESTS = 3.0
# A request is taken to decode no more tokens than this, since most allow far more than they need.
_USUAL_OUTPUT = 256
# A rank's requests that are remembered. A longer queue is taken to have more of the same.
_REMEMBERED = 1024


class Request(NamedTuple):
    """key: what a rank calls it by. tokens: empty if they do not tell what is cached. output: None for no limit."""

    key: int
    length: int
    tokens: Sequence[int] = ()
    namespace: Hashable = None
    output: int | None = 0


class RankState(NamedTuple):
    """What a rank last said of itself.

    last_key: of the last request that it has received. waiting: its requests that have not begun.
    start, left: the tokens that are done and that are left, of the prompt that it is in the middle of.
    running: its requests that decode. used, capacity: the tokens that they hold in its KV cache, and that it can hold.
    most_running: the requests that it can run at once.
    """

    last_key: int = 0
    waiting: int = 0
    start: int = 0
    left: int = 0
    running: int = 0
    used: int = 0
    capacity: int = 0
    most_running: int = 0


class _Sent(NamedTuple):
    """A request's key, and running totals over it and all sent to its rank before it."""

    key: int
    tokens: int
    pairs: int
    length: int


class RankChooser:
    """Keeps each rank's queue from the requests that it has sent there, and from what the rank says it has done.

    prefills, decodes: what this server does.
    """

    def __init__(self, ranks: int, cost: StepCost, index: PrefixIndex | None, *, prefills: bool, decodes: bool) -> None:
        self.cost, self.index, self._prefills, self._decodes = cost, index, prefills, decodes
        self._states = [RankState()] * ranks
        self._sent = [deque([_Sent(0, 0, 0, 0)], _REMEMBERED) for _ in range(ranks)]
        # The requests that have been sent, and that the rank has not said it has.
        self._on_the_way = [0] * ranks
        self._turn = 0

    def update(self, states: Sequence[RankState]) -> None:
        for rank, (state, sent) in enumerate(zip(states, self._sent, strict=True)):
            newest = islice(reversed(sent), self._on_the_way[rank] + 1)
            # Requests arrive in order, so one that was not sent from here came after all that were.
            unknown = self._on_the_way[rank] if state.last_key == self._states[rank].last_key else 0
            self._on_the_way[rank] = next((n for n, each in enumerate(newest) if each.key == state.last_key), unknown)
        self._states = list(states)

    def choose(self, request: Request, among: Sequence[int]) -> int:
        """Return one of those ranks, and enter the request in its queue."""
        index = self.index
        hashes = index.hashes(request.tokens, request.namespace) if index else []
        cached = {rank: min(index.cached(rank, hashes), request.length - 1) if index else 0 for rank in among}
        queued = sum(state.waiting + bool(state.left) for state in self._states) + sum(self._on_the_way)
        weight = 1 + LATER_REQUESTS * queued / len(self._states)
        scores = {rank: self._score(rank, request, cached[rank], weight) for rank in among}
        # Equal ranks take turns.
        self._turn += 1
        rank = min(among, key=lambda own: (scores[own], (own - self._turn) % len(self._sent)))

        last, new = self._sent[rank][-1], request.length - cached[rank]
        totals = last.tokens + new, last.pairs + new * (cached[rank] + new // 2), last.length + request.length
        self._sent[rank].append(_Sent(request.key, *totals))
        self._on_the_way[rank] += 1
        if index:
            index.add(rank, hashes, self._states[rank].capacity or request.length)
        return rank

    def _score(self, rank: int, request: Request, cached: int, weight: float) -> tuple[bool, float]:
        """Return whether the request would wait there for memory or for a place, and the seconds that it would cost.

        weight: how many times its own prefill counts.
        """
        state, cost, sent = self._states[rank], self.cost, self._sent[rank]
        queued = state.waiting + self._on_the_way[rank]
        known = min(queued, len(sent) - 1)
        totals = zip(sent[-1][1:], sent[-1 - known][1:], strict=True)
        tokens, pairs, length = ((new - old) * queued / max(known, 1) for new, old in totals)
        seconds, full = 0.0, False
        if self._prefills:
            seconds += cost.token * tokens + cost.pair * pairs + cost.own(state.start, state.left)
            seconds += weight * cost.own(cached, request.length - cached)
        if self._decodes:
            # Each of its decode steps takes as long as the rank's requests and their context make it.
            step = cost.token * (state.running + queued) + cost.pair * (state.used + length)
            seconds += step * min(_USUAL_OUTPUT if request.output is None else request.output, _USUAL_OUTPUT)
            full = 0 < state.most_running <= state.running + queued
        # A prefill server frees a prompt's cache when it has been sent, so its queue does not need it all at once.
        needed = state.used + length * self._decodes + request.length - cached
        return full or 0 < state.capacity < needed, seconds
