"""An estimate of the time that an MoE layer takes: it waits for its slowest rank."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True)
class CostModel:
    """Times are in microseconds.

    route_us: computing one route. read_us: reading the weights of one expert that has any route.
    copy_us: one expert arriving on a rank. plan_us: gathering the counts and planning one batch.
    layer_us: what a layer costs however it is balanced, mostly the latency of dispatch and combine.
    """

    route_us: float
    read_us: float
    copy_us: float
    plan_us: float
    layer_us: float
    expert_mb: float
    top_k: int

    @property
    def expert_cost(self) -> float:
        """In routes, as the planners take it."""
        return self.read_us / self.route_us

    @property
    def copy_cost(self) -> float:
        """Likewise."""
        return self.copy_us / self.route_us

    def rank_time(self, routes: np.ndarray, active: np.ndarray) -> np.ndarray:
        return routes * self.route_us + active * self.read_us

    def layer_time(
        self, routes: np.ndarray, active: np.ndarray, copies: np.ndarray, planned: bool | np.ndarray
    ) -> np.ndarray:
        """routes, active, copies: [..., ranks] each rank's routes, experts with any, and arrivals. Returns [...]."""
        waiting = self.rank_time(routes, active).max(axis=-1) + copies.max(axis=-1) * self.copy_us
        return waiting + self.layer_us + planned * self.plan_us


# The H100's come from the experts' sizes, at 880 TFLOP/s, 2.9 TB/s of memory and 440 GB/s of NVLink. None is measured.
PRESETS = {
    "v3-h100": CostModel(route_us=0.1, read_us=15, copy_us=100, plan_us=100, layer_us=100, expert_mb=44, top_k=8),
    "v4-pro-h100": CostModel(route_us=0.15, read_us=12, copy_us=80, plan_us=100, layer_us=100, expert_mb=35, top_k=6),
    "v4-flash-h100": CostModel(
        route_us=0.057, read_us=4.6, copy_us=30, plan_us=100, layer_us=100, expert_mb=13.4, top_k=6
    ),
    # One core a rank, as `benchmark.bench_cost_model` fitted it.
    "granite-cpu": CostModel(route_us=39, read_us=0, copy_us=890, plan_us=360, layer_us=2250, expert_mb=3.1, top_k=8),
}


class Costs(NamedTuple):
    """A server's costs, in routes.

    read: an expert's weights, from memory. copy: into a prefetch slot. move: to a new home, between steps.
    """

    read: float
    copy: float
    move: float


# On one host, with a core for each rank.
CPU_COSTS = Costs(read=3, copy=64, move=32)
_V3 = PRESETS["v3-h100"]
GPU_COSTS = Costs(read=round(_V3.expert_cost), copy=round(_V3.copy_cost), move=round(_V3.copy_cost))
