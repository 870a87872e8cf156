"""Which prompts' prefixes each rank is likely to have cached, by what it has been sent. Only hashes are kept."""

from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence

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
