"""What things cost, in routes: in the time that one token takes through one expert."""

from typing import NamedTuple


class Costs(NamedTuple):
    """read: an expert's weights, from memory. copy: into a prefetch slot. move: to a new home, between steps."""

    read: int
    copy: float
    move: float


# On one host, with a core for each rank.
CPU_COSTS = Costs(read=3, copy=64, move=32)
# Estimates for DeepSeek-V3 in FP8 on an H100: a route takes 0.1 us, a read 15 us, and a copy over NVLink 100 us.
GPU_COSTS = Costs(read=150, copy=1000, move=1000)
