"""Steps of an MoE layer on gloo ranks, and the same in one dense process. Ranks import this, so it is kept light."""

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.functional import silu

from sglang_ep.layers.moe.dispatch import AllToAllDispatcher, LocalDispatcher, Routes
from sglang_ep.layers.moe.host_transport import host_transport
from sglang_ep.layers.moe.moonep.dispatcher import MoonEPDispatcher
from sglang_ep.layers.moe.moonep.slots import PrefetchSlots
from sglang_ep.layers.moe.runner import run_experts
from sglang_ep.layers.moe.transport import Transport

EXPERTS, TOP_K, HIDDEN, WIDTH = 16, 2, 48, 20


def expert_weights(seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = ((EXPERTS, 2 * WIDTH, HIDDEN), (EXPERTS, HIDDEN, WIDTH))
    return [(torch.randn(shape, generator=generator) / 4).bfloat16() for shape in shapes]


def dense_moe(weights, hidden, experts, router_weights):
    """Every expert on every token. experts: [tokens, top_k] logical ids, -1 for a dead route."""
    gate_up, down = (tensor.double() for tensor in weights)
    gate, up = torch.einsum("th,ewh->tew", hidden.double(), gate_up).chunk(2, dim=-1)
    mix = ((experts[:, :, None] == np.arange(EXPERTS)) * router_weights[:, :, None]).sum(axis=1)
    return torch.einsum("tew,ehw,te->th", silu(gate) * up, down, torch.from_numpy(mix).double()).float()


def draw_routes(seed, tokens, placement, hot=(), dead=0.0):
    """Routes to placed slots, and the logical experts that they mean. Every token chooses the `hot` experts."""
    rng = np.random.default_rng(seed)
    scores = rng.random((tokens, EXPERTS))
    scores[:, list(hot)] += 1
    experts = np.argsort(-scores)[:, :TOP_K]
    slots = (rng.random((tokens, TOP_K, len(placement))) * (placement == experts[..., None])).argmax(axis=-1)
    padding = rng.random(tokens) < dead
    experts[padding] = slots[padding] = -1
    hidden = torch.from_numpy(rng.standard_normal((tokens, HIDDEN), np.float32))
    return Routes(hidden, slots.astype(np.int32), rng.random((tokens, TOP_K), np.float32)), experts


class Layer:
    """One rank's part of a layer. slots: None for plain dispatch."""

    def __init__(self, placement, slots=None, nodes=1, carrier=Transport, **options):
        self.transport = carrier(dist.group.WORLD)
        self.rank, self.ranks = self.transport.rank, self.transport.size
        self.homes = len(placement) // self.ranks
        # An unfilled slot is NaN, so that computing with one cannot go unnoticed.
        shapes = [(self.homes + (slots or 0), *tensor.shape[1:]) for tensor in expert_weights()]
        self.rows = [torch.full(shape, torch.nan, dtype=torch.bfloat16) for shape in shapes]
        self.load(expert_weights(), placement)
        if slots is None:
            self.dispatcher = AllToAllDispatcher(self.transport)
        else:
            prefetch = PrefetchSlots(self.transport, self.rows, slots, nodes)
            self.dispatcher = MoonEPDispatcher(self.transport, prefetch, **{"tolerance": 0, "copy_cost": 0} | options)

    def load(self, weights, placement):
        self.weights, self.placement = weights, placement
        for rows, tensor in zip(self.rows, weights, strict=True):
            rows[: self.homes] = tensor[placement.reshape(self.ranks, -1)[self.rank]]

    def step(self, seed, tokens, **routing):
        routes, experts = draw_routes((seed, self.rank), tokens, self.placement, **routing)
        layout, combine = self.dispatcher.dispatch(routes, self.placement)
        return {
            "actual": combine(run_experts(layout, *self.rows)),
            "expected": dense_moe(self.weights, routes.hidden, experts, routes.weights),
            "live": int((experts >= 0).sum()),
            "layout": layout,
        }


def placements(ranks):
    plain = np.arange(EXPERTS)
    replicated = np.random.default_rng(ranks).permutation(np.concatenate([plain, np.arange(ranks) % 3]))
    twins = np.concatenate([np.zeros(ranks, np.int64), plain])
    return {"plain": plain, "replicated": replicated, "twins on a rank": twins}


def hard_traffic(layer, shrink=1):
    rank, last = layer.rank, layer.ranks - 1
    return [
        layer.step(0, 40 // shrink),
        *(layer.step(hot, 64 // shrink, hot=(hot, hot + 1)) for hot in (0, 14, 4, 10, 0)),
        layer.step(1, 0),
        layer.step(2, 1 if rank == last else 0),
        layer.step(3, 200 // shrink if rank == 0 else 0, hot=(15,)),
        layer.step(4, 11 * rank, hot=(2,), dead=0.5),
        layer.step(5, 8, dead=1.0),
    ]


def summed_locally(placement):
    """No all-to-all: every rank has the same tokens, and their outputs are summed."""
    layer = Layer(placement)
    routes, experts = draw_routes(0, 9, placement, hot=(0,), dead=0.2)
    layout, combine = LocalDispatcher(layer.rank, layer.ranks).dispatch(routes, placement)
    actual = combine(run_experts(layout, *layer.rows))
    dist.all_reduce(actual)
    return {"actual": actual, "expected": dense_moe(layer.weights, routes.hidden, experts, routes.weights)}


def poisoned_slot():
    """Doubles the down projection in every prefetch row after it is filled, and takes one step with that."""
    layer = Layer(np.arange(EXPERTS), slots=1)
    slots = np.zeros((8 * layer.ranks if layer.rank == 0 else 0, 1), np.int32)
    routes = Routes(torch.ones(len(slots), HIDDEN), slots, np.ones(slots.shape, np.float32))
    layer.dispatcher.dispatch(routes, layer.placement)
    layer.rows[1][layer.homes :] *= 2
    layout, combine = layer.dispatcher.dispatch(routes, layer.placement)
    return {
        "actual": combine(run_experts(layout, *layer.rows)),
        "source": dense_moe(layer.weights, routes.hidden, slots, routes.weights),
        "layout": layout,
    }


def changes_under_the_slots(kind=Layer):
    layer = kind(np.arange(EXPERTS), slots=2)
    steps = {"before": layer.step(0, 64, hot=(0, 1))}
    copies = [layer.dispatcher.stats.copies]
    steps["again"] = layer.step(0, 64, hot=(0, 1))
    copies.append(layer.dispatcher.stats.copies)
    layer.load(layer.weights, layer.placement[::-1].copy())
    steps["after a rebalance"] = layer.step(1, 64, hot=(0, 1))
    layer.load(expert_weights(seed=1), layer.placement)
    if layer.rank == layer.ranks - 1:
        layer.dispatcher.weights_changed()
    steps["after a reload"] = layer.step(1, 64, hot=(0, 1))
    return {"steps": steps, "copies": copies}


def copies_by_step(hot_by_step):
    layer = Layer(np.arange(EXPERTS), slots=2, copy_cost=16 * dist.get_world_size())
    copies = []
    for hot in hot_by_step:
        layer.step(0, 8, hot=hot)
        copies.append(layer.dispatcher.stats.copies)
    return copies


def transposed_and_scaled():
    """Prefetch with a weight that is a transposed view, and a scale for each expert."""
    transport = Transport(dist.group.WORLD)
    weight, scale = torch.zeros(2, 3, 5).transpose(1, 2), torch.zeros(2)
    weight[0], scale[0] = torch.arange(15.0).view(5, 3) + transport.rank, transport.rank + 0.5
    resident = np.arange(transport.size)[:, None]
    PrefetchSlots(transport, [weight, scale], 1).fill(np.roll(resident, 1), resident)
    return weight[1], scale[1]


def run_all():
    ranks = dist.get_world_size()
    traffic = {}
    for name, placement in placements(ranks).items():
        for label, options in {
            "plain": {},
            "no slots": {"slots": 0},
            "one slot": {"slots": 1},
            "enough slots": {"slots": len(placement) // ranks},
            "costs and nodes": {"slots": 2, "nodes": 2, "copy_cost": 3, "expert_cost": 2, "tolerance": 0.1},
            "Unix sockets": {"slots": 1, "carrier": host_transport},
        }.items():
            layer = Layer(placement, **options)
            traffic[name, label] = {
                "steps": hard_traffic(layer),
                "stats": getattr(layer.dispatcher, "stats", None),
            }
    return {
        "traffic": traffic,
        "local": [summed_locally(placement) for placement in placements(ranks).values()],
        "poisoned": poisoned_slot(),
        "changes": changes_under_the_slots(),
        "lasting skew": copies_by_step([(0, 1)] * 12),
        "passing skew": copies_by_step([(0, 1), (14, 15)] * 6),
        "views": transposed_and_scaled(),
    }
