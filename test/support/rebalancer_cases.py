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

from devtools.layer import CPU, new_group
from sglang_ep.balancing import jobs, observer
from sglang_ep.balancing.balancer import StepCounts
from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.rank import Rank, RankExperts
from sglang_ep.balancing.sender import WeightSender
from sglang_ep.config import EpConfig, Plan
from sglang_ep.distributed.transport import Transport
from sglang_ep.planning.cost.model import Costs
from sglang_ep.planning.placement.rebalance import Findings

RANKS, LAYERS, EXPERTS, SLOTS = 4, 10, 40, 48
INTERVAL, MOVES_A_STEP = 3, 3


def shuffled(seed):
    rng = np.random.default_rng(seed)
    return np.array([rng.permutation([*range(EXPERTS), *rng.integers(EXPERTS, size=8)]) for _ in range(LAYERS)])


def tensors_of(layer, experts, version):
    """FP8 values, a transposed matrix, and a scale. Each differs from expert to expert."""
    ids = torch.tensor(experts) + 100.0 * layer + 0.25 * version
    values = (torch.tensor(experts)[:, None] + torch.arange(7) + version).to(torch.uint8).view(torch.float8_e4m3fn)
    return [values, (ids[:, None, None] * torch.arange(1.0, 16).view(3, 5)).mT, ids]


def reshuffle(_, current, *__):
    """Stands in for the planner, which is given some of the layers."""
    layers = [shuffled(0).tolist().index(row) for row in current.tolist()]
    return Findings(shuffled(1)[layers], *np.full((len(layers), 7), [1, 2, 1.1, 0, 0, 0, 0]).T)


class Toy:
    """After a run, `sends` and `receives` have this rank's experts in each step."""

    def __init__(self, plan=None, delay=0.0):
        self.placement, self.version, self.sends, self.receives = shuffled(0), 0, [], []
        self.weights = {layer: tensors_of(layer, self.own(layer), 0) for layer in range(LAYERS)}
        config = EpConfig(eplb_max_moves_per_step=MOVES_A_STEP, plan=Plan(incremental=True))
        transport = Transport(dist.group.WORLD)
        deployment = Deployment(config, RANKS, 2, Costs(0, 1, 1), static=False, interval=INTERVAL, local_control=True)
        experts = RankExperts(self.placement, range(LAYERS), self.weights.get, CPU, self.placement.__setitem__)
        self.rank = Rank(deployment, experts, transport, new_group, observer.Observer())
        copy, rebalancer = transport.copy, self.rank.controller.eplb.rebalancer

        def counted_copy(sends, receives):
            self.sends[-1] += len(sends) // len(self.weights[0])
            self.receives[-1] += len(receives) // len(self.weights[0])
            time.sleep(delay)
            copy(sends, receives)

        transport.copy = counted_copy
        self.planned = mock.Mock(wraps=plan or rebalancer.policy.plan)
        rebalancer.policy = mock.Mock(wraps=rebalancer.policy, time_model=None, ranks=RANKS, move_cost=1)
        rebalancer.policy.plan = lambda *args, **_: self.planned(*args)

    def own(self, layer):
        return self.placement[layer].reshape(RANKS, -1)[dist.get_rank()].tolist()

    def update_weights(self):
        self.rank.weights_changed()
        self.version += 1
        for layer, tensors in self.weights.items():
            for tensor, new in zip(tensors, tensors_of(layer, self.own(layer), self.version), strict=True):
                tensor.copy_(new)

    def run(self, before_step=lambda toy: None):
        """Until a rebalance ends or is skipped. After every step, each slot must hold what the map says it does."""
        log = BufferingHandler(1000)
        observer.logger.setLevel(logging.DEBUG)
        observer.logger.handlers, observer.logger.propagate = [log], False
        addresses = [tensor.data_ptr() for tensor in (self.rank.sender._staging, *self.weights[0])]
        maps, self.sends, self.receives = [], [], []
        while not any("EPLB rebalance" in record.getMessage() for record in log.buffer):
            before_step(self)
            self.sends.append(0)
            self.receives.append(0)
            routes = (5 + 200 * (torch.arange(EXPERTS) < 3)).int().expand(LAYERS, -1)
            self.rank.before_step("decode")
            self.rank.recorded(StepCounts(routes, *torch.zeros((2, LAYERS, SLOTS), dtype=torch.int32)))
            self.rank.after_step()
            maps.append(self.placement.copy())
            for layer, tensors in self.weights.items():
                expected = tensors_of(layer, self.own(layer), self.version)
                assert all(
                    torch.equal(one.float(), other.float()) for one, other in zip(tensors, expected, strict=True)
                )
        assert addresses == [tensor.data_ptr() for tensor in (self.rank.sender._staging, *self.weights[0])]
        return SimpleNamespace(
            maps=np.array(maps),
            sends=self.sends,
            receives=self.receives,
            line=log.buffer[-1].getMessage(),
            layers_planned=[len(call.args[1]) for call in self.planned.call_args_list],
            late=dict(self.rank.observer.late_jobs),
        )


def with_a_planner_that_blocks_once():
    calls, never = itertools.count(), threading.Event()

    def plan(*args):
        if dist.get_rank() == 2 and not next(calls):
            never.wait()
        return reshuffle(*args)

    toy = Toy(plan)
    with mock.patch.object(jobs, "DEADLINE_SECONDS", 0.2):
        blocked = toy.run(lambda _: time.sleep(0.01))
    return {"one planner blocks": blocked, "the round after": toy.run()}


def switch_off_midway(toy):
    if (toy.placement != shuffled(0)).any():
        toy.rank.controller.requests.ask_mode("off")


def updates(apart):
    """Seven updates, a few steps apart, once experts have begun to move. Odd ranks get each `apart` steps late."""
    steps = itertools.count(-apart * (dist.get_rank() % 2))

    def before_step(toy):
        if (toy.placement != shuffled(0)).any() and next(steps) in range(0, 42, 6):
            toy.update_weights()

    return before_step


def run_all():
    rank, released = dist.get_rank(), threading.Event()

    def slow(*args):
        released.wait()
        return reshuffle(*args)

    def failing(*args):
        if rank == 2:
            raise MemoryError("out of memory")
        return reshuffle(*args)

    def losing(*args):
        return (found := reshuffle(*args))._replace(placement=found.placement.clip(1))

    return {
        **with_a_planner_that_blocks_once(),
        "switched off": Toy(reshuffle).run(switch_off_midway),
        "planned": Toy().run(),
        "reshuffle": Toy(reshuffle).run(),
        "one rank late": Toy(reshuffle, delay=0.005 * (rank == 1)).run(),
        "one planner slow": Toy(slow if rank == 3 else reshuffle).run(
            lambda toy: len(toy.sends) < 20 or released.set()
        ),
        "updated": Toy(reshuffle).run(updates(apart=0)),
        "updated steps apart": Toy(reshuffle).run(updates(apart=3)),
        "one planner fails": Toy(failing).run(),
        "an expert is lost": Toy(losing).run(),
    }


def wait_for_a_silent_peer():
    """Rank 0 asks rank 1 for an expert, on a group of their own, and gets no answer."""
    mover = WeightSender(Transport(dist.new_group(), timedelta(seconds=0.3)), lambda _: [torch.zeros(1, 4)], 1, 1)
    mover.reserve([0])
    try:
        mover.stage({0: np.array([[1, 0, 0, 0]])} if dist.get_rank() == 0 else {})
    except RuntimeError as error:
        return str(error)
    finally:
        dist.barrier()
