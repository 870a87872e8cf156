"""The balancer on hard inputs, with either implementation of its kernels, on any device."""

from typing import NamedTuple

import numpy as np
import torch

from sglang_ep.balancing.balancer import Balancer
from sglang_ep.balancing.holdings import Rows
from sglang_ep.kernels.balance import Source, Tokens
from sglang_ep.planning.cost.crossings import Links, unit_of
from sglang_ep.planning.cost.model import Costs
from sglang_ep.planning.dispatch.joint_choice import crossing_price


class Case(NamedTuple):
    tokens: int
    top_k: int
    experts: int
    ranks: int
    redundant: int
    rank: int = 0
    nodes: int = 1
    prefetch: int = 0
    live: int | None = None
    counted: tuple[int, int] | None = None
    dtype: torch.dtype = torch.int32
    crossing: float = 0
    shared: int = 0
    once: bool = True
    alone: float = 0
    paused: bool = False
    dynamic: bool = False
    slowness: tuple[float, ...] = ()


CASES = {
    "empty": Case(0, 8, 8, 2, 2),
    "one route": Case(1, 1, 1, 2, 1, rank=1),
    "odd sizes": Case(77, 3, 13, 6, 5, rank=4, nodes=3, prefetch=2, dtype=torch.int64),
    "padding": Case(90, 6, 16, 4, 8, rank=3, live=61),
    "all padding": Case(5, 2, 16, 4, 8, live=0),
    "the same tokens on every rank": Case(90, 4, 16, 4, 4, rank=-1, counted=(20, 33)),
    "every expert everywhere": Case(50, 2, 4, 3, 8, rank=2),
    "V3 on 32 ranks": Case(160, 8, 256, 32, 32, rank=13, nodes=4),
    "a slow rank": Case(90, 4, 16, 3, 8, rank=-1, slowness=(1, 1.37, 1)),
    "paused": Case(130, 4, 16, 4, 8, rank=-1, paused=True),
}
JOINT_CASES = {
    "joint, empty": Case(0, 8, 8, 2, 2, crossing=1, shared=1),
    "joint, one rank": Case(3, 1, 2, 1, 1, crossing=1, shared=1),
    "joint, odd sizes": Case(77, 3, 13, 6, 5, rank=4, nodes=3, prefetch=2, dtype=torch.int64, crossing=7, shared=2),
    "joint, padding": Case(600, 6, 16, 4, 8, rank=3, live=461, crossing=1, shared=1),
    "joint, all padding": Case(5, 2, 16, 4, 8, live=0, crossing=1, shared=1),
    "joint, no shared expert": Case(300, 4, 16, 4, 4, rank=1, crossing=0.5, alone=0.6),
    "joint, no replicas": Case(300, 4, 18, 6, 0, rank=5, crossing=1, shared=1),
    "joint, no price": Case(90, 4, 16, 4, 4, rank=1, shared=1, once=False),
    "joint, every expert everywhere": Case(50, 2, 4, 7, 24, rank=2, crossing=100),
    "joint, more routes than four bits count": Case(40, 16, 16, 2, 2, crossing=1, shared=1),
    "joint, V3 on 32 ranks": Case(520, 8, 256, 32, 32, rank=13, nodes=4, crossing=6.4, shared=1),
    "joint, 72 units": Case(40, 4, 128, 72, 16, rank=70, crossing=1, shared=1),
    "joint, paused": Case(40, 4, 16, 4, 4, rank=1, crossing=1, shared=1, paused=True),
    "joint, paused, dynamic": Case(300, 4, 16, 4, 8, rank=1, crossing=1, paused=True, dynamic=True),
    "joint, a slow rank": Case(300, 4, 16, 4, 8, rank=1, crossing=1, shared=1, slowness=(1, 1, 1.37, 0.9)),
}


def build(case, device="cpu", kernels=None, seed=0):
    """Returns a balancer for two layers, a skewed batch for the second, and which of its tokens matter."""
    rng = np.random.default_rng(seed)
    popularity = rng.lognormal(sigma=1.2, size=case.experts)
    spare = np.resize(np.argsort(-popularity)[: max(case.redundant * 2 // 3, 1)], case.redundant)
    placements = np.stack([rng.permutation([*range(case.experts), *spare]) for _ in range(2)])
    rows = Rows(case.ranks, placements.shape[1] // case.ranks, case.prefetch)
    source = Source(case.rank, case.ranks // case.nodes, crossing=crossing_price(case.crossing), shared=case.shared)
    static_rank, unit = (case.rank, unit_of(case.ranks, case.nodes)) if case.rank >= 0 else (None, 0)
    links, static_rank = Links(unit, case.once, False), None if case.dynamic else static_rank
    balancer = Balancer(placements, rows, source, static_rank, torch.device(device), top_k=case.top_k, links=links)
    balancer.set_costs(Costs(0, 0, 0, crossing=case.crossing, slowness=case.slowness))
    balancer.pause(case.paused)
    # After enough earlier tokens that only some are sampled.
    for size in (3 * balancer.sample.shape[1], case.tokens):
        balancer.before_step(size, case.alone)
    balancer._kernels = kernels or balancer._kernels
    # With one more column, as a router that fuses a shared expert gives.
    chosen = np.argsort(rng.exponential(size=(case.tokens, case.experts)) / popularity)[:, : case.top_k]
    ids = torch.from_numpy(np.pad(chosen, ((0, 0), (0, 1)))).to(device, case.dtype)[:, :-1]
    if case.tokens > 10:
        ids[3, 0], ids[7, -1] = -1, case.experts

    def scalar(value):
        return None if value is None else torch.tensor(value, dtype=torch.int32, device=device)

    first, counted = case.counted or (0, None)
    return balancer, ids, Tokens(scalar(case.live), first, scalar(counted))


def run(case, split, device="cpu", kernels=None, seed=0):
    """The rows, both layers' counts and samples, and the rows with the shared experts."""
    balancer, ids, tokens = build(case, device, kernels, seed)
    # As under capture, so that a pause does not change the kernel.
    balancer.paused = False
    (rows, with_shared), counts = balancer.rewrite(1, ids, tokens, prefill=split), balancer.step_counts()
    results = rows, counts.computed, counts.traffic, balancer.sample
    return [result.cpu() for result in (*results, *([with_shared] if case.shared else []))]


def run_all(device):
    from sglang_ep.kernels.triton import balance

    cases = (CASES | JOINT_CASES).items()
    results = {(name, split): run(case, split, device, balance) for name, case in cases for split in (0, 1)}
    # With few programs, each has to take several chunks of routes, as for a very large batch.
    most, balance._MOST_PROGRAMS = balance._MOST_PROGRAMS, 2
    results["V3 on 32 ranks", 2] = run(CASES["V3 on 32 ranks"], True, device, balance)
    balance._MOST_PROGRAMS = most
    return results
