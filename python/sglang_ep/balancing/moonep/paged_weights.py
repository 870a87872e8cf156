"""Keep the experts' tensors in pages that the node's other ranks can read, and that layers can share.

Under `--moonep-slot-memory shared`, all layers' prefetch slots are on two sets of pages, which layers take in turn.
"""

from collections.abc import Sequence
from weakref import WeakValueDictionary

import torch

from sglang_ep.balancing.rows import Rows
from sglang_ep.distributed.pages import Block, Mapping, Pages

# One set is filled while the layer before works with the other.
SETS = 2
# As torch's allocator aligns a tensor on a GPU.
_ALIGNMENT = 512


class PagedWeights:
    """Gives each layer one range of addresses for all its tensors. The range is freed when they have all gone."""

    def __init__(self, pages: Pages, rows: Rows, layers: Sequence[int], shares_slots: bool) -> None:
        """Start with no layer in pages. layers: in the order in which they run."""
        self.pages, self._rows, self._layers, self._shares_slots = pages, rows, list(layers), shares_slots
        self._mappings: WeakValueDictionary[int, Mapping] = WeakValueDictionary()
        self._slot_blocks: WeakValueDictionary[tuple[int, int, int], Block] = WeakValueDictionary()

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

    def locate(self, layer: int, tensor: torch.Tensor) -> tuple[Block, int] | None:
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

    def _own_block(self, nbytes: int) -> list[Block]:
        return [self.pages.create(nbytes, "experts")] if nbytes else []

    def _slot_block(self, layer: int, index: int, nbytes: int) -> Block:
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
