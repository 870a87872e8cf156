"""Measuring the balance and keeping decode's tables planned, on gloo ranks, while the load and the placement change."""

import threading
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from devtools.layer import CPU, new_group
from devtools.ranks import run_ranks
from sglang_ep.balancing import decode_tables
from sglang_ep.balancing.balancer import StepCounts
from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.observer import Balance, Observer
from sglang_ep.balancing.rank import Rank, RankExperts
from sglang_ep.config import EpConfig, Plan
from sglang_ep.distributed.transport import Transport
from sglang_ep.kernels.balance import Tokens
from sglang_ep.planning.cost.model import Costs
from sglang_ep.planning.dispatch.replica_table import TURNS
from support.planners import finish_plans


def build(placements, balanced, **options):
    deployment = Deployment(EpConfig(plan=Plan(balanced=balanced)), 2, 1, Costs(150, 0, 0))
    experts = RankExperts(np.array(placements), [], None, CPU)
    return Rank(deployment, experts, Transport(dist.group.WORLD), new_group, Observer(), **options)


class Decoder:
    """Two layers, so that each rank plans one. Expert 0 is on both ranks; 1 and 2 are on one each."""

    def __init__(self, same_tokens=False):
        self.rank = build([[0, 1, 0, 2]] * 2, True, same_tokens=same_tokens, static=False)
        self.balancer, self.tables, self.plans = self.rank.balancer, self.rank.controller.tables, []

    def run(self, steps, busy=1, patient=True):
        """Only the first rank has tokens for the busy expert. Returns, for each layer, expert 0's ranks at the end."""
        experts = torch.tensor([[0, busy if dist.get_rank() == 0 else 0]] * 16)
        for _ in range(steps):
            self.rank.before_step("decode")
            self.plans.append(self.tables.plans)
            ranks = []
            for layer, placement in enumerate(self.balancer.placements):
                slots = self.balancer.rewrite(layer, experts, Tokens(), prefill=False).rows.numpy()
                assert np.array_equal(placement[slots], experts), "a route went to another expert's slot"
                ranks.append(set((slots[:, 0] // 2).tolist()))
            self.rank.after_step()
            if patient:
                finish_plans(self.rank)
        return ranks


def follow_the_load():
    decoder, results, plan = Decoder(), {}, decode_tables.plan_table
    with mock.patch.object(decoder.rank.collectives, "submit", wraps=decoder.rank.collectives.submit) as sums:
        results["followed"] = [decoder.run(3), decoder.run(8), decoder.run(130, busy=2)]
    results["windows"] = [len(call.args[0][0]) for call in sums.call_args_list]

    # The second layer's experts move while a plan for their old places is under way, on one rank only.
    release = threading.Event()
    with mock.patch.object(
        decode_tables, "plan_table", lambda *args: (dist.get_rank() or release.wait(120)) and plan(*args)
    ):
        decoder.run(70, busy=2, patient=False)
        decoder.rank.controller.follow(np.array([[0, 1, 0, 2], [2, 0, 1, 0]]))
        decoder.run(2, busy=2, patient=False)
        release.set()
        results["moved"] = decoder.run(10, busy=2)

    plans = decoder.tables.plans
    with mock.patch.object(decode_tables, "plan_table", lambda *args: np.zeros_like(plan(*args))):
        results["after bad plans"] = decoder.run(70, busy=1)
    return results | {"bad plans taken": decoder.tables.plans - plans, "plans by step": decoder.plans}


def plan_differently(same_tokens):
    """Each rank's planner sends expert 0 to that rank."""
    decoder = Decoder(same_tokens)
    table = np.array([2 * dist.get_rank(), 1, 3], np.int32)[None, :, None].repeat(TURNS, axis=2)
    with mock.patch.object(decode_tables, "plan_table", return_value=table):
        return decoder.run(10)


def measure():
    """One layer and an expert on each rank. All of a step's routes come from one rank, and go to the other."""
    rank = build([[0, 1]], False)
    with mock.patch.object(rank.observer, "measured", wraps=rank.observer.measured) as reports:
        for step, phase in enumerate(["decode", "decode", "prefill", "decode", "decode", "decode"]):
            routed = torch.tensor([[10, 0] if step % 2 else [0, 10]], dtype=torch.int32) * (step % 2 == dist.get_rank())
            rank.before_step(phase)
            rank.recorded(StepCounts(routed, routed, routed if phase == "decode" else (routed + routed.flip(1)) // 2))
            rank.after_step()
        rank.collectives.afterwards(int).result()
    return [call.args for call in reports.call_args_list], rank.observer.totals


def run_all():
    return follow_the_load() | {"differing": [plan_differently(same) for same in (False, True)], "measured": measure()}


@pytest.fixture(scope="module")
def world():
    return run_ranks(2, run_all)


def test_the_table_follows_the_load_of_all_ranks(world):
    for rank in world:
        assert rank["followed"] == [[{0, 1}, {0, 1}], [{1}, {1}], [{0}, {0}]]


def test_a_window_costs_one_sum_for_all_layers(world):
    assert world[0]["windows"] == [4, 8, 16, 32, 32, 32]


def test_a_slow_planner_holds_no_step_up_and_its_plan_does_not_outlive_a_move(world):
    assert [rank["moved"] for rank in world] == [[{0}, {1}]] * 2


def test_all_ranks_take_a_table_up_at_the_same_step(world):
    assert world[0]["plans by step"] == world[1]["plans by step"]
    assert world[0]["plans by step"][-1] >= 7


def test_a_table_that_would_change_an_expert_is_never_served(world):
    for rank in world:
        assert (rank["after bad plans"], rank["bad plans taken"]) == (rank["moved"], 0)


def test_each_layer_is_planned_by_one_rank_and_all_serve_that_table(world):
    for results in world:
        assert results["differing"] == [[{0}, {1}]] * 2


def test_each_step_is_scored_by_its_own_busiest_rank_in_its_own_phase(world):
    prefill, decode = Balance(1, 5, 10, 5, 10), Balance(4, 20, 40, 40, 40)
    for rank in world:
        assert rank["measured"] == ([("prefill", prefill), ("decode", decode)], {"prefill": prefill, "decode": decode})
