"""What the runtime and the layers call, whichever way the slots are planned."""

from dataclasses import dataclass
from typing import Protocol

from sglang_ep.layers.moe.holdings import Holdings
from sglang_ep.layers.moe.rows import LogicalIds


@dataclass
class PrefetchTotals:
    """Since the start, over all layers and ranks. They are the same on every rank."""

    copies: int = 0
    slot_hits: int = 0
    prefetched_routes: int = 0


class Copier(Protocol):
    """Every rank makes the same calls."""

    def start(self, layer: int, wanted: LogicalIds) -> int:
        """wanted: [ranks, B] the expert to copy into each slot, -1 to leave it as it is. Returns the copies."""

    def join(self, layer: int) -> None:
        """Call this before the layer's slots are read, or its experts are written."""

    def join_all(self) -> None:
        """For every layer."""


class MoonEP:
    """Every rank makes the same calls, tokens or none. Only `weights_changed` may reach the ranks a step apart.

    No copy runs between two steps, which is when experts move and weights are updated.
    prefill: whether the step that is running has any on any rank. None between steps.
    """

    def __init__(self, balancer: Holdings, copier: Copier) -> None:
        self.balancer, self.copier, self.totals = balancer, copier, PrefetchTotals()
        self.prefill: bool | None = None

    def before_step(self, prefill: bool) -> None:
        self.prefill = prefill

    def before_dispatch(self, layer: int) -> None:
        """The layer before has been queued whole."""

    def before_experts(self, layer: int) -> None:
        """The layer's tokens have been sent."""

    def after_step(self) -> None:
        self.copier.join_all()
        self.prefill = None

    def weights_changed(self) -> None:
        """Every copy of an expert is about to be out of date."""
