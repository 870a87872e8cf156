"""Where routes go with no balancing: under SGLang's `static` dispatch, and under `dynamic`."""

import numpy as np

from sglang_ep.jit import cached
from sglang_ep.planning.split import Ints


def slots_of_experts(placement: np.ndarray, experts: int, most: int | None = None) -> np.ndarray:
    """List each expert's slots, rising and then -1. Returns [experts, most]; by default `most` is all slots."""
    table = np.full((experts, most or len(placement)), -1)
    table[placement, replica_numbers(placement)] = np.arange(len(placement))
    return table


def replica_numbers(placement: np.ndarray) -> np.ndarray:
    """Count, for each slot of a placement, the earlier slots that hold the same expert."""
    replicas, order = np.bincount(placement), np.argsort(placement, kind="stable")
    numbers = np.empty_like(placement)
    numbers[order] = np.arange(len(placement)) - (replicas.cumsum() - replicas)[placement[order]]
    return numbers


def static_targets(placement: np.ndarray, ranks: int, nodes: int) -> np.ndarray:
    """Return the one slot that each rank sends an expert's routes to, [ranks, experts]. placement: [slots].

    A holder keeps its own. The other ranks take turns over their node's replicas, or over all if it has none.
    """
    return _static_targets(np.ascontiguousarray(placement, np.int64), ranks, ranks // nodes)


def static_rank_loads(load: np.ndarray, placements: np.ndarray, ranks: int, nodes: int) -> np.ndarray:
    """Return each rank's load under `static` dispatch, [..., layers, ranks].

    load: [..., layers, experts], to which all ranks add alike.
    """
    targets = (static_targets(placement, ranks, nodes).ravel() for placement in placements)
    shares = np.stack([np.bincount(slots, minlength=placements.shape[1]) for slots in targets]) / ranks
    by_slot = load[..., np.arange(len(placements))[:, None], placements] * shares
    return by_slot.reshape(*by_slot.shape[:-1], ranks, -1).sum(axis=-1)


@cached(nogil=True)
def _static_targets(placement: Ints, ranks: int, node_size: int) -> Ints:
    width, experts = len(placement) // ranks, placement.max() + 1
    replicas, slots_of = np.zeros(experts, np.int64), np.empty((experts, len(placement)), np.int64)
    for slot, expert in enumerate(placement):
        slots_of[expert, replicas[expert]] = slot
        replicas[expert] += 1
    targets = np.empty((ranks, experts), np.int64)
    for expert in range(experts):
        slots, turn = slots_of[expert, : replicas[expert]], expert
        for rank in range(ranks):
            # The slots rise, so those on the rank, in its node, and anywhere are each one run.
            for span in (1, node_size, ranks):
                lowest, first, count = rank // span * span * width, 0, 0
                for slot in slots:
                    first += slot < lowest
                    count += lowest <= slot < lowest + span * width
                if count:
                    targets[rank, expert] = slots[first + turn % count]
                    break
            turn += targets[rank, expert] // width != rank
    return targets
