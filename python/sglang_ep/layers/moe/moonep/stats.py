"""Running totals of what MoonEP did. They cover the whole group, and are the same on every rank."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass
class MoonEPStats:
    """Sums over layer-steps. `mean_load / peak_as_routed` is the balancedness without MoonEP."""

    mean_load: float = 0.0
    peak_as_routed: int = 0
    peak_as_computed: int = 0
    copies: int = 0
    slot_hits: int = 0
    prefetched_routes: int = 0

    @classmethod
    def total(cls, layers: Iterable["MoonEPStats"]) -> "MoonEPStats":
        return cls(*(sum(column) for column in zip(*(vars(layer).values() for layer in layers), strict=True)))
