"""The costs that a server had measured when its load was recorded."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from sglang_ep.formats.arrays import as_array

# The order of `RecordedCosts.figures`.
FIGURES = ("prefill_route_us", "decode_route_us", "crossing", "move")
KEYS = ("measured_costs", "measured_slowness", "measured_nodes")
_LARGEST = 2**30


class RecordedCosts(NamedTuple):
    """figures: [4], 0 for one that was not sure. slowness: [ranks]. nodes: those that the ranks spanned."""

    figures: np.ndarray
    slowness: np.ndarray
    nodes: int

    def arrays(self) -> dict[str, np.ndarray]:
        return dict(zip(KEYS, (self.figures, self.slowness, np.array([self.nodes])), strict=True))

    @classmethod
    def read(cls, content: Mapping[str, object]) -> "RecordedCosts | None":
        if not (present := [key for key in KEYS if key in content]):
            return None
        if missing := [key for key in KEYS if key not in content]:
            raise ValueError(f"it has `{present[0]}`, but no `{missing[0]}`")
        figures, slowness, nodes = (as_array(content[key], f"`{key}`").astype(np.float64) for key in KEYS)
        if figures.shape != (len(FIGURES),) or not ((figures == 0) | ((figures > 1e-6) & (figures < _LARGEST))).all():
            raise ValueError(f"`{KEYS[0]}` must have {len(FIGURES)} finite numbers of 0 or more")
        if slowness.ndim != 1 or not slowness.size or not ((slowness > 0) & (slowness < _LARGEST)).all():
            raise ValueError(f"`{KEYS[1]}` must have a finite number above 0 for each rank")
        if nodes.size != 1 or nodes.item() not in range(1, len(slowness) + 1) or len(slowness) % nodes.item():
            raise ValueError(f"`{KEYS[2]}` must be one number that divides the {len(slowness)} ranks")
        return cls(figures, slowness, int(nodes.item()))
