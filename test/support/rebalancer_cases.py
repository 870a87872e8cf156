"""A rebalancer on gloo ranks, round a model whose weights say which expert they are."""

import itertools
import logging
import threading
import time
from datetime import timedelta
from logging.handlers import BufferingHandler
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from devtools.layer import CPU
from sglang_ep.eplb import jobs
from sglang_ep.eplb.background import PlannerThread, RankSum
from sglang_ep.eplb.meter import BalanceMeter
from sglang_ep.eplb.observer import Observer
from sglang_ep.eplb.rebalancer import Rebalancer
from sglang_ep.eplb.staging import Move, Staging
from sglang_ep.eplb.window import LoadWindow
from sglang_ep.layers.moe.balancer import StepCounts
from sglang_ep.layers.moe.rows import Rows
from sglang_ep.layers.moe.transport import Transport
from sglang_ep.planning.rebalance import Decision, RebalancePolicy

RANKS, LAYERS, EXPERTS, SLOTS = 4, 10, 40, 48
INTERVAL, MOVES_A_STEP = 3, 5


def shuffled(seed):
    rng = np.random.default_rng(seed)
    return np.array([rng.permutation([*range(EXPERTS), *rng.integers(EXPERTS, size=8)]) for _ in range(LAYERS)])


def tensors_of(layer, experts, version):
    """FP8 values, a transposed matrix, and a scale. Each differs from expert to expert."""
    ids = torch.tensor(experts) + 100.0 * layer + 0.25 * version
    values = (torch.tensor(experts)[:, None] + torch.arange(7) + version).to(torch.uint8).view(torch.float8_e4m3fn)
    return [values, (ids[:, None, None] * torch.arange(1.0, 16).view(3, 5)).mT, ids]


class Toy:
    def __init__(self, decide=None, delay=0.0):
        self.placement, self.version, self.sends = shuffled(0), 0, []
        self.weights = {layer: tensors_of(layer, self.own(layer), 0) for layer in range(LAYERS)}
        self.staging = Staging(Transport(dist.group.WORLD), timedelta(seconds=60))
        self.staging.reserve(self.weights.values())
        fetch = self.staging.fetch

        def counted_fetch(tensors, moves):
            self.sends[-1] += len(moves)
            time.sleep(delay)
            fetch(tensors, moves)

        self.staging.fetch = counted_fetch
        policy = RebalancePolicy(RANKS, move_cost=1, nodes=2)
        policy.decide = decide or policy.decide
        rank_sum, observer = RankSum(dist.new_group(), CPU), Observer()
        self.meter = BalanceMeter((LAYERS, EXPERTS), Rows(RANKS, SLOTS // RANKS), CPU, rank_sum, lambda *_: None)
        self.rebalancer = Rebalancer(
            policy=policy,
            window=LoadWindow(LAYERS, EXPERTS, INTERVAL, self.meter, rank_sum),
            staging=self.staging,
            planner=PlannerThread(dist.group.WORLD, "placement", observer.late),
            group=dist.group.WORLD,
            placement=lambda: self.placement,
            weights=lambda: self.weights,
            switch=self.placement.__setitem__,
            observer=observer,
            interval=INTERVAL,
            max_moves_per_step=MOVES_A_STEP,
        )

    def own(self, layer):
        return self.placement[layer].reshape(RANKS, -1)[dist.get_rank()].tolist()

    def update_weights(self):
        self.version += 1
        for layer, tensors in self.weights.items():
            for tensor, new in zip(tensors, tensors_of(layer, self.own(layer), self.version), strict=True):
                tensor.copy_(new)
        self.rebalancer.weights_changed()

    def run(self, before_step=lambda toy: None):
        """Until a rebalance ends or is skipped. After every step, each slot must hold what the map says it does."""
        log = BufferingHandler(1000)
        logger = logging.getLogger("sglang_ep.eplb.rebalancer")
        logger.setLevel(logging.DEBUG)
        logger.handlers, logger.propagate = [log], False
        addresses = [tensor.data_ptr() for tensor in (self.staging._memory, *self.weights[0])]
        maps = []
        while not any("EPLB rebalance" in record.getMessage() for record in log.buffer):
            before_step(self)
            self.sends.append(0)
            routes = (5 + 200 * (torch.arange(EXPERTS) < 3)).int().expand(LAYERS, -1)
            self.meter.add(StepCounts(routes, *torch.zeros((2, LAYERS, SLOTS), dtype=torch.int32)), "decode")
            self.rebalancer.after_step()
            maps.append(self.placement.copy())
            for layer, tensors in self.weights.items():
                expected = tensors_of(layer, self.own(layer), self.version)
                assert all(
                    torch.equal(one.float(), other.float()) for one, other in zip(tensors, expected, strict=True)
                )
        assert addresses == [tensor.data_ptr() for tensor in (self.staging._memory, *self.weights[0])]
        return SimpleNamespace(maps=np.array(maps), sends=self.sends, line=log.buffer[-1].getMessage())


def with_a_planner_that_blocks_once():
    calls, never = itertools.count(), threading.Event()

    def decide(*_):
        if dist.get_rank() == 2 and not next(calls):
            never.wait()
        return Decision(shuffled(1), 0.5, 0.9)

    toy = Toy(decide)
    with mock.patch.object(jobs, "DEADLINE_SECONDS", 0.2):
        blocked = toy.run(lambda _: time.sleep(0.01))
    blocked.sends, blocked.late = list(toy.sends), toy.rebalancer.observer.late_jobs
    return {"one planner blocks": blocked, "the round after": toy.run()}


def switch_off_midway(toy):
    toy.rebalancer.paused = bool((toy.placement != shuffled(0)).any())


def run_all():
    rank, reshuffle = dist.get_rank(), lambda *_: Decision(shuffled(1), 0.5, 0.9)
    released = threading.Event()

    def slow(*_):
        released.wait()
        return reshuffle()

    def failing(*_):
        if rank == 2:
            raise MemoryError("out of memory")
        return reshuffle()

    return {
        **with_a_planner_that_blocks_once(),
        "switched off": Toy(reshuffle).run(switch_off_midway),
        "planned": Toy().run(),
        "reshuffle": Toy(reshuffle).run(),
        "one rank late": Toy(reshuffle, delay=0.005 * (rank == 1)).run(),
        "one planner slow": Toy(slow if rank == 3 else reshuffle).run(
            lambda toy: len(toy.sends) < 20 or released.set()
        ),
        "updated": Toy(reshuffle).run(
            lambda toy: 0 < sum(toy.sends) < 90 and not len(toy.sends) % 3 and toy.update_weights()
        ),
        "one planner fails": Toy(failing).run(),
        "an expert is lost": Toy(lambda *_: Decision(shuffled(1).clip(1), 0.5, 0.9)).run(),
        "ranks disagree": Toy(lambda *_: Decision(shuffled(1 + (rank == 1)), 0.5, 0.9)).run(),
    }


def wait_for_a_silent_peer():
    """Rank 0 asks rank 1 for an expert, on a group of their own, and gets no answer."""
    staging, tensors = Staging(Transport(dist.new_group()), timedelta(seconds=0.3)), [torch.zeros(1, 4)]
    staging.reserve([tensors])
    try:
        staging.fetch(tensors, [Move(1, 0, 0, 0)] if dist.get_rank() == 0 else [])
    except RuntimeError as error:
        return str(error)
    finally:
        dist.barrier()
