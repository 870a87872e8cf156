"""Where a prefetch comes from, and how it is ordered against the serving stream."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import torch

from sglang_ep.layers.moe.gpu import collectives
from sglang_ep.layers.moe.gpu.carrier import Arrived
from sglang_ep.layers.moe.gpu.dispatcher import DeviceDispatcher
from sglang_ep.layers.moe.moonep.slots import PrefetchSlots


def transfers(rank, resident, wanted, nodes):
    seen = []
    transport = SimpleNamespace(rank=rank, size=len(resident), exchange=lambda *both: seen.extend(both))
    PrefetchSlots(transport, [torch.zeros(2, 3)], 1, nodes).fill(np.array(wanted)[:, None], np.array(resident)[:, None])
    return [[peer for peer, _ in side] for side in seen]


def test_a_copy_comes_from_its_own_node_and_holders_share_the_sends():
    # Expert 0 is on ranks 0, 1 and 4, in two nodes of four. All other ranks want it.
    resident, wanted = [0, 0, 1, 2, 0, 3, 4, 5], [-1, -1, 0, 0, -1, 0, 0, 0]
    sends, receives = zip(*(transfers(rank, resident, wanted, 2) for rank in range(8)), strict=True)
    assert sends == ([2], [3], [], [], [5, 6, 7], [], [], [])
    assert receives == ([], [], [0], [1], [], [4], [4], [4])


def test_copies_overlap_the_dispatch_and_the_experts_wait_for_them(monkeypatch):
    log = []

    @contextmanager
    def on(stream):
        log.append("enter the side stream")
        yield
        log.append("leave it")

    side = SimpleNamespace(wait_stream=lambda _: log.append("side waits"), record_event=lambda: "the copies")
    serving = SimpleNamespace(wait_event=lambda event: log.append(f"serving waits for {event}"))
    monkeypatch.setattr(
        torch, "get_device_module", lambda _: SimpleNamespace(current_stream=lambda: serving, stream=on)
    )
    monkeypatch.setattr(collectives, "_stream_of", lambda _: side)
    group = SimpleNamespace(
        rank=0,
        size=2,
        gather=lambda own: log.append("all-gather") or torch.stack([own, own * 0]),
        exchange=lambda *_: log.append("copy"),
    )
    carrier = SimpleNamespace(send=lambda *_: log.append("send") or (Arrived(*[None] * 4), None))
    slots = PrefetchSlots(group, [torch.zeros(2, 3)], 1)
    dispatcher = DeviceDispatcher(group, carrier, slots, torch.device("cpu"), tolerance=0, copy_cost=0)
    for _ in range(2):
        dispatcher.dispatch(torch.zeros(4, 3), torch.zeros(4, 1, dtype=torch.int32), torch.ones(4, 1), np.arange(2), 0)
    copying = ["side waits", "enter the side stream", "copy", "leave it", "send", "serving waits for the copies"]
    assert log == ["all-gather", *copying, "all-gather", "send"]
