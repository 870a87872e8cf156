"""An estimate of the time that an MoE layer takes: its experts, dispatch and combine. It waits for its slowest rank."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sglang_ep.planning.cost.crossings import even_crossings
from sglang_ep.planning.cost.measured import Measured
from sglang_ep.planning.cost.model_shape import MODELS, ModelShape
from sglang_ep.planning.cost.timings import GPUS, NODE_SIZE, POWERS, Experts, Timings

_V3 = MODELS["v3"]
# Not measured: in MB a microsecond, NVLink's 440 GB/s and 40 GB/s of a 400 Gb/s network card. And planning a batch.
_NVLINK, _NETWORK, _PLAN_US = 0.44, 0.04, 200
# Hopper multiplies any other precision in 16 bits. In the tables, such kernels take this much longer than FP8's.
_NOT_FP8 = 1.75
# Two-batch overlap is taken to leave this part of the travel unhidden, until a server has measured that.
_NOT_HIDDEN = 0.1
# SGLang's EPLB plans in Python while serving waits. Measured on a CPU core, with its `static` dispatch's map.
_PLAN_A_SLOT_US, _PLAN_A_SLOT_AND_RANK_US = 6, 0.5


@dataclass(frozen=True)
class CostModel:
    """For one model, phase and number of nodes. Times are in microseconds.

    route_us, read_us, fixed_us, token_us, least_us, power: the experts', as `timings.Experts` has them.
    layer_us: the latency of dispatch and combine. They also take the longer of rank_link_us for each route of the
    busiest rank, and node_link_us for each route of the mean rank in the busiest node.
    crossing_us: in prefill, what they take instead for each crossing on the busiest link, a rank, if those are known.
    copy_us: one expert arriving from the same node. move_us: from anywhere. plan_us: planning one batch on the host.
    slowness: as `Measured` has it.
    """

    route_us: float
    read_us: float
    copy_us: float
    plan_us: float
    layer_us: float
    expert_mb: float
    top_k: int
    move_us: float
    fixed_us: float = 0
    token_us: float = 0
    least_us: float = 0
    power: float = 1
    rank_link_us: float = 0
    node_link_us: float = 0
    nodes: int = 1
    crossing_us: float = 0
    slowness: tuple[float, ...] = ()

    @classmethod
    def of(cls, gpu: Timings, model: ModelShape, phase: str, nodes: int) -> "CostModel":
        """For a model other than DeepSeek-V3, the times are scaled by its sizes."""
        experts, link, width = gpu.experts[phase], gpu.link(phase, nodes), model.hidden / _V3.hidden
        arithmetic = width * model.width / _V3.width * (1 if model.precision == "fp8" else _NOT_FP8)
        rank_link, node_link, crossing = link.route_us * width, 0.0, 0.0
        if phase == "prefill":
            # A token crosses once to a rank, or to a node, so more routes a token share more of the way.
            sharing = width * math.sqrt(_V3.top_k / model.top_k)
            rank_link, node_link = gpu.link(phase, 1).route_us * sharing, link.route_us * sharing
            # The times were fitted to V3 with even routes, on nodes of eight.
            units = nodes if nodes > 1 else NODE_SIZE
            crossing = link.route_us * width * _V3.top_k / even_crossings(_V3.experts, _V3.top_k, units)
        return cls(
            route_us=experts.route_us * arithmetic,
            read_us=experts.read_us * model.expert_mb / _V3.expert_mb,
            copy_us=model.expert_mb / _NVLINK,
            plan_us=_PLAN_US,
            layer_us=link.fixed_us,
            expert_mb=model.expert_mb,
            top_k=model.top_k,
            move_us=model.expert_mb / (_NVLINK if nodes == 1 else _NETWORK),
            fixed_us=experts.fixed_us,
            token_us=experts.token_us * width,
            least_us=experts.least_us,
            power=POWERS[phase],
            rank_link_us=rank_link,
            node_link_us=node_link,
            nodes=nodes,
            crossing_us=crossing,
        )

    def in_routes(self, microseconds: float) -> float:
        """As the planners take a cost: the routes that would hold the busiest rank up as long."""
        return microseconds / (self.route_us + self.rank_link_us)

    def rank_time(self, routes: np.ndarray, active: np.ndarray) -> np.ndarray:
        """routes, active: [..., ranks] each rank's routes, and its experts that have any. Returns [..., ranks]."""
        experts = Experts(self.fixed_us, self.read_us, self.route_us, self.token_us, self.least_us)
        time = experts.time(routes, active, routes.sum(axis=-1, keepdims=True) / self.top_k, self.power)
        return time * self.slowness if self.slowness else time

    def link_time(self, routes: np.ndarray, crossings: float | None = None) -> np.ndarray:
        """routes: [..., ranks]. crossings: those on the busiest link, for each token of a rank. Returns [...]."""
        if crossings is not None and self.crossing_us:
            carried = routes.mean(axis=-1) / self.top_k * crossings * self.crossing_us
            # Between nodes, the tokens go on within each while the next ones arrive.
            return self.layer_us + np.maximum(carried, routes.mean(axis=-1) * self.rank_link_us * (self.nodes > 1))
        by_node = routes.reshape(*routes.shape[:-1], self.nodes, -1).mean(axis=-1)
        return self.layer_us + np.maximum(
            routes.max(axis=-1) * self.rank_link_us, by_node.max(axis=-1) * self.node_link_us
        )

    def layer_time(self, routes: np.ndarray, active: np.ndarray, crossings: float | None = None) -> np.ndarray:
        return self.rank_time(routes, active).max(axis=-1) + self.link_time(routes, crossings)

    def overlapped_time(
        self, routes: np.ndarray, active: np.ndarray, rest_us: float, crossings: float | None = None
    ) -> np.ndarray:
        """Under two-batch overlap at its best: each half's tokens travel while the other half is computed.

        rest_us: the layer's attention and all else, which hides travel too. No more than half the time is hidden.
        """
        experts, links = 2 * self.rank_time(routes / 2, active).max(axis=-1), 2 * self.link_time(routes / 2, crossings)
        return np.maximum(np.maximum(experts, links - rest_us), (experts + links) / 2)


def as_measured(prefill: CostModel, decode: CostModel, measured: Measured) -> tuple[CostModel, CostModel]:
    """Scale the experts', the links' and the moves' times to a server's. One that is unknown scales as the experts'."""
    by_phase = measured.prefill_route_us / prefill.route_us, measured.decode_route_us / decode.route_us
    either = by_phase[0] or by_phase[1] or 1
    # The CPU platform's links are only a latency, which does not follow the experts' speed.
    links = (measured.crossing * measured.route_us / prefill.crossing_us or either) if prefill.crossing_us else 1
    moves = measured.move * measured.route_us / prefill.move_us or either

    def scaled(model: CostModel, experts: float) -> CostModel:
        factors = dict.fromkeys(("route_us", "read_us", "fixed_us", "token_us", "least_us"), experts or either)
        factors |= dict.fromkeys(("layer_us", "rank_link_us", "node_link_us", "crossing_us"), links)
        factors |= dict.fromkeys(("copy_us", "move_us"), moves)
        times = {name: getattr(model, name) * factor for name, factor in factors.items()}
        return replace(model, **times, slowness=measured.slowness)

    return scaled(prefill, by_phase[0]), scaled(decode, by_phase[1])


# One core a rank, as `benchmark.bench_cost_model` fitted it.
GRANITE_ON_CPU = CostModel(
    route_us=39, read_us=0, copy_us=890, plan_us=360, layer_us=2250, expert_mb=3.1, top_k=8, move_us=890
)


def cpu_cost_model(model: ModelShape) -> CostModel:
    """Scale Granite's times by the size of an expert."""
    size = model.hidden * model.width / (MODELS["granite"].hidden * MODELS["granite"].width)
    scaled = {name: getattr(GRANITE_ON_CPU, name) * size for name in ("route_us", "copy_us", "move_us", "expert_mb")}
    return replace(GRANITE_ON_CPU, **scaled, top_k=model.top_k)


def sglang_stall_seconds(model: ModelShape, ranks: int, nodes: int, redundant: int) -> float:
    """Estimate how long serving stops for one rebalance of SGLang's EPLB on GPUs.

    It plans every layer from scratch on the host, so nearly all experts then change rank, one layer after another.
    The host's time for each copy is left out, so a real stall is likely to be longer.
    """
    slots, node_size = model.experts + redundant, ranks // nodes
    planning_us = slots * (_PLAN_A_SLOT_US + _PLAN_A_SLOT_AND_RANK_US * ranks)
    a_slot_us = model.expert_mb * ((node_size - 1) / _NVLINK + (ranks - node_size) / _NETWORK) / ranks
    return model.moe_layers * (planning_us + slots / ranks * a_slot_us) / 1e6


class Costs(NamedTuple):
    """What a server's planners weigh, in routes.

    read: an expert's weights, from memory, in decode. copy: into a prefetch slot, within a node.
    move: to a new home, over the slowest link that there is. far: how many times slower that is than one in a node.
    crossing: a token on the busiest link, a rank, in prefill. carrying: the part of a route's cost in decode that is
    the links'. slowness: as `rank_shares` takes it.
    """

    read: float
    copy: float
    move: float
    far: float = 1
    crossing: float = 0
    carrying: float = 0
    slowness: tuple[float, ...] = ()

    @classmethod
    def of(cls, prefill: CostModel, decode: CostModel) -> "Costs":
        weights = prefill.in_routes(prefill.copy_us), prefill.in_routes(prefill.move_us)
        read, copy, move = map(round, (decode.in_routes(decode.read_us), *weights))
        crossing, carrying = round(prefill.crossing_us / prefill.route_us, 1), decode.in_routes(decode.rank_link_us)
        return cls(read, copy, move, prefill.move_us / prefill.copy_us, crossing, round(carrying, 2), prefill.slowness)

    def under_overlap(self) -> "Costs":
        """Adjust an estimate for two-batch overlap. A measured price has what that hides taken off already."""
        return self._replace(crossing=round(self.crossing * _NOT_HIDDEN, 2))


def gpu_costs(nodes: int = 1, model: ModelShape = _V3) -> Costs:
    """Estimate a model's on H100s."""
    return Costs.of(*(CostModel.of(GPUS["h100"], model, phase, nodes) for phase in ("prefill", "decode")))


# On one host, with a core for each rank. A crossing has a GPU's price, so that the CPU platform tries what GPUs run.
CPU_COSTS = Costs(read=3, copy=64, move=32, crossing=gpu_costs().crossing)


# An estimate of how long a server takes to plan, so that a replay lags as the server would.


# Seconds for the slowest layer, somewhat above what `benchmark.bench_controller` measures on V3 with 2 slots: the
# slots' times the ranks squared, and the table's times the ranks. A placement's are few beside its interval.
_SLOTS, _TABLE = 20e-6, 110e-6
# For each rank that a plan passes through on its way round. Not measured.
_EXCHANGE = 100e-6


def planning_seconds(job: str, layers: int, ranks: int) -> float:
    """Estimate the time from a window's sum until every rank has the plan. job: `slots`, `table` or `placement`."""
    a_layer = {"slots": _SLOTS * ranks**2, "table": _TABLE * ranks}.get(job, 0.0)
    return -(-layers // ranks) * a_layer + _EXCHANGE * ranks
