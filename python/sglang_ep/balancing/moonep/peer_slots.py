"""Prefetch slots that are filled within a step, from the memory of the node's other ranks."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Protocol
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist

from sglang_ep.balancing.holdings import Holdings, LogicalIds, Rows
from sglang_ep.balancing.sender import TensorsOf
from sglang_ep.config import LaunchError
from sglang_ep.distributed.pages import PageBlock, PageMapping, Pages, connect_peers, exchange_blocks
from sglang_ep.planning.transfers import TARGET

# Keep the experts' tensors in pages that the node's other ranks can read, and that layers can share.
#
# Under `--moonep-slot-memory shared`, all layers' prefetch slots are on two sets of pages, which layers take in turn.


# One set is filled while the layer before works with the other.
SETS = 2
# As torch's allocator aligns a tensor on a GPU.
_ALIGNMENT = 512


class PagedWeights:
    """Gives each layer one range of addresses for all its tensors. The range is freed when they have all gone."""

    def __init__(self, pages: Pages, rows: Rows, layers: Sequence[int], shares_slots: bool) -> None:
        """Start with no layer in pages. layers: in the order in which they run."""
        self.pages, self._rows, self._layers, self._shares_slots = pages, rows, list(layers), shares_slots
        self._mappings: WeakValueDictionary[int, PageMapping] = WeakValueDictionary()
        self._slot_blocks: WeakValueDictionary[tuple[int, int, int], PageBlock] = WeakValueDictionary()

    @property
    def saved_bytes(self) -> int:
        """What the slots would take besides, if the layers shared none."""
        blocks = [block for mapping in self._mappings.values() for block in mapping.blocks]
        return sum(block.nbytes for block in blocks) - sum(block.nbytes for block in set(blocks))

    def adopt(self, layer: int, tensors: Sequence[torch.Tensor]) -> None:
        """Move a layer's tensors, with all their views, into pages, unless they are there.

        tensors: each [rows, ...]. What shared slots held is lost.
        """
        if all(self.locate(layer, tensor) for tensor in tensors):
            return
        by_storage = {tensor.untyped_storage().data_ptr(): tensor for tensor in tensors}
        blocks, offsets, mapped, end = [], [], 0, 0
        for index, tensor in enumerate(by_storage.values()):
            start, stop = self._shared_span(tensor)
            offsets.append(offset := _round_up(end, self.pages.size if stop > start else _ALIGNMENT))
            end = offset + tensor.untyped_storage().nbytes()
            if stop > start:
                blocks += [*self._own_block(offset + start - mapped), self._slot_block(layer, index, stop - start)]
                mapped = offset + stop
        blocks += self._own_block(_round_up(end, self.pages.size) - mapped)

        self._mappings[layer] = mapping = self.pages.map(blocks, writable=True)
        mapping.blocks, memory = blocks, self.pages.tensor(mapping).untyped_storage()
        for tensor, offset in zip(by_storage.values(), offsets, strict=True):
            _move(tensor.untyped_storage(), memory, offset)
        # After each layer, so that the weights are never held twice.
        self.pages.release_freed()

    def locate(self, layer: int, tensor: torch.Tensor) -> tuple[PageBlock, int] | None:
        """Find the block that has a tensor's placed rows, and the tensor's offset in it."""
        if not (mapping := self._mappings.get(layer)):
            return None
        offset = tensor.data_ptr() - mapping.address
        for block in mapping.blocks:
            if 0 <= offset < block.nbytes:
                return block, offset
            offset -= block.nbytes
        return None

    def _shared_span(self, tensor: torch.Tensor) -> tuple[int, int]:
        """The whole pages of a tensor's storage that hold only slots. A small tensor, such as a scale, has none."""
        if not self._shares_slots or tensor.stride(0) != tensor[0].numel():
            return 0, 0
        row, size = tensor[0].nbytes, self.pages.size
        first = tensor.storage_offset() * tensor.element_size() + self._rows.placed * row
        return _round_up(int(first), size), int(first + self._rows.prefetch * row) // size * size

    def _own_block(self, nbytes: int) -> list[PageBlock]:
        return [self.pages.create(nbytes, "experts")] if nbytes else []

    def _slot_block(self, layer: int, index: int, nbytes: int) -> PageBlock:
        key = self._layers.index(layer) % SETS, index, nbytes
        block = self._slot_blocks[key] = self._slot_blocks.get(key) or self.pages.create(nbytes, "slots")
        return block


def _move(storage: torch.UntypedStorage, memory: torch.UntypedStorage, offset: int) -> None:
    """Change a storage's address, and not a tensor's, since runners keep views of their weights."""
    moved = memory[offset : offset + storage.nbytes()]
    moved.copy_(storage)
    storage._swap_data_ptr_(moved)  # type: ignore[attr-defined]


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


# Find the experts of this node's ranks in this rank's own address space.


class PeerWeights:
    """Maps the peers' placed rows for reading.

    addresses: by rank and layer, that of each of the layer's tensors. It is empty while the weights are updated.
    """

    def __init__(
        self,
        paged: PagedWeights,
        layers: Sequence[int],
        tensors_of: TensorsOf,
        group: dist.ProcessGroup,
        node_size: int,
    ) -> None:
        """Open the sockets to the peers, as every rank does. group: the expert-parallel ranks, on the host."""
        self.paged, self._layers, self._tensors_of = paged, layers, tensors_of
        self._peers = connect_peers(group, node_size)
        self.addresses: dict[tuple[int, int], list[int]] = {}
        self._mappings: list[PageMapping] = []

    def connect(self, device: torch.device) -> None:
        """Put this rank's experts in pages, and map the peers'. Every rank calls this, and waits for the others."""
        places, blocks = {}, dict[PageBlock, int]()
        for layer in self._layers:
            self.paged.adopt(layer, tensors := self._tensors_of(layer))
            if any(row_bytes(tensor) > tensor.stride(0) * tensor.element_size() for tensor in tensors):
                raise LaunchError(
                    f"This runner interleaves the experts of layer {layer} in memory, so one cannot be read as a "
                    "whole: use --moonep-plan ahead with --moonep-slot-memory per-layer"
                )
            found = filter(None, (self.paged.locate(layer, tensor) for tensor in tensors))
            places[layer] = [(blocks.setdefault(block, len(blocks)), offset) for block, offset in found]
            self.addresses[self._peers.rank, layer] = [tensor.data_ptr() for tensor in tensors]
        # A peer may read as soon as it has the pages.
        torch.get_device_module(device).synchronize(device)
        peers = exchange_blocks(self.paged.pages, list(blocks), places, self._peers)
        for peer, (mappings, their_places) in peers.items():
            self._mappings += mappings
            for layer, each in their_places.items():
                self.addresses[peer, layer] = [mappings[block].address + offset for block, offset in each]

    def disconnect(self) -> None:
        """Unmap the peers' pages, so that those are freed if an update replaces their tensors."""
        self.addresses.clear()
        self._mappings.clear()


def row_bytes(tensor: torch.Tensor) -> int:
    """The bytes from the first element of one expert's part of a tensor to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape[1:], tensor.stride()[1:], strict=True))
    return (last + 1) * tensor.element_size()


# Fill prefetch slots within a step, by reading the memory of the node's other ranks.
#
# The holder takes no part, and on a GPU the copy engines do the work. So no kernel of ours runs beside the forward
# pass.


Action = Callable[[], object]


class CopyQueue(Protocol):
    def submit(self, copy: Action) -> Action:
        """Run copies in order, each after all the work so far, which may still read the rows that it writes.

        Returns a function after which any further work sees the copy.
        """


class SideStream:
    """The queue on a GPU. Only the serving stream ever waits, and never the host."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)

    def submit(self, copy: Action) -> Action:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            copy()
        return self._stream.record_event().wait


class SideThread:
    """The queue on the CPU."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "ep-copies")

    def submit(self, copy: Action) -> Action:
        return self._thread.submit(copy).result


class PeerCopier:
    """Copies experts from their homes in this node into this rank's prefetch slots, behind the forward pass."""

    def __init__(
        self,
        holdings: Holdings,
        rank: int,
        tensors_of: TensorsOf,
        addresses: Mapping[tuple[int, int], Sequence[int]],
        pages: Pages,
        device: torch.device,
    ) -> None:
        """Open the queue for the copies. addresses: `PeerWeights`'s."""
        self._holdings, self._rank, self._tensors_of = holdings, rank, tensors_of
        self._addresses, self._pages = addresses, pages
        self._queue: CopyQueue = SideThread() if device.type == "cpu" else SideStream(device)
        self._running: dict[int, Action] = {}

    def start(self, layer: int, wanted: LogicalIds) -> int:
        """Start this rank's copies. wanted: [ranks, B] each slot's expert, or -1. Returns the number for all ranks."""
        copies, spans = self._holdings.copies_for(layer, wanted), []
        for holder, row, _, slot in copies[copies[:, TARGET] == self._rank].tolist():
            for tensor, home in zip(self._tensors_of(layer), self._addresses[holder, layer], strict=True):
                stride = tensor.stride(0) * tensor.element_size()
                target = tensor.data_ptr() + (self._holdings.rows.placed + slot) * stride
                spans.append((target, home + row * stride, row_bytes(tensor)))
        if spans:
            self._running[layer] = self._queue.submit(lambda: self._copy(spans))
        return len(copies)

    def join(self, layer: int) -> None:
        """Have all further work wait for a layer's copies. Call it before the layer's slots are read."""
        if wait := self._running.pop(layer, None):
            wait()

    def join_all(self) -> None:
        for layer in list(self._running):
            self.join(layer)

    def _copy(self, spans: list[tuple[int, int, int]]) -> None:
        for span in spans:
            self._pages.copy(*span)


# `--moonep-slot-memory shared` under `ahead`: fill each layer's slots while the layer before it runs.


class SharedSlots:
    """Fills the slots with what the holdings say, in each step that `begin` is called for.

    copies: those of the last such step, over all ranks.
    """

    def __init__(self, holdings: Holdings, copier: PeerCopier, layers: Sequence[int]) -> None:
        """Note the layers' order. layers: those that this rank has, in order."""
        self._holdings, self._copier, self._first = holdings, copier, layers[0]
        self._next, self.copies = dict(pairwise(layers)), 0

    def begin(self) -> None:
        self.copies = 0
        self._fill(self._first)

    def before_dispatch(self, layer: int) -> None:
        """Start on the next layer's slots. Their pages are free, since the layer before has been queued whole."""
        if layer in self._next:
            self._fill(self._next[layer])

    def _fill(self, layer: int) -> None:
        self.copies += self._copier.start(layer, LogicalIds(self._holdings.prefetched[layer]))
