"""The audit: check, while serving, that each row has its expert's weights, and that routes reach their rows."""

import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from sglang_ep.balancing.collectives import HostCollectives, to_device, write_layers
from sglang_ep.balancing.holdings import Holdings, LogicalIds
from sglang_ep.balancing.observer import Observer
from sglang_ep.balancing.windows import PHASES
from sglang_ep.distributed.transport import in_memory_order
from sglang_ep.kernels.audit import CHECKED, WRONG, WrongRoute
from sglang_ep.kernels.choice import audit_kernels_for


class Audited(NamedTuple):
    """A rank's part of the experts, found apart from the tensors that are moved, so that one left out there shows.

    tensors_of: gives a layer's by name, each [rows, ...]. shared: the fused shared experts in their last rows.
    part: which piece of each expert they hold, where ranks divide an expert between them.
    """

    tensors_of: Callable[[int], Mapping[str, torch.Tensor]]
    shared: int = 0
    part: int = 0


class _Comparison(NamedTuple):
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
        self, audited: Audited, layers: Sequence[int], rank: int, device: torch.device, collectives: HostCollectives
    ) -> None:
        self._audited, self._layers, self._rank, self._device, self._collectives = (
            audited,
            layers,
            rank,
            device,
            collectives,
        )
        self._kernels = audit_kernels_for(device)
        self._tensors: dict[int, Mapping[str, torch.Tensor]] = {}
        self._expected: Future[dict[int, np.ndarray]] | None = None
        self._pending: list[_Comparison] = []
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
        self._expected = self._collectives.all_gather(joined, partial(self._by_expert, held, shapes))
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
        names, found = list(self._tensors[layer]), self._collectives.fetch(sums)
        self._pending.append(_Comparison(layer, rows, experts, names, found, self._expected, when))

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


# Check each expert that arrives in a row, and the rows of a sample of routes, against one map of who holds what.
#
# If every rank has the same map, its rows hold what the map says, and routes go where the map has their expert, then
# every token meets the experts that it chose. The checks run on the device, and the host reads them when they are done.


# Outside a graph, a layer's routes are checked in one of so many steps of each phase. A graph checks them in all.
ROUTE_PERIOD = 8
# The most steps between two sums over the ranks, of what they have checked and of their maps' hashes.
_REPORT_PERIOD = 32


class AuditError(RuntimeError):
    """A token has met another expert than it chose, or would. The server must stop."""


class Audit:
    """One rank's audit. Every rank calls its own round the same steps.

    every_step: check the routes and report in every step, and not in a sample.
    """

    def __init__(
        self,
        audited: Audited,
        holdings: Holdings,
        layers: Sequence[int],
        rank: int,
        device: torch.device,
        collectives: HostCollectives,
        *,
        shared: int,
        slots_in_step: bool,
    ) -> None:
        """Start with no checksums, until `weights_loaded` is called.

        shared: the shared experts that the balancer gives a rank. slots_in_step: a step fills the prefetch slots.
        """
        self._holdings, self._rank, self._device, self._collectives = holdings, rank, device, collectives
        self._shared, self._kernels = shared, audit_kernels_for(device)
        self._weights = WeightChecks(audited, layers, rank, device, collectives)
        # The rows that are checked between steps. The others are checked when their layer has filled them.
        self._between_steps = slice(holdings.rows.placed if slots_in_step else None)
        # The map as of the last step, and [layers, width] the experts that this rank's rows were checked for.
        self._held, self._checked_for = holdings.held.copy(), holdings.held[:, rank].copy()
        self._map = to_device(self._with_shared(self._held), device)
        self._layers_map = list(self._map)
        # By layer, a hash of every change to the map and of the step at which it was made.
        self._hashes = np.array([zlib.crc32(held.data) for held in self._held], np.int64)
        self._tally = torch.zeros(2, dtype=torch.int64, device=device)
        self._tally_on_host: Callable[[], np.ndarray | None] | None = None
        self._disagreement: str | None = None
        # Each phase's steps so far, and the number among them of the step that is running.
        self._turns = dict.fromkeys(PHASES, 0)
        self._turn: int | None = None
        self.every_step = False

    def weights_changed(self) -> None:
        self._weights.forget()

    def weights_loaded(self) -> None:
        """Take the weights as they are now for right, if each expert's replicas agree."""
        holdings, rows = self._holdings, self._holdings.rows
        self._weights.loaded(holdings.placements, rows.ranks, rows.width)
        self._checked_for[:, : rows.placed] = holdings.held[:, self._rank, : rows.placed]
        self._checked_for[:, rows.placed :] = -1
        for layer in range(len(holdings.held)):
            self._check_arrivals(layer, self._between_steps)

    def before_step(self, phase: str) -> None:
        """Take up the changes to the map, and check the experts that have arrived here, before the step uses them."""
        self._turn, self._turns[phase] = self._turns[phase], self._turns[phase] + 1
        held = self._holdings.held
        if np.array_equal(held, self._held):
            return
        layers = np.flatnonzero((held != self._held).any(axis=(1, 2)))
        self._held[layers] = held[layers]
        write_layers(self._map, layers, self._with_shared(held[layers]))
        for layer in layers.tolist():
            earlier = int(self._hashes[layer]) + sum(self._turns.values())
            self._hashes[layer] = zlib.crc32(held[layer].data, earlier % 2**32)
            self._check_arrivals(layer, self._between_steps)

    def slots_filled(self, layer: int, anew: bool) -> None:
        """Check the prefetch slots that a step has just filled. anew: all of them, and not only those that changed."""
        slots = slice(self._holdings.rows.placed, None)
        if anew:
            self._checked_for[layer, slots] = -1
        self._check_arrivals(layer, slots)

    def samples(self, layer: int) -> bool:
        """Say whether to check a layer's routes now. A graph does in every layer, as does the pass that warms it up."""
        if self.every_step or self._turn is None or (self._turn + layer) % ROUTE_PERIOD == 0:
            return True
        return self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def check_routes(
        self,
        layer: int,
        ids: torch.Tensor,
        rows: torch.Tensor,
        live: torch.Tensor | None = None,
        held: LogicalIds | None = None,
    ) -> None:
        """Check a batch's rows, as `AuditKernels.check_routes` takes them.

        held: [ranks, width] in place of the map, for a batch that has planned its own prefetch slots.
        """
        if len(ids):
            own = self._layers_map[layer]
            if held is not None:
                own = to_device(self._with_shared(held[None])[0], self._device)
                rows = rows + rows.clamp(min=0) // held.shape[1] * self._shared
            self._kernels.check_routes(ids, rows, live, own, self._tally, layer, self._holdings.experts)

    def after_step(self, observer: Observer, steps: int) -> None:
        """steps: those that the observer has seen."""
        self._turn = None
        # The first steps are reported sooner, so that `status` has figures for a server that has served little.
        if steps % _REPORT_PERIOD == 0 or steps.bit_count() == 1 or self.every_step:
            own = to_device(np.append(self._hashes, self._weights.checked), self._device)
            then = partial(self._summed, observer, self._hashes.copy())
            self._collectives.submit((own, self._tally[CHECKED]), then)

    def fault(self) -> str | None:
        """Describe a mismatch, if one has reached the host. It does not wait for those that the device still has."""
        self._tally_on_host = self._tally_on_host or self._collectives.fetch(self._tally)
        if (tally := self._tally_on_host()) is not None:
            self._tally_on_host = None
        wrong_route = tally is not None and tally[WRONG] and self._describe(WrongRoute.unpack(int(tally[WRONG])))
        return self._weights.fault() or wrong_route or self._disagreement

    def wait_for_fault(self) -> str | None:
        """Describe a mismatch in any check so far. It waits for the device, and so is for the start-up check."""
        self._collectives.afterwards(int).result()
        self._tally_on_host = None
        while not (fault := self.fault()) and (self._tally_on_host or self._weights.waiting):
            time.sleep(0.001)
        return fault

    def _check_arrivals(self, layer: int, among: slice) -> None:
        held, checked_for = self._holdings.held[layer, self._rank], self._checked_for[layer]
        rows = np.arange(len(held))[among][(held != checked_for)[among] & (held[among] >= 0)]
        checked_for[among] = held[among]
        self._weights.check(layer, rows, LogicalIds(held[rows]))

    def _with_shared(self, held: np.ndarray) -> np.ndarray:
        """held: [layers, ranks, width]. Returns int32 [layers, rows], with each rank's shared experts after its own."""
        shared = np.tile(self._holdings.experts + np.arange(self._shared), (*held.shape[:2], 1))
        return np.dstack((held, shared)).reshape(len(held), -1).astype(np.int32)

    def _summed(self, observer: Observer, own: np.ndarray, sums: np.ndarray, routes: np.ndarray) -> None:
        observer.audited(experts=int(sums[-1]), routes=int(routes))
        for layer in np.flatnonzero(sums[:-1] != own * self._collectives.ranks)[:1]:
            self._disagreement = f"in layer {layer}, the ranks do not agree on which expert is in which row"

    def _describe(self, route: WrongRoute) -> str:
        experts = self._holdings.experts
        wanted = f"expert {route.expert}" if route.expert < experts else "the shared expert"
        holder, row = divmod(route.row, self._holdings.rows.width + self._shared)
        found = "no expert" if route.found < 0 else "the shared expert"
        found = f"expert {route.found}" if 0 <= route.found < experts else found
        where = f"row {row} of rank {holder}, which holds {found}" if route.row >= 0 else "no row"
        return f"in layer {route.layer}, rank {self._rank} sent a route for {wanted} to {where}"
