"""`--moonep-slot-memory shared` under `ahead`: fill each layer's slots while the layer before it runs."""

from collections.abc import Sequence
from itertools import pairwise

from sglang_ep.balancing.holdings import Holdings
from sglang_ep.balancing.moonep.peer_copies import PeerCopier
from sglang_ep.balancing.rows import LogicalIds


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
