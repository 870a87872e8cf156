"""Find the experts of this node's ranks in this rank's own address space."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from sglang_ep.balancing.moonep.paged_weights import PagedWeights
from sglang_ep.balancing.mover import TensorsOf
from sglang_ep.config import LaunchError
from sglang_ep.distributed.pages import Block, Mapping
from sglang_ep.distributed.peers import connect_peers, exchange_blocks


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
        self._mappings: list[Mapping] = []

    def connect(self, device: torch.device) -> None:
        """Put this rank's experts in pages, and map the peers'. Every rank calls this, and waits for the others."""
        places, blocks = {}, dict[Block, int]()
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
