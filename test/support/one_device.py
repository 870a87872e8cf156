"""Shared prefetch slots with the ranks played in turn on one device. This needs no SGLang and no process group."""

import time
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import torch

from sglang_ep.eplb.slots_ahead import SharedSlots
from sglang_ep.kernels.balance import Source
from sglang_ep.layers.moe.balancer import Balancer
from sglang_ep.layers.moe.holdings import SlotUse
from sglang_ep.layers.moe.moonep.copies import SlotCopier, fill_slots
from sglang_ep.layers.moe.moonep.pages import pages_for
from sglang_ep.layers.moe.moonep.shared_memory import share_slots
from sglang_ep.layers.moe.rows import Rows

LAYERS = 4
# One expert's tensors, in bytes: two matrices, and their scales.
V3 = Rows(8, 32, 2), [(4096, 7168), (7168, 2048), (32, 224), (56, 64)]
SMALL = Rows(4, 3, 2), [(64, 200), (100, 64), (2, 8), (4, 4)]


def value_of(layer, expert, index):
    """Every byte of that tensor of the expert."""
    return (expert + 64 * layer + 7 * index) % 251


def pause(device):
    """On a GPU it is the current stream that waits."""
    torch.cuda._sleep(50_000_000) if device.type == "cuda" else time.sleep(0.05)


class Ranks:
    """Expert e is in slot e. Each rank's slots want other ranks' experts, and other ones in each layer."""

    def __init__(self, layout, device):
        (self.rows, shapes), self.device = layout, device
        rows, experts = self.rows, np.arange(self.rows.ranks * self.rows.placed)
        self.resident = experts.reshape(rows.ranks, -1)
        self.wanted = np.stack(
            [np.roll(self.resident, (1, layer), (0, 1))[:, : rows.prefetch] for layer in range(LAYERS)]
        )
        self.tensors = [[self._layer(own, layer, shapes) for layer in range(LAYERS)] for own in self.resident]
        self.saved = [share_slots(layers, rows, pages_for(device)) for layers in self.tensors]
        self._placements = np.tile(experts, (LAYERS, 1))

    def _layer(self, experts, layer, shapes):
        tensors = [torch.zeros((self.rows.width, *shape), dtype=torch.uint8, device=self.device) for shape in shapes]
        for index, tensor in enumerate(tensors):
            tensor[: len(experts)] = torch.tensor(value_of(layer, experts, index), device=self.device)[:, None, None]
        return tensors

    def _sent_to(self, rank):
        """For each other rank, what it sends to this one in a step, in order."""
        sent = defaultdict(list)
        for layer, source in np.ndindex(LAYERS, self.rows.ranks):

            def keep(sends, _, source=source):
                sent[source] += [tensor for peer, tensor in sends if peer == rank]

            transport = SimpleNamespace(rank=source, copy=keep)
            fill_slots(transport, self.tensors[source][layer], self.resident, self.wanted[layer], self.rows.ranks)
        return sent

    def step(self, rank, late=None, waits=True):
        """One prefill. Returns how many tensors of the rank's slots were wrong when their layer read them.

        late: `copies` or `experts`. waits: whether the experts wait for the copies.
        """
        sent, rows, seen = self._sent_to(rank), self.rows, []

        def copy(_, receives):
            if late == "copies":
                pause(self.device)
            for peer, tensor in receives:
                tensor.copy_(sent[peer].pop(0))

        balancer = Balancer(self._placements, rows, Source(rank, rows.ranks), rank, self.device, SlotUse.SPLIT)
        balancer.set_prefetched(np.arange(LAYERS), self.wanted)
        copier = SlotCopier(
            balancer, SimpleNamespace(rank=rank, copy=copy), self.tensors[rank].__getitem__, self.device
        )
        slots = SharedSlots(balancer, copier, range(LAYERS), None, None, None, None)
        slots.before_step(prefill=True)
        for layer, tensors in enumerate(self.tensors[rank]):
            slots.before_dispatch(layer)
            if waits:
                slots.before_experts(layer)
            if late == "experts":
                pause(self.device)
            for slot, index in np.ndindex(rows.prefetch, len(tensors)):
                expected = int(value_of(layer, self.wanted[layer, rank, slot], index))
                seen.append((tensors[index][rows.placed + slot] != expected).any())
        slots.after_step()
        return int(torch.stack(seen).sum())
