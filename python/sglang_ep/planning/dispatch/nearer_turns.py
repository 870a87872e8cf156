"""Make one rank's own copy of decode's table, which prefers near replicas and leaves each one's share as planned."""

import numpy as np

from sglang_ep.jit.compiled import entry, lean
from sglang_ep.planning.dispatch.replica_table import STRIDE


def nearer_turns(turns: np.ndarray, ranks: int, width: int, source: int, node_size: int) -> np.ndarray:
    """Have a replica serve its own rank first, then its node, and then the rest.

    turns: [layers, experts, turns] rows, the same on every rank. width: a rank's rows. Returns the source's turns.
    If all ranks have as many tokens, each row gets the routes that `turns` gives it, but for rounding.
    """
    own = np.array(turns, np.int16, order="C")
    rows, parts = np.zeros(turns.shape[-1], np.int64), np.zeros((3, turns.shape[-1]))
    _bring_nearer(own.reshape(-1, turns.shape[-1]), ranks, width, source, node_size, rows, parts)
    return own


def warm_up_nearer() -> None:
    nearer_turns(np.zeros((1, 1, 1)), 1, 1, 0, 1)


@entry
def _bring_nearer(
    turns: np.ndarray, ranks: int, width: int, source: int, node_size: int, rows: np.ndarray, parts: np.ndarray
) -> None:
    """Reorder the turns in place. Shares are counted in ranks: each rank sends one share to an expert."""
    count, supply, at_home, in_node = turns.shape[1], parts[0], parts[1], parts[2]
    for expert in range(len(turns)):
        differ = False
        for turn in range(count):
            differ |= turns[expert, turn] != turns[expert, 0]
        if not differ:
            continue
        holders = _list_rows(turns[expert], ranks / count, rows, supply)
        for index in range(holders):
            wanted = 1.0
            for earlier in range(index):
                wanted -= at_home[earlier] * (rows[earlier] // width == rows[index] // width)
            at_home[index] = min(supply[index], wanted)
        for index in range(holders):
            offered, wanted = 0.0, float(node_size)
            for other in range(holders):
                if rows[other] // width // node_size == rows[index] // width // node_size:
                    offered, wanted = offered + supply[other] - at_home[other], wanted - at_home[other]
            in_node[index] = (supply[index] - at_home[index]) * min(wanted / max(offered, 1e-9), 1)

        # What the source and its node still want after their own holders, and what all nodes have left over.
        own, node, node_served, spare = 1.0, float(node_size), 0.0, 1e-9
        for index in range(holders):
            near = rows[index] // width // node_size == source // node_size
            own -= at_home[index] * (rows[index] // width == source)
            node, node_served = node - at_home[index] * near, node_served + in_node[index] * near
            spare += supply[index] - at_home[index] - in_node[index]
        node = max(node, 1e-9)
        # Ranks round at different points, so that their errors cancel.
        reached, dealt = ((source * 0.6180339887 + expert * 0.4142135624) % 1) * 0.98 + 0.01, 0
        for index in range(holders):
            near = rows[index] // width // node_size == source // node_size
            share = at_home[index] * (rows[index] // width == source) + own * near * in_node[index] / node
            share += own * (1 - node_served / node) * (supply[index] - at_home[index] - in_node[index]) / spare
            reached += share * count
            while dealt < min(int(reached), count):
                turns[expert, dealt * STRIDE % count], dealt = rows[index], dealt + 1


@lean
def _list_rows(turns: np.ndarray, each: float, rows: np.ndarray, supply: np.ndarray) -> int:
    """List the different rows, and their shares. Returns their number."""
    holders = 0
    for row in turns:
        index = 0
        while index < holders and rows[index] != row:
            index += 1
        if index == holders:
            rows[index], supply[index], holders = row, 0, holders + 1
        supply[index] += each
    return holders
