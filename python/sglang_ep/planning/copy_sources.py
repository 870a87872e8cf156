"""Which holder an expert comes from, when it moves or is copied into a prefetch slot."""

import numpy as np

from sglang_ep.planning.compile_cache import cached
from sglang_ep.planning.split import EMPTY, Ints


@cached()
def copy_sources(resident: Ints, wanted: Ints, node_size: int) -> Ints:
    """The rank itself if it can be, else one in the same node; and of those, the holder with the fewest sends so far.

    resident: [ranks, m]. wanted: [ranks, slots] the expert to copy into each slot, or -1.
    Returns [copies, 4] each one's holder and row, and its rank and slot.
    """
    copies, done = np.empty((wanted.size, 4), np.int64), 0
    sent = np.zeros(len(resident), np.int64)
    for rank in range(len(wanted)):
        for slot in range(wanted.shape[1]):
            if wanted[rank, slot] == EMPTY:
                continue
            best = (3, 0, 0, 0)
            for holder in range(len(resident)):
                distance = int(holder != rank) + int(holder // node_size != rank // node_size)
                for row in range(resident.shape[1]):
                    if resident[holder, row] == wanted[rank, slot] and (distance, sent[holder], holder, row) < best:
                        best = (distance, sent[holder], holder, row)
            if best[0] == 3:
                raise ValueError("A slot wants an expert that is resident on no rank")
            copies[done, 0], copies[done, 1], copies[done, 2], copies[done, 3] = best[2], best[3], rank, slot
            sent[best[2]] += 1
            done += 1
    return copies[:done]


def warm_up_sources() -> None:
    copy_sources(np.zeros((1, 1), np.int64), np.zeros((1, 1), np.int64), 1)
