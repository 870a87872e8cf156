"""`--moonep-slot-memory shared`: put all layers' prefetch slots on two sets of pages, which layers take in turn."""

from collections.abc import Iterable, Sequence

import torch

from sglang_ep.layers.moe.moonep.pages import Pages
from sglang_ep.layers.moe.rows import Rows

# One set is filled while the layer before works with the other.
SETS = 2


def share_slots(layers: Iterable[Sequence[torch.Tensor]], rows: Rows, pages: Pages) -> int:
    """Move the tensors, with all their views, to such memory. Their slots' contents are lost. Returns the bytes saved.

    layers: each one's per-expert tensors, [rows, ...], in the order in which they run. Only whole pages are shared,
    so a small tensor, such as a scale, stays as it is.
    """
    shared: dict[tuple[int, int, int], object] = {}
    saved = 0
    for number, tensors in enumerate(layers):
        for index, tensor in enumerate(tensors):
            storage, row = tensor.untyped_storage(), tensor[0].nbytes
            first = tensor.data_ptr() - storage.data_ptr() + rows.placed * row
            start, end = _round_up(first, pages.size), (first + rows.prefetch * row) // pages.size * pages.size
            if end <= start or tensor.stride(0) != tensor[0].numel():
                continue
            key = number % SETS, index, end - start
            if key in shared:
                saved += end - start
            else:
                shared[key] = pages.create(end - start)
            moved = pages.allocate(_round_up(storage.nbytes(), pages.size), shared[key], start, end)
            _move(storage, moved)
        # After each layer, so that the weights are never held twice.
        pages.release_freed()
    return saved


def _move(storage: torch.UntypedStorage, target: torch.Tensor) -> None:
    """Runners keep views of their weights, so it is the storage that changes its address, and not a tensor."""
    moved = target.untyped_storage()[: storage.nbytes()]
    moved.copy_(storage)
    storage._swap_data_ptr_(moved)  # type: ignore[attr-defined]


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
