"""A replay sends routes where the balancer's kernels do, and a paused balancer where plain dispatch does."""

import numpy as np
import pytest
import torch

from sglang_ep.balancing.balancer import Balancer
from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.holdings import Rows, SlotUse
from sglang_ep.balancing.replay import Replay
from sglang_ep.config import EpConfig, Plan
from sglang_ep.kernels.balance import Source, Tokens
from sglang_ep.kernels.choice import kernels_for
from sglang_ep.planning.cost.model import CPU_COSTS
from sglang_ep.planning.dispatch.plain import static_targets
from support.planners import plan_in_one_step

CPU, RNG = torch.device("cpu"), np.random.default_rng(0)
PLACEMENT = np.array([[0, 1, 2, 0, 3, 4, 1, 5, 6, 3, 7, 0]])
IDS = torch.from_numpy(RNG.choice(8, (4, 400, 2), p=np.arange(8, 0, -1) / 36))
COUNTS = np.stack([own.flatten().bincount(minlength=8).numpy() for own in IDS])[:, None]


def test_a_replayed_prefill_is_the_kernels_split():
    balancers = [Balancer(PLACEMENT, Rows(4, 3), Source(rank, 2), rank, CPU) for rank in range(4)]
    rows = torch.stack(
        [each.rewrite(0, ids, Tokens(), prefill=True).rows for each, ids in zip(balancers, IDS, strict=True)]
    )
    replay = Replay(Deployment(EpConfig(plan=Plan(balanced=True)), 4, 2, CPU_COSTS), PLACEMENT, plan_in_one_step)
    assert replay.step(COUNTS, "prefill").routes.tolist() == [(rows // 3).flatten().bincount().tolist()]


@pytest.mark.parametrize("kernel", ["split", "look_up"])
def test_a_pause_reaches_either_kernel_through_the_same_tables(kernel):
    balancer = Balancer(PLACEMENT, rows := Rows(4, 3, 1), source := Source(1, 4), 1, CPU, SlotUse.BOTH)
    balancer.set_prefetched(np.array([0]), np.array([[[5], [2], [0], [1]]]))
    # As a captured graph has them.
    tables, captured = balancer._layers[0], getattr(kernels_for(CPU), kernel)
    before = captured(IDS[1], tables, Tokens(), source).rows
    balancer.pause(True)
    plain = torch.from_numpy(rows.of_slots(static_targets(PLACEMENT[0], 4, 1)[1]))[IDS[1]]
    assert torch.equal(captured(IDS[1], tables, Tokens(), source).rows, plain)
    assert not torch.equal(before, plain)
    balancer.pause(False)
    assert torch.equal(captured(IDS[1], tables, Tokens(), source).rows, before)
