"""Steps of an MoE layer on gloo ranks, and the same in one dense process. Ranks import this, so it is kept light."""

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.functional import silu

from devtools.layer import CPU, RankLayer, reused_group
from sglang_ep.balancing.balancer import Balancer
from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.observer import Observer
from sglang_ep.balancing.rank import Rank, RankExperts
from sglang_ep.config import EpConfig, Plan
from sglang_ep.distributed.transport import Transport
from sglang_ep.kernels.balance import Source, Tokens
from sglang_ep.layers.moe.all_to_all import Routes
from sglang_ep.layers.moe.cpu_runner import RowLayout, run_experts
from sglang_ep.planning.cost.model import CPU_COSTS
from support.planners import finish_plans

EXPERTS, TOP_K, HIDDEN, WIDTH = 16, 2, 48, 20


def expert_weights(seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = ((EXPERTS, 2 * WIDTH, HIDDEN), (EXPERTS, HIDDEN, WIDTH))
    return [(torch.randn(shape, generator=generator) / 4).bfloat16() for shape in shapes]


def dense_moe(weights, routes):
    """Every expert on every token."""
    gate_up, down = (tensor.double() for tensor in weights)
    gate, up = torch.einsum("th,ewh->tew", routes.hidden.double(), gate_up).chunk(2, dim=-1)
    mix = ((routes.ids[:, :, None] == torch.arange(EXPERTS)) * routes.weights[:, :, None]).sum(dim=1)
    return torch.einsum("tew,ehw,te->th", silu(gate) * up, down, mix.double()).float()


def draw_routes(seed, tokens, hot=(), dead=0.0):
    """Every token chooses the `hot` experts. dead: the share of tokens that are padding."""
    rng = np.random.default_rng(seed)
    scores = rng.random((tokens, EXPERTS))
    scores[:, list(hot)] += 1
    experts = np.argsort(-scores)[:, :TOP_K].astype(np.int32)
    experts[rng.random(tokens) < dead] = -1
    parts = rng.standard_normal((tokens, HIDDEN), np.float32), experts, rng.random((tokens, TOP_K), np.float32)
    return Routes(*map(torch.from_numpy, parts))


class Layer(RankLayer):
    def __init__(self, placement, method="exact", **options):
        eager = {"tolerance": 0, "copy_cost": 0, "expert_cost": 0}
        super().__init__(Transport(dist.group.WORLD), method, placement, expert_weights(), **eager | options)

    def step(self, seed, tokens, **routing):
        routes = draw_routes((seed, self.rank), tokens, **routing)
        self.balancer.clear_counts()
        return {
            "actual": self(routes),
            "expected": dense_moe(self.weights, routes),
            "live": int((routes.ids >= 0).sum()),
            "hidden": self.arrived.hidden,
            "layout": self.layout,
            "counts": [part[0].clone() for part in self.balancer.step_counts()],
        }


def placements(ranks):
    plain = np.arange(EXPERTS)
    replicated = np.random.default_rng(ranks).permutation(np.concatenate([plain, np.arange(ranks) % 3]))
    twins = np.concatenate([np.zeros(ranks, np.int64), plain])
    return {"plain": plain, "replicated": replicated, "twins on a rank": twins}


def hard_traffic(layer):
    rank, last = layer.rank, layer.ranks - 1
    return [
        layer.step(0, 40),
        *(layer.step(hot, 64, hot=(hot, hot + 1)) for hot in (0, 14, 4, 10, 0)),
        layer.step(1, 0),
        layer.step(2, 1 if rank == last else 0),
        layer.step(3, 200 if rank == 0 else 0, hot=(15,)),
        layer.step(4, 11 * rank, hot=(2,), dead=0.5),
        layer.step(5, 8, dead=1.0),
    ]


def summed_locally(placement, split):
    """No all-to-all: every rank has the same tokens, and their outputs are summed."""
    layer, routes = Layer(placement), draw_routes(0, 9, hot=(0,), dead=0.2)
    balancer = Balancer(placement[None], layer.rows, Source(-1, layer.ranks), None, CPU)
    rows = balancer.rewrite(0, routes.ids, Tokens(), prefill=split).rows
    own = torch.where(rows // layer.rows.width == layer.rank, rows % layer.rows.width, -1)
    actual = run_experts(routes.hidden, RowLayout.group(own, routes.weights, layer.rows.width), *layer.tensors)
    dist.all_reduce(actual)
    return {"actual": actual, "expected": dense_moe(layer.weights, routes)}


def poisoned_slot():
    """Doubles the down projection in every prefetch row after it is filled, and takes one step with that."""
    layer = Layer(np.arange(EXPERTS), slots=1)
    ids = torch.zeros((8 * layer.ranks if layer.rank == 0 else 0, 1), dtype=torch.int32)
    routes = Routes(torch.ones(len(ids), HIDDEN), ids, torch.ones(ids.shape))
    layer(routes)
    layer.tensors[1][layer.rows.placed :] *= 2
    return {
        "actual": layer(routes),
        "source": dense_moe(layer.weights, routes),
        "layout": layer.layout,
        "held": layer.balancer.held[0, layer.rank],
    }


def changes_under_the_slots():
    layer = Layer(np.arange(EXPERTS), slots=2)
    steps = {"before": layer.step(0, 64, hot=(0, 1))}
    copies = [layer.observer.slots.copies]
    steps["again"] = layer.step(0, 64, hot=(0, 1))
    copies.append(layer.observer.slots.copies)
    layer.load(layer.weights, layer.placement[::-1].copy())
    steps["after a rebalance"] = layer.step(1, 64, hot=(0, 1))
    layer.update(expert_weights(seed=1))
    steps["after a reload"] = layer.step(1, 64, hot=(0, 1))
    return {"steps": steps, "copies": copies}


def copies_by_step(hot_by_step):
    layer = Layer(np.arange(EXPERTS), slots=2, copy_cost=16 * dist.get_world_size())
    copies = []
    for hot in hot_by_step:
        layer.step(0, 8, hot=hot)
        copies.append(layer.observer.slots.copies)
    return copies


def transposed_and_scaled(plan):
    """Prefetch with a weight that is a transposed view with gaps, and a scale for each expert."""
    transport = Transport(dist.group.WORLD)
    weight, scale = torch.zeros(2, 3, 8)[..., :5].transpose(1, 2), torch.zeros(2)
    weight[0], scale[0] = torch.arange(15.0).view(5, 3) + transport.rank, transport.rank + 0.5
    config = EpConfig(moonep_prefetch_slots=1, moonep_plan=plan, plan=Plan(balanced=True, moonep=True))
    experts = RankExperts(np.arange(transport.size)[None], [0], lambda _: [weight, scale], CPU)
    rank = Rank(Deployment(config, transport.size, 1, CPU_COSTS), experts, transport, reused_group, Observer())
    wanted = np.roll(rank.holdings.resident(0), 1)
    if rank.copier:
        rank.copier.start(0, wanted)
        rank.copier.join(0)
    else:
        rank.fill_slots({0: rank.holdings.copies_for(0, wanted)})
    dist.barrier()
    return weight[1].clone(), scale[1].clone()


def through_shared_slots():
    """In two nodes. The experts then change nodes, and the weights are replaced by wider ones."""
    layer, steps = Layer(np.arange(EXPERTS), "shared", slots=2, nodes=2), []
    for change in (
        lambda: None,
        lambda: layer.load(layer.weights, layer.placement[::-1].copy()),
        lambda: widen(layer),
    ):
        change()
        for _ in range(8):
            steps.append(layer.step(len(steps), 64, hot=(0, 1)))
            finish_plans(layer.parts)
    return {"steps": steps, "routes": layer.totals().prefetched_routes}


def widen(layer):
    layer.update([tensor.float() for tensor in expert_weights(seed=1)])
    layer.tensors[:] = [tensor.float() for tensor in layer.tensors]


def run_all():
    ranks = dist.get_world_size()
    traffic = {}
    for name, placement in placements(ranks).items():
        for label, options in {
            **{method: {"method": method} for method in ("plain", "balanced", "table")},
            "no slots": {"slots": 0},
            "one slot": {"slots": 1},
            "enough slots": {"slots": len(placement) // ranks},
            "costs and nodes": {"slots": 2, "nodes": 2, "copy_cost": 3, "expert_cost": 2, "tolerance": 0.1},
        }.items():
            layer = Layer(placement, **options)
            traffic[name, label] = {"steps": hard_traffic(layer), "totals": layer.totals()}
    return {
        "traffic": traffic,
        "local": [summed_locally(placement, split) for placement in placements(ranks).values() for split in (0, 1)],
        "poisoned": poisoned_slot(),
        "changes": changes_under_the_slots(),
        "lasting skew": copies_by_step([(0, 1)] * 12),
        "passing skew": copies_by_step([(0, 1), (14, 15)] * 6),
        "views": [transposed_and_scaled(plan) for plan in ("ahead", "exact")],
        "shared": through_shared_slots(),
    }
