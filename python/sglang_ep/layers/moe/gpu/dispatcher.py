"""MoonEP on a device. The host sees a batch's counts, and never its tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from sglang_ep.kernels.dispatch import kernels_for
from sglang_ep.layers.moe.gpu.carrier import Arrived, Carrier, Combine
from sglang_ep.layers.moe.gpu.collectives import Collectives, SideStream
from sglang_ep.layers.moe.ids import LogicalIds
from sglang_ep.layers.moe.moonep.planner import BatchPlanner, Planned
from sglang_ep.layers.moe.moonep.slots import PrefetchSlots


class DeviceDispatched(NamedTuple):
    """row_counts: [rows] the routes that have arrived for each physical row, known from the plan."""

    arrived: Arrived
    row_counts: np.ndarray
    combine: Combine


class DeviceDispatcher(BatchPlanner):
    def __init__(
        self,
        collectives: Collectives,
        carrier: Carrier,
        slots: PrefetchSlots,
        device: torch.device,
        *,
        tolerance: float,
        copy_cost: float,
    ) -> None:
        super().__init__(slots, tolerance=tolerance, copy_cost=copy_cost)
        self._collectives, self.carrier = collectives, carrier
        self._kernels, self._prefetch = kernels_for(device), SideStream(device)
        slots.beside = self._prefetch.fork

    def dispatch(
        self, hidden: torch.Tensor, slots: torch.Tensor, weights: torch.Tensor, placement: LogicalIds, expert_cost: int
    ) -> DeviceDispatched:
        """hidden: [tokens, hidden]; slots, weights: [tokens, top_k]. Every rank calls this, tokens or none."""
        rank, counted = self._collectives.rank, self._kernels.count_routes(slots, len(placement))
        report = torch.nn.functional.pad(counted.totals, (0, 1), value=int(self.stale))
        gathered = self._collectives.gather(report).cpu().numpy()
        if gathered[:, -2].any():
            raise ValueError("A route names an expert slot that the layer does not have")
        reports = np.delete(gathered, -2, axis=1)

        planned = self.plan(reports, placement, expert_cost)
        first_rows = _first_rows(planned)
        runs = _runs(reports[rank, :-1], placement, planned.plan.sent_by(rank), first_rows, planned.held.shape[1])
        addresses = self._kernels.assign_routes(counted, *upload(runs, hidden.device))
        arrived, combine = self.carrier.send(hidden, addresses, weights)
        self._prefetch.join()

        row_counts = np.zeros(planned.held.shape[1], np.int64)
        (computed,) = planned.plan.routes[:, rank].nonzero()
        row_counts[first_rows[computed, rank]] = planned.plan.routes[computed, rank]
        return DeviceDispatched(arrived, row_counts, combine)


def upload(arrays: Sequence[np.ndarray], device: torch.device) -> Sequence[torch.Tensor]:
    """As int32, in one copy."""
    joined = torch.from_numpy(np.concatenate(arrays, dtype=np.int32))
    return joined.to(device, non_blocking=True).split_with_sizes([len(array) for array in arrays])


def _first_rows(planned: Planned) -> np.ndarray:
    """[experts, ranks] the physical row that computes an expert on a rank that holds it."""
    (ranks, rows), experts = planned.held.shape, len(planned.plan.routes)
    # Empty slots, -1, land in the extra last row.
    first = np.full((experts + 1, ranks), rows)
    np.minimum.at(first, (planned.held, np.arange(ranks)[:, None]), np.arange(rows))
    return first[:-1]


def _runs(
    slot_counts: np.ndarray, placement: LogicalIds, share: np.ndarray, first_rows: np.ndarray, rows: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`assign_routes`' starts, ends and addresses, for routes lined up by expert.

    slot_counts: [P] and share: [experts, ranks], both this rank's own.
    """
    by_expert = np.argsort(placement, kind="stable")
    starts = np.empty_like(by_expert)
    starts[by_expert] = slot_counts[by_expert].cumsum() - slot_counts[by_expert]
    experts, ranks = share.nonzero()
    return starts, share[experts, ranks].cumsum(), ranks * rows + first_rows[experts, ranks]
