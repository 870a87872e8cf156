"""What the runtime and the layers call, whichever way the slots are planned."""

from sglang_ep.layers.moe.balancer import Balancer
from sglang_ep.layers.moe.moonep.copies import PrefetchTotals, SlotCopier


class MoonEP:
    """Every rank makes the same calls, tokens or none. Only `weights_changed` may reach the ranks a step apart.

    No copy runs between two steps, which is when experts move and weights are updated.
    prefill: whether the step that is running has any on any rank. None between steps.
    """

    def __init__(self, balancer: Balancer, copier: SlotCopier) -> None:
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
