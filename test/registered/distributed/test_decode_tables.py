"""Keeping decode's tables planned, on gloo ranks, while the load and the placement change."""

import threading
from concurrent.futures import wait

import numpy as np
import pytest
import torch
import torch.distributed as dist

from devtools.ranks import run_ranks
from sglang_ep.eplb import decode_tables
from sglang_ep.eplb.decode_tables import DecodeTables


class Decoder:
    """Two layers. Expert 0 is on both ranks; 1 and 2 are on one each."""

    def __init__(self):
        self.placements = np.array([[0, 1, 0, 2], [0, 1, 0, 2]])
        self.tables = DecodeTables(dist.group.WORLD, lambda: self.placements, 150, torch.device("cpu"))
        self.layers = [self.tables.layer(index) for index in range(2)]

    def run(self, steps, busy=1, patient=True):
        """Only the first rank has tokens for the busy expert. Returns, for each layer, expert 0's ranks at the end."""
        experts = np.array([[0, busy if dist.get_rank() == 0 else 0]] * 16)
        for _ in range(steps):
            self.tables.before_step()
            ranks = []
            for layer, placement in zip(self.layers, self.placements, strict=True):
                slots = layer.look_up(torch.from_numpy((placement == experts[..., None]).argmax(axis=-1))).numpy()
                assert np.array_equal(placement[slots], experts), "a route went to another expert's slot"
                ranks.append(set((slots[:, 0] // 2).tolist()))
            self.tables.after_decode_step()
            if patient and self.tables._planning:
                wait([self.tables._planning])
        return ranks


def run_all():
    decoder, results, plan = Decoder(), {}, decode_tables.plan_table
    collectives, all_reduce = [], dist.all_reduce
    dist.all_reduce = lambda tensor, **options: collectives.append(tuple(tensor.shape)) or all_reduce(tensor, **options)
    results["followed"] = [decoder.run(3), decoder.run(7), decoder.run(130, busy=2)]
    results["collectives"] = list(collectives)

    # The second layer's experts move while a plan for their old places is under way, on one rank only.
    release = threading.Event()
    if dist.get_rank() == 0:
        decode_tables.plan_table = lambda *args: release.wait(120) and plan(*args)
    decoder.run(70, busy=2, patient=False)
    decoder.placements = np.array([[0, 1, 0, 2], [2, 0, 1, 0]])
    decoder.run(2, busy=2, patient=False)
    release.set()
    results["moved"] = decoder.run(6, busy=2)

    plans = decoder.tables.plans
    decode_tables.plan_table = lambda *args: np.zeros_like(plan(*args))
    results["after bad plans"] = decoder.run(70, busy=1)
    return results | {"bad plans taken": decoder.tables.plans - plans}


@pytest.fixture(scope="module")
def world():
    return run_ranks(2, run_all)


def test_the_table_follows_the_load_of_all_ranks(world):
    for rank in world:
        assert rank["followed"] == [[{0}, {0}], [{1}, {1}], [{0}, {0}]]


def test_a_window_costs_one_collective_for_all_layers(world):
    # Windows end after 4, 12, 28, 60, 92 and 124 of the 140 steps.
    assert world[0]["collectives"] == [(2, 3)] * 6


def test_a_slow_planner_holds_no_step_up_and_its_plan_does_not_outlive_a_move(world):
    assert [rank["moved"] for rank in world] == [[{0}, {1}]] * 2


def test_a_table_that_would_change_an_expert_is_never_served(world):
    for rank in world:
        assert (rank["after bad plans"], rank["bad plans taken"]) == (rank["moved"], 0)
