"""The audit's kernels in Numba. `kernels/audit.py` describes them."""

import numpy as np
import torch

from sglang_ep.jit import cached
from sglang_ep.kernels.audit import CHECKED, FIELD_BITS, WORD_STRIDE, WRONG


def add_checksums(words: torch.Tensor, rows: torch.Tensor, sums: torch.Tensor) -> None:
    unsigned, totals = words.numpy().view(np.uint32), sums.numpy()
    totals += np.array([_checksum(unsigned[row]) for row in rows.tolist()], np.int64)


def check_routes(
    ids: torch.Tensor,
    rows: torch.Tensor,
    live: torch.Tensor | None,
    held: torch.Tensor,
    tally: torch.Tensor,
    layer: int,
    experts: int,
) -> None:
    # One dtype and layout, so that no batch has to wait for the compiler.
    tokens = len(ids) if live is None else int(live)
    routes = (np.ascontiguousarray(each.numpy()[:tokens], np.int32) for each in (ids, rows))
    _check_routes(*routes, held.numpy(), tally.numpy(), layer, experts)


def warm_up_audit() -> None:
    words, tally = torch.zeros((1, 1), dtype=torch.int32), torch.zeros(2, dtype=torch.int64)
    add_checksums(words, tally[:1], tally[1:])
    check_routes(words, words, None, words[0], tally, 0, 1)


@cached(nogil=True)
def _checksum(words: np.ndarray) -> np.int64:
    total = np.uint64(0)
    for place in range(len(words)):
        spread = np.uint32(np.uint32(place) * np.uint32(WORD_STRIDE))
        total += np.uint64(words[place]) * np.uint64(np.uint32(spread ^ spread >> np.uint32(15) | np.uint32(1)))
    return np.int64(total)


@cached()
def _check_routes(
    ids: np.ndarray, rows: np.ndarray, held: np.ndarray, tally: np.ndarray, layer: int, experts: int
) -> None:
    top_k = ids.shape[1]
    for token in range(len(ids)):
        for column in range(rows.shape[1]):
            # A token has shared experts if it has a first route.
            chosen = ids[token, column if column < top_k else 0]
            if not 0 <= chosen < experts:
                continue
            expert = chosen if column < top_k else experts + column - top_k
            row = rows[token, column] if 0 <= rows[token, column] < len(held) else -1
            found = held[row] if row >= 0 else -1
            tally[CHECKED] += 1
            if found != expert:
                packed = (((layer + 1 << FIELD_BITS) + expert + 1 << FIELD_BITS) + row + 1 << FIELD_BITS) + found + 1
                tally[WRONG] = max(tally[WRONG], packed)
