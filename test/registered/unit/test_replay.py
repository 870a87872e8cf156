"""A replay sends routes where the balancer's kernels do, and a paused balancer where plain dispatch does."""

import numpy as np
import pytest
import torch

from sglang_ep.config import EpConfig, Plan
from sglang_ep.eplb.replay import Deployment, Replay
from sglang_ep.kernels.balance import Source, Tokens, kernels_for
from sglang_ep.layers.moe.balancer import Balancer
from sglang_ep.layers.moe.holdings import SlotUse
from sglang_ep.layers.moe.rows import Rows
from sglang_ep.planning.cost_model import CPU_COSTS
from sglang_ep.planning.plain_dispatch import static_targets

CPU, RNG = torch.device("cpu"), np.random.default_rng(0)
PLACEMENT = np.array([[0, 1, 2, 0, 3, 4, 1, 5, 6, 3, 7, 0]])
IDS = torch.from_numpy(RNG.choice(8, (4, 400, 2), p=np.arange(8, 0, -1) / 36))
COUNTS = np.stack([own.flatten().bincount(minlength=8).numpy() for own in IDS])[:, None]


def test_a_replayed_prefill_is_the_kernels_split():
    balancers = [Balancer(PLACEMENT, Rows(4, 3), Source(rank, 2), rank, CPU) for rank in range(4)]
    rows = torch.stack([each.rewrite(0, ids, Tokens(), split=True) for each, ids in zip(balancers, IDS, strict=True)])
    replay = Replay(Deployment(EpConfig(plan=Plan(balanced=True)), 4, 2, CPU_COSTS), PLACEMENT)
    assert replay.step(COUNTS, prefill=True).routes.tolist() == [(rows // 3).flatten().bincount().tolist()]


def test_slots_serve_after_the_servers_lag_and_moves_come_a_few_a_step():
    config = EpConfig(moonep_copy_cost=0, eplb_max_moves_per_step=4, plan=Plan(True, True, True))
    in_order, counts = np.tile(np.arange(8), (2, 1)), COUNTS.repeat(2, axis=1)
    replay = Replay(Deployment(config, 4, 1, CPU_COSTS, interval=10), in_order, lambda *_: in_order[:, ::-1])
    steps, moved = [], []
    for _ in range(16):
        steps.append(replay.step(counts, prefill=True))
        moved.append(int((replay.holdings.placements != in_order).any(axis=1).sum()))
    # A window, a step to plan, a step to vote, and a step to copy.
    assert [bool(step.copies.any()) for step in steps[:4]] == [False, False, False, True]
    assert [step.routes.max() < 900 for step in steps[:5]] == [False] * 4 + [True]
    assert (moved[8:], replay.moves) == ([0, 0, 0, 1, 1, 2, 2, 2], 16)


@pytest.mark.parametrize("kernel", ["split", "look_up"])
def test_a_pause_reaches_either_kernel_through_the_same_tables(kernel):
    balancer = Balancer(PLACEMENT, rows := Rows(4, 3, 1), source := Source(1, 4), 1, CPU, SlotUse.BOTH)
    balancer.set_prefetched(np.array([0]), np.array([[[5], [2], [0], [1]]]))
    # As a captured graph has them.
    tables, captured = balancer._layers[0], getattr(kernels_for(CPU), kernel)
    before = captured(IDS[1], tables, Tokens(), source)
    balancer.pause(True)
    plain = torch.from_numpy(rows.of_slots(static_targets(PLACEMENT[0], 4, 1)[1]))[IDS[1]]
    assert torch.equal(captured(IDS[1], tables, Tokens(), source), plain)
    assert not torch.equal(before, plain)
    balancer.pause(False)
    assert torch.equal(captured(IDS[1], tables, Tokens(), source), before)
