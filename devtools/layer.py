"""One rank's part of an MoE layer, from the server's own parts but with no SGLang: for tests and benchmarks."""

import time

import numpy as np
import torch

from sglang_ep.config import EpConfig
from sglang_ep.kernels.balance import Source, Tokens
from sglang_ep.layers.moe import all_to_all
from sglang_ep.layers.moe.all_to_all import Routes
from sglang_ep.layers.moe.balancer import Balancer
from sglang_ep.layers.moe.cpu_runner import RowLayout, run_experts
from sglang_ep.layers.moe.moonep.exact import ExactPlanner
from sglang_ep.layers.moe.rows import Rows
from sglang_ep.layers.moe.transport import Transport
from sglang_ep.planning.cost_model import CPU_COSTS
from sglang_ep.planning.plain_dispatch import static_targets

CPU = torch.device("cpu")


class RankLayer:
    """method: `plain` (SGLang's `static` map), `balanced`, `table` or `moonep`. The options are MoonEP's.

    After a step, `arrived` and `layout` are what this rank computed, and `expert_seconds` how long that took.
    """

    def __init__(
        self,
        transport: Transport,
        method: str,
        placement: np.ndarray,
        weights: list[torch.Tensor],
        *,
        slots: int = 0,
        nodes: int = 1,
        tolerance: float = EpConfig.moonep_tolerance,
        copy_cost: float = CPU_COSTS.copy,
        expert_cost: float = CPU_COSTS.read,
    ) -> None:
        """weights: every expert's gate and up projections, and its down projection, each [experts, ...]."""
        self.transport, self.method, self._nodes, self._expert_cost = transport, method, nodes, expert_cost
        self.rank, self.ranks = transport.rank, transport.size
        self.rows = Rows(self.ranks, len(placement) // self.ranks, slots)
        # An unfilled slot is NaN, so that computing with one cannot go unnoticed.
        self.tensors = [tensor.new_full((self.rows.width, *tensor.shape[1:]), torch.nan) for tensor in weights]
        self.balancer = Balancer(placement[None], self.rows, Source(self.rank, self.ranks // nodes), self.rank, CPU)
        self.moonep = ExactPlanner(
            self.balancer, transport, lambda _: self.tensors, CPU, tolerance=tolerance, copy_cost=copy_cost
        )
        self.load(weights, placement)

    def load(self, weights: list[torch.Tensor], placement: np.ndarray) -> None:
        self.weights, self.placement = weights, placement
        for own, tensor in zip(self.tensors, weights, strict=True):
            own[: self.rows.placed] = tensor[placement.reshape(self.ranks, -1)[self.rank]]
        self.balancer.place(np.array([0]), placement[None])
        static = self.rows.of_slots(static_targets(placement, self.ranks, self._nodes)[self.rank])
        self._static = torch.from_numpy(np.append(static, -1)).int()

    def __call__(self, routes: Routes) -> torch.Tensor:
        """routes: with logical experts."""
        if self.method == "plain":
            ids = self._static[routes.ids]
        else:
            ids = self.balancer.rewrite(0, routes.ids, Tokens(), split=self.method == "balanced")
        if self.method == "moonep":
            ids = self.moonep.redirect(0, ids, self._expert_cost)
        self.arrived, handle = all_to_all.dispatch(self.transport, routes._replace(ids=ids), self.rows.width)
        started = time.perf_counter()
        self.layout = RowLayout.group(self.arrived.ids, self.arrived.weights, self.rows.width)
        results = run_experts(self.arrived.hidden, self.layout, *self.tensors)
        self.expert_seconds = time.perf_counter() - started
        return all_to_all.combine(self.transport, results, handle)
