"""The process groups that experts travel on, each of which would hold NCCL's point-to-point buffers on a GPU."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from sglang.srt.distributed import bootstrap
from sglang.srt.eplb import expert_location_updater
from sglang.srt.runtime_context import get_parallel, get_server_args

from devtools.runtime import on_ranks
from sglang_ep.config import EpConfig, Plan
from sglang_ep.patches.core import eplb
from sglang_ep.runtime import EpRuntime
from support.checkpoints import deepseek_v3_config

pytestmark = [pytest.mark.slow, pytest.mark.each_release]

TAKEN = 3 << 30
PLANS = {
    "SGLang's EPLB": Plan(balanced=True),
    "SGLang's EPLB, and our slots": Plan(balanced=True, moonep=True),
    "our EPLB": Plan(balanced=True, incremental=True),
}


def warm_up():
    """SGLang's own, with the host's memory for a GPU's. Each transfer takes some."""
    empty, free = torch.empty, [8 << 30]
    send = dist.batch_isend_irecv

    def send_and_allocate(operations):
        free[0] -= TAKEN
        return send(operations)

    with (
        mock.patch.object(torch, "empty", lambda *args, device, **options: empty(*args, **options)),
        mock.patch.object(torch.cuda, "mem_get_info", side_effect=lambda *_: (free[0], 8 << 30)),
        mock.patch.object(dist, "batch_isend_irecv", send_and_allocate),
    ):
        bootstrap._prewarm_eplb_p2p()


def swap_experts():
    """SGLang's own move, of each rank's one expert to the other."""
    rank = dist.get_rank()
    weights = [torch.full((1, 4), float(rank))]
    expert_location_updater.update_expert_weights_single_layer(
        weights, [torch.empty(1, 4)], [0, 1], [1, 0], 1, num_gpu_per_node=2, rank=rank, world_size=2
    )
    assert weights[0].tolist() == [[1 - rank] * 4]


def groups_and_figure(plan):
    EpConfig(plan=plan).attach_to(get_server_args())
    names = {dist.group.WORLD: "default", get_parallel().moe_ep_group.device_group: "ours"}
    eplb._sglangs_bytes, groups = None, []
    for action in (warm_up, *[swap_experts] * (not plan.incremental)):
        with mock.patch.object(dist, "batch_isend_irecv", side_effect=dist.batch_isend_irecv) as sent:
            action()
        groups.append({names[operation.group] for call in sent.mock_calls for operation in call.args[0]})
    with mock.patch.object(EpRuntime, "current") as runtime:
        eplb._report_buffers()
    return groups, [call.args for call in runtime.observer.takes.mock_calls]


def under_each_plan():
    return {name: groups_and_figure(plan) for name, plan in PLANS.items()}


def test_experts_travel_on_the_one_group_that_is_warmed_up_and_counted(tmp_path):
    deepseek_v3_config().save_pretrained(tmp_path)
    for found in on_ranks(tmp_path, ("--tp", "2", "--ep-size", "2", "--enable-eplb"), under_each_plan, ranks=2):
        # Our runtime warms up and counts its own group.
        assert found == {
            "SGLang's EPLB": ([{"default"}, {"default"}], [("transport", TAKEN)]),
            "SGLang's EPLB, and our slots": ([set(), {"ours"}], []),
            "our EPLB": ([set()], []),
        }
