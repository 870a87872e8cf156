"""Slots that are planned ahead, on gloo ranks, while the load, the placement and the weights change."""

import threading
import time
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from devtools.ranks import run_ranks
from sglang_ep.eplb.decode_tables import DecodeTables
from sglang_ep.layers.moe.moonep import copies
from support.moe_cases import EXPERTS, Layer, dense_moe, draw_routes, expert_weights
from support.planners import finish_plans

RANKS = 4


def fill_late(transport, tensors, resident, wanted, node_size, fill=copies.fill_slots):
    """A slot is NaN for most of a step, so a route that reached it meanwhile would show."""
    for slot in np.flatnonzero(wanted[transport.rank] >= 0):
        tensors[0][resident.shape[1] + slot] = torch.nan
    time.sleep(0.03)
    fill(transport, tensors, resident, wanted, node_size)


class Server:
    def __init__(self):
        self.layer, self.slots, self.errors = Layer(np.arange(EXPERTS), "ahead", slots=2), [], []
        self.tables = DecodeTables(self.layer.balancer, self.layer.planner, 0, lambda _: None, must_agree=False)
        self.layer.meter.listeners.append(self.tables.observe)
        self.layer.moonep._refilled = self.tables.experts_moved
        self.in_slots = 0

    def run(self, steps, hot, prefill=True, patient=True, checked=True):
        """Returns this rank's routes in the last step."""
        layer = self.layer
        for _ in range(steps):
            routes = draw_routes((len(self.slots), layer.rank), 64, hot)
            self.tables.before_step(prefill)
            error = (layer(routes, prefill) - dense_moe(layer.weights, routes)).abs().nan_to_num(torch.inf).max()
            self.errors.append(float(error) if checked else 0)
            self.slots.append(layer.balancer.held[0, :, -2:].tolist())
            self.in_slots += int(np.diff(layer.layout.cu_seqlens)[-2:].sum())
            if patient:
                finish_plans()
        return int(layer.layout.cu_seqlens[-1])

    def update(self, seed):
        """Only the placed rows, as a `direct` update does."""
        layer = self.layer
        layer.moonep.weights_changed()
        layer.weights = expert_weights(seed)
        for own, tensor in zip(layer.tensors, layer.weights, strict=True):
            own[: layer.rows.placed] = tensor[layer.balancer.resident(0)[layer.rank]]


def follow_the_load():
    server = Server()
    loads = [server.run(1, (0,)), server.run(8, (0,)), server.run(20, (13,))]
    server.layer.load(server.layer.weights, np.arange(EXPERTS)[::-1].copy())
    loads.append(server.run(20, (6,)))
    server.layer.meter._rank_sum.afterwards(int).result()
    totals = server.layer.moonep.totals
    return {"loads": loads, "errors": server.errors, "slots": server.slots, "totals": totals, "used": server.in_slots}


def decode():
    server = Server()
    return {"loads": [server.run(steps, (0,), prefill=False) for steps in (1, 30)], "errors": server.errors}


def with_a_blocked_planner():
    server, release = Server(), threading.Event()
    if dist.get_rank() == 2:
        policy = server.layer.moonep._policy
        policy.plan = lambda *held, plan=policy.plan: release.wait(120) and plan(*held)
    server.run(12, (0,), patient=False)
    release.set()
    server.run(6, (0,))
    return server.slots


def with_updates_a_step_apart():
    """They fall on every stage of a plan. The step between mixes two sets of weights, and is not compared."""
    server, late = Server(), dist.get_rank() % 2
    for steps in range(1, 10):
        server.run(steps, (steps,))
        if not late:
            server.update(steps)
        server.run(1, (steps,), checked=False)
        if late:
            server.update(steps)
    return {"load": server.run(16, (0,)), "errors": server.errors}


def run_all():
    with mock.patch.object(copies, "fill_slots", fill_late):
        cases = (follow_the_load, decode, with_a_blocked_planner, with_updates_a_step_apart)
        return {case.__name__: case() for case in cases}


@pytest.fixture(scope="module")
def world():
    return run_ranks(RANKS, run_all)


@pytest.mark.parametrize("case", ["follow_the_load", "decode", "with_updates_a_step_apart"])
def test_with_late_copies_every_step_equals_the_dense_layer(world, case):
    assert max(error for rank in world for error in rank[case]["errors"]) < 1e-3


def test_the_slots_follow_the_load_and_the_placement(world):
    first, *later = np.max([rank["follow_the_load"]["loads"] for rank in world], axis=0)
    assert first > 280
    assert max(later) < 128 * 1.1


def test_all_ranks_take_a_slot_into_use_at_the_same_step_and_count_its_routes(world):
    results = [rank["follow_the_load"] for rank in world]
    assert all((own["slots"], own["totals"]) == (results[0]["slots"], results[0]["totals"]) for own in results)
    assert results[0]["totals"].prefetched_routes == sum(own["used"] for own in results)
    assert results[0]["totals"].copies == np.count_nonzero(np.diff(results[0]["slots"], axis=0))


def test_slots_serve_decode_too(world):
    first, last = np.max([rank["decode"]["loads"] for rank in world], axis=0)
    assert (first > 280, last < 170) == (True, True)


def test_a_blocked_planner_holds_no_step_up(world):
    for rank in world:
        assert [np.max(slots) >= 0 for slots in rank["with_a_blocked_planner"][11::6]] == [False, True]


def test_planning_goes_on_after_updates_that_reach_the_ranks_a_step_apart(world):
    assert max(rank["with_updates_a_step_apart"]["load"] for rank in world) < 128 * 1.1
