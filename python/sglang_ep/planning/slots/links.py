"""A smooth measure of how well a layer's replicas let the split even out loads that nobody has seen yet.

An expert that several ranks hold links them: routes can pass between them, the more easily the heavier it is. With
L the Laplacian of those links, and `surplus` each rank's load over the mean if replicas share evenly, the measure is

    strain = surplus' M surplus + noise * trace(M),  where M = inverse(I + L).

The first term is what it takes to even out the expected load, and the second to pass on a random change. One more
holder changes L by a matrix of rank one, so its effect has a closed form, and M never has to be inverted.
"""

from typing import NamedTuple

import numpy as np

from sglang_ep.jit import inlined, inner, lean
from sglang_ep.planning.split import Ints

# A link's weight, for an expert whose load is a rank's mean. It is large, since passing routes on is nearly free.
_WEIGHT = 400.0


class ReplicaGraph(NamedTuple):
    """The ranks, linked by the experts that they share. Loads are in units of a rank's mean.

    load: [experts]. holders: [experts, ranks] the first `copies[expert]` are the ranks that hold it.
    inverse, squared: [ranks, ranks] M and its square. pull: [ranks] M times the surplus.
    """

    load: np.ndarray
    holders: Ints
    copies: Ints
    surplus: np.ndarray
    inverse: np.ndarray
    squared: np.ndarray
    pull: np.ndarray
    noise: float


@inner
def make_links(load: np.ndarray, held: Ints, noise: float) -> ReplicaGraph:
    """Build the graph of a layer's replicas.

    held: [ranks, width], -1 for empty. noise: the variance of a rank's load.
    """
    experts, ranks = len(load), len(held)
    holders, copies = np.zeros((experts, ranks), np.int64), np.zeros(experts, np.int64)
    links = ReplicaGraph(load, holders, copies, -np.ones(ranks), np.eye(ranks), np.eye(ranks), np.zeros(ranks), noise)
    for rank in range(ranks):
        for expert in held[rank]:
            if expert >= 0 and not copies[expert]:
                holders[expert, 0], copies[expert] = rank, 1
                links.surplus[rank] += load[expert]
    _update_pull(links)
    for rank in range(ranks):
        for expert in held[rank]:
            if expert >= 0 and not holds(links, expert, rank):
                toggle(links, expert, rank)
    return links


@inlined
def holds(links: ReplicaGraph, expert: int, rank: int) -> bool:
    found = False
    for index in range(links.copies[expert]):
        found |= links.holders[expert, index] == rank
    return found


@lean
def strain(links: ReplicaGraph) -> float:
    total = 0.0
    for rank in range(len(links.pull)):
        total += links.surplus[rank] * links.pull[rank] + links.noise * links.inverse[rank, rank]
    return total


@inlined
def strain_change(links: ReplicaGraph, expert: int, rank: int) -> float:
    """Return the change in strain if the rank gained the expert, or lost it. Some other rank must hold it."""
    shift, weight, others = _terms(links, expert, rank)
    # With u the rank's unit vector less the mean of the other holders': u' M u, u' M M u and u' M surplus.
    resistance, spread, slope = links.inverse[rank, rank], links.squared[rank, rank], links.pull[rank]
    for index in range(links.copies[expert]):
        one = links.holders[expert, index]
        if one == rank:
            continue
        resistance -= 2 * links.inverse[rank, one] / others
        spread -= 2 * links.squared[rank, one] / others
        slope -= links.pull[one] / others
        for second in range(links.copies[expert]):
            two = links.holders[expert, second]
            if two != rank:
                resistance += links.inverse[one, two] / others**2
                spread += links.squared[one, two] / others**2
    eased = weight / (1 + weight * resistance) * ((slope + shift * resistance) ** 2 + links.noise * spread)
    return shift * (2 * slope + shift * resistance) - eased


@inner
def toggle(links: ReplicaGraph, expert: int, rank: int) -> None:
    """Make the change that `strain_change` prices."""
    (shift, weight, others), ranks = _terms(links, expert, rank), len(links.pull)
    holders, towards = links.holders[expert], np.zeros(ranks)
    if others == links.copies[expert]:
        holders[others], links.copies[expert] = rank, others + 1
    else:
        for index in range(others):
            if holders[index] == rank:
                holders[index] = holders[others]
        links.copies[expert] = others
    towards[rank] = 1
    for index in range(others):
        towards[holders[index]] = -1 / others

    once, twice = _product(links.inverse, towards), _product(links.squared, towards)
    factor, length = weight / (1 + weight * (once * towards).sum()), (once * once).sum()
    for one in range(ranks):
        links.surplus[one] += shift * towards[one]
        for two in range(ranks):
            both = factor * once[one] * once[two]
            links.inverse[one, two] -= both
            links.squared[one, two] += both * factor * length - factor * (
                twice[one] * once[two] + once[one] * twice[two]
            )
    _update_pull(links)


@inlined
def _terms(links: ReplicaGraph, expert: int, rank: int) -> tuple[float, float, int]:
    """The load that comes to the rank, the weight that the links gain, and the number of other holders."""
    has = holds(links, expert, rank)
    others = links.copies[expert] - has
    shift = (-1 if has else 1) * links.load[expert] / (others + 1)
    return shift, _WEIGHT * shift * others, others


@inner
def _product(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Return `matrix @ vector`. BLAS rounds differently between hosts, and all ranks must plan alike."""
    result = np.zeros(len(vector))
    for one in range(len(vector)):
        for two in range(len(vector)):
            result[one] += matrix[one, two] * vector[two]
    return result


@inner
def _update_pull(links: ReplicaGraph) -> None:
    for rank, value in enumerate(_product(links.inverse, links.surplus)):
        links.pull[rank] = value
