"""Prefetch slots on gloo ranks, while the load, the placement and the weights change."""

import threading
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from devtools.ranks import run_ranks
from sglang_ep.planning.slots import SlotPolicy
from support.moe_cases import EXPERTS, Layer, dense_moe, draw_routes, expert_weights
from support.planners import finish_plans

RANKS, METHODS = 4, ("ahead", "shared", "exact")


class Server:
    def __init__(self, method="ahead", **options):
        self.layer, self.slots, self.errors = Layer(np.arange(EXPERTS), method, slots=2, **options), [], []
        self.in_slots = 0

    def run(self, steps, hot, prefill=True, patient=True, checked=True):
        """Returns this rank's routes in the last step."""
        layer = self.layer
        for _ in range(steps):
            routes = draw_routes((len(self.slots), layer.rank), 64, hot)
            actual = layer(routes, prefill)
            # A step that mixes two sets of weights has no right result, but must use no slot that was never filled.
            error = (actual - dense_moe(layer.weights, routes) if checked else actual * 0).abs()
            self.errors.append(float(error.nan_to_num(torch.inf).max()))
            self.slots.append(layer.balancer.held[0, :, -2:].tolist())
            self.in_slots += int(np.diff(layer.layout.cu_seqlens)[-2:].sum())
            if patient:
                finish_plans(layer.parts)
        return int(layer.layout.cu_seqlens[-1])

    def end(self, **results):
        """The next server uses the same groups."""
        finish_plans(self.layer.parts)
        return {"totals": self.layer.totals(), "errors": self.errors, "slots": self.slots, **results}


def follow_the_load():
    server = Server()
    loads = [server.run(1, (0,)), server.run(8, (0,)), server.run(20, (13,))]
    server.layer.load(server.layer.weights, np.arange(EXPERTS)[::-1].copy())
    loads.append(server.run(20, (6,)))
    return server.end(loads=loads, used=server.in_slots)


def decode():
    server = Server()
    return server.end(loads=[server.run(steps, (0,), prefill=False) for steps in (1, 16)])


def with_a_blocked_planner():
    server, release, plan = Server(), threading.Event(), SlotPolicy.plan
    # The one layer is the first rank's to plan.
    with mock.patch.object(SlotPolicy, "plan", lambda *args: release.wait(120) and plan(*args)):
        server.run(12, (0,), patient=False)
        release.set()
        server.run(6, (0,))
    return server.end()


def with_updates_a_step_apart(method):
    """They fall on every stage of a plan, and write only the placed rows, as a `direct` update does."""
    server, late = Server(method, local_control=True), dist.get_rank() % 2
    for steps in range(1, 10):
        server.run(steps, (steps,))
        if not late:
            server.layer.update(expert_weights(steps))
        server.run(1 + steps % 2, (steps,), checked=False)
        if late:
            server.layer.update(expert_weights(steps))
    return server.end(load=server.run(16, (0,)))


def run_all():
    results = {case.__name__: case() for case in (follow_the_load, decode, with_a_blocked_planner)}
    return results | {method: with_updates_a_step_apart(method) for method in METHODS}


@pytest.fixture(scope="module")
def world():
    return run_ranks(RANKS, run_all)


@pytest.mark.parametrize("case", ["follow_the_load", "decode", *METHODS])
def test_every_step_equals_the_dense_layer(world, case):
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
        assert [np.max(slots) >= 0 for slots in rank["with_a_blocked_planner"]["slots"][11::6]] == [False, True]


@pytest.mark.parametrize("method", METHODS)
def test_planning_goes_on_after_updates_that_reach_the_ranks_a_step_apart(world, method):
    assert max(rank[method]["load"] for rank in world) < 128 * 1.1
    assert all(rank[method]["slots"] == world[0][method]["slots"] for rank in world)
