"""Where a prefetch comes from, and how it is ordered against the serving stream."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import torch

from sglang_ep.kernels.balance import Source
from sglang_ep.layers.moe.balancer import Balancer
from sglang_ep.layers.moe.moonep.copies import SlotCopier, fill_slots
from sglang_ep.layers.moe.moonep.exact import ExactSlots
from sglang_ep.layers.moe.rows import Rows


def transfers(rank, resident, wanted, node_size):
    seen = []
    transport = SimpleNamespace(rank=rank, copy=lambda *both: seen.extend(both))
    fill_slots(transport, [torch.zeros(2, 3)], np.array(resident)[:, None], np.array(wanted)[:, None], node_size)
    return [[peer for peer, _ in side] for side in seen]


def test_a_copy_comes_from_its_own_node_and_holders_share_the_sends():
    # Expert 0 is on ranks 0, 1 and 4, in two nodes of four. All other ranks want it.
    resident, wanted = [0, 0, 1, 2, 0, 3, 4, 5], [-1, -1, 0, 0, -1, 0, 0, 0]
    sends, receives = zip(*(transfers(rank, resident, wanted, 4) for rank in range(8)), strict=True)
    assert sends == ([2], [3], [], [], [5, 6, 7], [], [], [])
    assert receives == ([], [], [0], [1], [], [4], [4], [4])


def test_copies_overlap_the_dispatch_and_the_experts_wait_for_them(monkeypatch):
    log, cpu = [], torch.device("cpu")

    @contextmanager
    def on(stream):
        log.append("enter the side stream")
        yield
        log.append("leave it")

    event = SimpleNamespace(wait=lambda: log.append("serving waits for the copies"))
    side = SimpleNamespace(wait_stream=lambda _: log.append("side waits"), record_event=lambda: event)
    for name, stand_in in {"current_stream": object, "stream": on, "Stream": lambda *_, **__: side}.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    transport = SimpleNamespace(
        rank=0,
        all_gather=lambda own: log.append("all-gather") or torch.stack([own, own * 0]),
        copy=lambda *_: log.append("copy"),
    )
    balancer = Balancer(np.array([[0, 1]]), Rows(2, 1, 1), Source(0, 2), 0, cpu)
    copier = SlotCopier(balancer, transport, lambda _: [torch.zeros(2, 3)], torch.device("cuda"))
    planner = ExactSlots(balancer, copier, transport, tolerance=0, copy_cost=0)
    for _ in range(2):
        assert planner.redirect(0, torch.zeros(4, 1, dtype=torch.int32), 0).flatten().tolist() == [0, 0, 3, 3]
        log.append("send")
        planner.before_experts(0)
    copying = ["side waits", "enter the side stream", "copy", "leave it", "send", "serving waits for the copies"]
    assert log == ["all-gather", *copying, "all-gather", "send"]
