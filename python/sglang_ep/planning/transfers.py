"""Copies of experts between ranks: which holder sends each, what they cost, and how many fit in one step.

A list of copies is an array [copies, 4]: the source rank and its row, and the target rank and its row or slot.
"""

import numpy as np

from sglang_ep.jit import cached, lean
from sglang_ep.planning.split import EMPTY, Ints

SOURCE, SOURCE_ROW, TARGET, TARGET_ROW = range(4)


@lean
def nearest_holder(resident: Ints, expert: int, rank: int, node_size: int, sent: np.ndarray) -> tuple[int, int]:
    """Choose the rank itself if it has the expert, else a holder in its node; and of those, the one that sends least.

    resident: [ranks, m]. sent: [ranks]. Returns the holder and its row.
    """
    best, best_row, nearest = EMPTY, EMPTY, 3
    for holder in range(len(resident)):
        distance = int(holder != rank) + int(holder // node_size != rank // node_size)
        for row in range(resident.shape[1]):
            if resident[holder, row] == expert and (
                distance < nearest or (distance == nearest and sent[holder] < sent[best])
            ):
                best, best_row, nearest = holder, row, distance
    return best, best_row


@cached(nogil=True)
def copy_sources(resident: Ints, wanted: Ints, node_size: int) -> Ints:
    """List the copies that fill some slots, each from its `nearest_holder`.

    resident: [ranks, m]. wanted: [ranks, slots] the expert to copy into each slot, or -1.
    """
    copies, done = np.empty((wanted.size, 4), np.int64), 0
    sent = np.zeros(len(resident), np.int64)
    for rank in range(len(wanted)):
        for slot in range(wanted.shape[1]):
            if wanted[rank, slot] == EMPTY:
                continue
            holder, row = nearest_holder(resident, wanted[rank, slot], rank, node_size, sent)
            if holder == EMPTY:
                raise ValueError("A slot wants an expert that is resident on no rank")
            copies[done, 0], copies[done, 1], copies[done, 2], copies[done, 3] = holder, row, rank, slot
            sent[holder] += 1
            done += 1
    return copies[:done]


def layer_moves(old: np.ndarray, new: np.ndarray, ranks: int, node_size: int) -> Ints:
    """List the copies that turn one placement of a layer into another. old, new: [slots]."""
    resident, wanted = (np.array(slots, np.int64).reshape(ranks, -1) for slots in (old, np.where(old != new, new, -1)))
    return copy_sources(resident, wanted, node_size)


def link_time(copies: Ints, node_size: int, far: float) -> float:
    """How long copies take that all start at once: as long as the busiest sender's or receiver's.

    The unit is one copy within a node. One between nodes takes `far` of those, and one within a rank nothing.
    """
    source, target = copies[:, SOURCE], copies[:, TARGET]
    times = np.where(source // node_size == target // node_size, source != target, far)
    return float(max(np.bincount(ranks, times, 1).max() for ranks in (source, target)))


@cached()
def within_budget(copies: Ints, ranks: int, budget: int) -> np.ndarray:
    """Take copies in order while their source has sent, and their target received, fewer than `budget`.

    Returns bool [copies].
    """
    taken = np.zeros(len(copies), np.bool_)
    sent, received = np.zeros(ranks, np.int64), np.zeros(ranks, np.int64)
    for index in range(len(copies)):
        source, target = copies[index, SOURCE], copies[index, TARGET]
        taken[index] = source == target or max(sent[source], received[target]) < budget
        if taken[index] and source != target:
            sent[source] += 1
            received[target] += 1
    return taken


def warm_up_transfers() -> None:
    within_budget(layer_moves(np.arange(2), np.arange(2)[::-1], 2, 1), 2, 1)
