"""Shared prefetch slots on one device, with the ranks played in turn or in two processes. This needs no SGLang."""

import time

import numpy as np
import torch
import torch.distributed as dist

from sglang_ep.balancing.holdings import Holdings, Rows, SlotUse
from sglang_ep.balancing.moonep.peer_slots import PagedWeights, PeerCopier, PeerWeights, SharedSlots
from sglang_ep.distributed.pages import pages_for

LAYERS, _REPEATS = 4, 20
# One expert's tensors, in bytes: two matrices, and their scales.
V3 = Rows(8, 32, 2), [(4096, 7168), (7168, 2048), (32, 224), (56, 64)]
SMALL = Rows(4, 3, 2), [(64, 200), (100, 64), (2, 8), (4, 4)]


def value_of(layer, expert, index):
    """Every byte of that tensor of the expert."""
    return (expert + 64 * layer + 7 * index) % 251


def layer_of(rows, experts, layer, shapes, device):
    tensors = [torch.zeros((rows.width, *shape), dtype=torch.uint8, device=device) for shape in shapes]
    for index, tensor in enumerate(tensors):
        tensor[: len(experts)] = torch.tensor(value_of(layer, experts, index), device=device)[:, None, None]
    return tensors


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
        self.tensors = [
            [layer_of(rows, own, layer, shapes, device) for layer in range(LAYERS)] for own in self.resident
        ]
        self.paged = [PagedWeights(pages_for(device), rows, range(LAYERS), True) for _ in self.tensors]
        self._addresses = {}
        for rank, layer in np.ndindex(rows.ranks, LAYERS):
            self.paged[rank].adopt(layer, self.tensors[rank][layer])
            self._addresses[rank, layer] = [tensor.data_ptr() for tensor in self.tensors[rank][layer]]
        self._holdings = Holdings.of(np.tile(experts, (LAYERS, 1)), rows, rows.ranks, SlotUse.SPLIT)
        self._holdings.set_prefetched(np.arange(LAYERS), self.wanted)

    def step(self, rank, late=None, waits=True):
        """One prefill. Returns how many tensors of the rank's slots were wrong when their layer read them.

        late: `copies` or `experts`. waits: whether the experts wait for the copies.
        """
        rows, seen, pages = self.rows, [], self.paged[rank].pages
        copier = PeerCopier(self._holdings, rank, self.tensors[rank].__getitem__, self._addresses, pages, self.device)
        if late == "copies":
            copier._copy = lambda spans, copy=copier._copy: (pause(self.device), copy(spans))
        slots = SharedSlots(self._holdings, copier, range(LAYERS))
        slots.begin()
        for layer, tensors in enumerate(self.tensors[rank]):
            slots.before_dispatch(layer)
            if waits:
                copier.join(layer)
            if late == "experts":
                pause(self.device)
            for slot, index in np.ndindex(rows.prefetch, len(tensors)):
                expected = int(value_of(layer, self.wanted[layer, rank, slot], index))
                seen.append((tensors[index][rows.placed + slot] != expected).any())
        copier.join_all()
        return int(torch.stack(seen).sum())


def read_a_peer(rank, store, device, layout, results):
    """One of two processes, on the same device: fill its slots from the other's memory, and time that.

    Puts its wrong tensors, and the bytes a second, in `results`.
    """
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    rows, shapes = Rows(2, 3, 2), layout[1]
    tensors = layer_of(rows, np.arange(3) + 3 * rank, 0, shapes, device)
    peers = PeerWeights(PagedWeights(pages_for(device), rows, [0], True), [0], lambda _: tensors, dist.group.WORLD, 2)
    peers.connect(device)
    holdings, wanted = Holdings.of(np.arange(6)[None], rows, 2), np.array([[5, 3], [1, 2]])
    copier = PeerCopier(holdings, rank, lambda _: tensors, peers.addresses, peers.paged.pages, device)
    started = time.perf_counter()
    for _ in range(_REPEATS):
        copier.start(0, wanted)
        copier.join(0)
    torch.get_device_module(device).synchronize()
    rate = _REPEATS * sum(tensor[3:].nbytes for tensor in tensors) / (time.perf_counter() - started)
    each = np.ndindex(rows.prefetch, len(tensors))
    wrong = sum(
        bool((tensors[index][3 + slot] != value_of(0, wanted[rank, slot], index)).any()) for slot, index in each
    )
    results.put((wrong, rate))
    dist.barrier()
