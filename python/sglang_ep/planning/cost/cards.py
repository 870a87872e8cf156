"""The GPUs that a launch can be checked for."""

from typing import NamedTuple


class Card(NamedTuple):
    """capability: CUDA's. memory_gb: in units of 10^9 bytes. timed_as: the nearest GPU that we have times for."""

    capability: tuple[int, int]
    processors: int
    memory_gb: float
    timed_as: str


CARDS = {
    "h100": Card((9, 0), 132, 85.5, "h100"),
    "h200": Card((9, 0), 132, 150.7, "h200"),
    "b200": Card((10, 0), 148, 192.2, "h200"),
    "gb200": Card((10, 0), 152, 198.6, "h200"),
    "b300": Card((10, 3), 148, 288.4, "h200"),
    "gb300": Card((10, 3), 152, 298.0, "h200"),
}
