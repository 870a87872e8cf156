"""Dispatch, prefetch, compute and combine on real gloo processes. Each world is started once, for all its tests."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

from devtools.ranks import run_ranks
from sglang_ep.distributed.transport import Transport
from support import moe_cases


@pytest.fixture(scope="module", params=[2, 4, pytest.param(8, marks=pytest.mark.slow)], ids="{} ranks".format)
def world(request):
    return run_ranks(request.param, moe_cases.run_all)


def assert_equals_dense(step, label=""):
    torch.testing.assert_close(step["actual"], step["expected"], atol=1e-4, rtol=1e-4, msg=lambda m: f"{label}: {m}")


def steps_across_ranks(world, case):
    return zip(*(rank["traffic"][case]["steps"] for rank in world), strict=True)


def test_skew_empty_ranks_padding_and_eviction_equal_the_dense_layer(world):
    for rank in world:
        for case, run in rank["traffic"].items():
            for index, step in enumerate(run["steps"]):
                assert_equals_dense(step, f"{case}, step {index}")
    assert world[0]["traffic"]["plain", "one slot"]["totals"].copies > len(world), "no slot was evicted"


def test_every_live_route_is_computed_once(world):
    for case in world[0]["traffic"]:
        for step in steps_across_ranks(world, case):
            assert sum(rank["layout"].cu_seqlens[-1] for rank in step) == sum(rank["live"] for rank in step)


def test_a_token_crosses_to_a_rank_once_and_only_if_it_has_a_route_there(world):
    shared = 0
    for rank in world:
        for run in rank["traffic"].values():
            for hidden, layout in ((step["hidden"], step["layout"]) for step in run["steps"]):
                assert len(hidden) == len(hidden.unique(dim=0)) == len(set(layout.token_of))
                shared += len(layout.token_of) - len(hidden)
    assert shared > 0


def test_enough_slots_balance_every_step_exactly(world):
    for placement in moe_cases.placements(len(world)):
        for step in steps_across_ranks(world, (placement, "enough slots")):
            loads = [rank["layout"].cu_seqlens[-1] for rank in step]
            assert max(loads) == -(-sum(loads) // len(world))


@pytest.mark.parametrize("label", ["balanced", "table", "one slot"])
def test_the_counts_are_the_loads_that_the_ranks_computed_and_would_have_with_plain_dispatch(world, label):
    for step, plain in zip(
        *(steps_across_ranks(world, ("replicated", each)) for each in (label, "plain")), strict=True
    ):
        _, routed, computed, _ = (sum(parts) for parts in zip(*(rank["counts"] for rank in step), strict=True))
        for counts, ranks in ((computed, step), (routed, plain)):
            by_row = [np.diff(rank["layout"].cu_seqlens, prepend=0).tolist() for rank in ranks]
            assert counts.view(len(world), -1).tolist() == by_row


def test_the_prefetched_routes_are_those_computed_in_slots(world):
    runs = [rank["traffic"]["replicated", "one slot"] for rank in world]
    assert all(run["totals"] == runs[0]["totals"] for run in runs)
    in_last_row = [np.diff(step["layout"].cu_seqlens)[-1] for run in runs for step in run["steps"]]
    assert runs[0]["totals"].prefetched_routes == sum(in_last_row) > 0
    assert runs[0]["totals"].copies + runs[0]["totals"].slot_hits == np.count_nonzero(in_last_row)


def test_without_all_to_all_a_replicated_expert_counts_once(world):
    for rank in world:
        for step in rank["local"]:
            assert_equals_dense(step)


def test_the_physical_row_is_the_one_computed(world):
    for rank in world[1:]:
        layout = rank["poisoned"]["layout"]
        assert rank["poisoned"]["held"][-1] == 0
        assert layout.cu_seqlens[-2:].tolist() == [0, 8]
    sender = world[0]["poisoned"]
    at_home_then_prefetched = torch.tensor([1.0] * 8 + [2.0] * 8 * (len(world) - 1))[:, None]
    torch.testing.assert_close(sender["actual"], sender["source"] * at_home_then_prefetched, atol=1e-3, rtol=1e-4)


def test_slots_serve_later_steps_survive_a_rebalance_and_are_dropped_by_a_reload(world):
    for rank in world:
        for label, step in rank["changes"]["steps"].items():
            assert_equals_dense(step, label)
    first, second = world[0]["changes"]["copies"]
    assert first == second > 0


def test_a_copy_that_no_single_step_repays_is_made_only_for_lasting_skew(world):
    assert world[0]["lasting skew"][0] == 0
    assert world[0]["lasting skew"][-1] > 0
    assert world[0]["passing skew"][-1] == 0


def test_every_per_expert_tensor_is_copied_whatever_its_strides(world):
    for rank, results in enumerate(world):
        source = (rank - 1) % len(world)
        for weight, scale in results["views"]:
            torch.testing.assert_close(weight, torch.arange(15.0).view(5, 3) + source)
            assert scale == source + 0.5


def test_shared_slots_stay_right_when_experts_leave_the_node_and_tensors_are_replaced(world):
    for rank in world:
        for index, step in enumerate(rank["shared"]["steps"]):
            assert_equals_dense(step, f"step {index}")
    # With two ranks, a node has no peer to read.
    in_slots = np.array(
        [[np.diff(step["layout"].cu_seqlens)[-2:].sum() for step in r["shared"]["steps"]] for r in world]
    )
    assert in_slots.reshape(len(world), 3, 8).any(axis=(0, 2)).tolist() == [len(world) > 2] * 3
    assert world[0]["shared"]["routes"] == in_slots.sum()


@pytest.mark.parametrize("group", [None, dist.GroupMember.NON_GROUP_MEMBER])
def test_a_failed_rank_lookup_is_an_error(group):
    with pytest.raises(ValueError, match="not a member"):
        Transport(group)
