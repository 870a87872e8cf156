"""MoonEP's own rule: exact balance from scratch, each rank borrowing from a single donor."""

import numpy as np

from sglang_ep.jit.cache import cached
from sglang_ep.planning.split import Ints


@cached(nogil=True)
def moonep_rule(at_home: Ints) -> Ints:
    """Move routes until all ranks have the mean load, to within one route.

    at_home: [experts, ranks] the routes on the ranks where their experts are resident. Returns the same shape.
    A rank borrows once, from one donor, so it never needs more prefetch slots than a donor has experts.
    """
    ranks = at_home.shape[1]
    surplus = at_home.sum(axis=0)
    total = surplus.sum()
    for rank in range(ranks):
        surplus[rank] -= total // ranks + int(rank < total % ranks)

    donor_of = np.full(ranks, -1)
    quota = np.zeros(ranks, np.int64)
    while surplus.max() > 0:
        donor, receiver = surplus.argmax(), surplus.argmin()
        # The receiver is filled completely, even if that leaves the donor to borrow in its turn.
        donor_of[receiver], quota[receiver] = donor, -surplus[receiver]
        surplus[donor] += surplus[receiver]
        surplus[receiver] = 0

    routes = at_home.copy()
    left = at_home.copy()
    while quota.max() > 0:
        receiver = quota.argmax()
        donor = donor_of[receiver]
        expert = left[:, donor].argmax()
        moved = min(quota[receiver], left[expert, donor])
        quota[receiver] -= moved
        left[expert, donor] -= moved
        routes[expert, donor] -= moved
        routes[expert, receiver] += moved
    return routes
