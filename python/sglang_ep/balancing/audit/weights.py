"""Check, by checksums that the device computes, that a row has the weights of the expert that the maps name."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from sglang_ep.balancing.ranks import RankSum
from sglang_ep.balancing.rows import LogicalIds
from sglang_ep.balancing.tables import to_device
from sglang_ep.distributed.transport import in_memory_order
from sglang_ep.kernels.choice import audit_kernels_for


class Audited(NamedTuple):
    """A rank's part of the experts, found apart from the tensors that are moved, so that one left out there shows.

    tensors_of: gives a layer's by name, each [rows, ...]. shared: the fused shared experts in their last rows.
    part: which piece of each expert they hold, where ranks divide an expert between them.
    """

    tensors_of: Callable[[int], Mapping[str, torch.Tensor]]
    shared: int = 0
    part: int = 0


class _Check(NamedTuple):
    """Some rows of one layer, whose checksums are on their way to the host.

    rows, experts: [n]. found: gives [tensors, n], or None until then. expected: by layer, [tensors, experts].
    """

    layer: int
    rows: np.ndarray
    experts: np.ndarray
    names: list[str]
    found: Callable[[], np.ndarray | None]
    expected: Future[dict[int, np.ndarray]]
    when: str


class WeightChecks:
    """Keeps each expert's checksums as it was loaded, and compares rows with them. No call waits for the device.

    checked: the rows that this rank has compared.
    """

    def __init__(
        self, audited: Audited, layers: Sequence[int], rank: int, device: torch.device, rank_sum: RankSum
    ) -> None:
        self._audited, self._layers, self._rank, self._device, self._rank_sum = audited, layers, rank, device, rank_sum
        self._kernels = audit_kernels_for(device)
        self._tensors: dict[int, Mapping[str, torch.Tensor]] = {}
        self._expected: Future[dict[int, np.ndarray]] | None = None
        self._pending: list[_Check] = []
        self.checked = 0

    @property
    def waiting(self) -> bool:
        return bool(self._pending)

    def forget(self) -> None:
        """Compare no row until `loaded` is called, since the weights are about to change."""
        self._tensors, self._expected = {}, None

    def loaded(self, placements: np.ndarray, ranks: int, width: int) -> None:
        """Take each expert's checksums from its first slot, and compare its replicas with them. Every rank calls this.

        placements: [layers, slots]. width: a rank's rows before its shared experts.
        """
        self._tensors = {layer: self._audited.tensors_of(layer) for layer in self._layers}
        shared, layers = np.arange(self._audited.shared), len(placements)
        # Each rank's shared experts are replicas of one another, and are numbered after the routed ones.
        shared_ids = np.tile(placements.max() + 1 + shared, (layers, ranks, 1))
        held = np.dstack((placements.reshape(layers, ranks, -1), shared_ids))
        rows = np.concatenate((np.arange(placements.shape[1] // ranks), width + shared))
        sums = {layer: self._checksums(layer, rows) for layer in self._layers}
        place = to_device(np.array([self._audited.part, self._rank], np.int64), self._device)
        joined = torch.cat([place, *(each.flatten() for each in sums.values())])
        shapes = {layer: tuple(each.shape) for layer, each in sums.items()}
        self._expected = self._rank_sum.all_gather(joined, partial(self._by_expert, held, shapes))
        for layer, each in sums.items():
            self._compare_later(layer, rows, held[layer, self._rank], each, "as loaded")

    def check(self, layer: int, rows: np.ndarray, experts: LogicalIds) -> None:
        """Compare some of this rank's rows, as the device has them now, with the experts that should have arrived."""
        if self._expected and layer in self._tensors and len(rows):
            self._compare_later(layer, rows, experts, self._checksums(layer, rows), "after a move or a copy")

    def fault(self) -> str | None:
        """Compare the checksums that have reached the host, and describe the first row that is wrong."""
        while self._pending and self._pending[0].expected.done() and (found := self._pending[0].found()) is not None:
            layer, rows, experts, names, _, expected, when = self._pending.pop(0)
            by_expert = expected.result()[layer]
            self.checked += len(rows)
            differs = found != by_expert[:, experts]
            for index in np.flatnonzero(differs.any(axis=0)):
                others = np.flatnonzero((by_expert == found[:, index, None]).all(axis=0))
                cause = f"These of its tensors differ: {', '.join(np.array(names)[differs[:, index]])}"
                is_shared = experts[index] >= by_expert.shape[1] - self._audited.shared
                wanted = "the shared expert" if is_shared else f"expert {experts[index]}"
                return (
                    f"in layer {layer}, row {rows[index]} of rank {self._rank} does not hold {wanted} "
                    f"{when}. {f'It holds expert {others[0]}' if len(others) else cause}"
                )
        return None

    def _checksums(self, layer: int, rows: np.ndarray) -> torch.Tensor:
        """Return int64 [tensors, rows] on the device."""
        tensors, on_device = self._tensors[layer].values(), to_device(rows.astype(np.int64), self._device)
        sums = on_device.new_zeros((len(tensors), len(rows)))
        for tensor, own in zip(tensors, sums, strict=True):
            self._kernels.add_checksums(as_words(tensor), on_device, own)
        return sums

    def _compare_later(self, layer: int, rows: np.ndarray, experts: np.ndarray, sums: torch.Tensor, when: str) -> None:
        assert self._expected
        names, found = list(self._tensors[layer]), self._rank_sum.fetch(sums)
        self._pending.append(_Check(layer, rows, experts, names, found, self._expected, when))

    def _by_expert(
        self, held: np.ndarray, shapes: dict[int, tuple[int, ...]], every: np.ndarray
    ) -> dict[int, np.ndarray]:
        """held: [layers, ranks, rows]. every: each rank's part, its number, and its checksums for all layers."""
        peers = every[every[:, 0] == self._audited.part]
        sums, expected = peers[np.unique(peers[:, 1], return_index=True)[1], 2:], {}
        for layer, (tensors, rows) in shapes.items():
            own, sums = np.hsplit(sums, [tensors * rows])
            by_row = own.reshape(-1, tensors, rows).swapaxes(0, 1).reshape(tensors, -1)
            expected[layer] = by_row[:, np.unique(held[layer], return_index=True)[1]]
        return expected


def as_words(tensor: torch.Tensor) -> torch.Tensor:
    """View each expert's part as int32 words, [rows, n]. That takes a copy only if the part has gaps or an odd size."""
    row = in_memory_order(tensor[0])
    ordered = tensor.as_strided((len(tensor), *row.shape), (tensor.stride(0), *row.stride()))
    if not row.is_contiguous():
        ordered = ordered.contiguous()
    raw = ordered.as_strided((len(tensor), row.numel()), (ordered.stride(0), 1)).view(torch.uint8)
    return raw.int() if raw.shape[1] % 4 or raw.stride(0) % 4 or raw.storage_offset() % 4 else raw.view(torch.int32)
