"""`moe_cases` on the GPU's dispatcher, kernels and row groups, with block-FP8 experts. It needs no SGLang."""

import numpy as np
import torch
import torch.distributed as dist

from sglang_ep.kernels.dispatch import kernels_for
from sglang_ep.layers.moe.gpu.carrier import TorchCarrier
from sglang_ep.layers.moe.gpu.collectives import Collectives
from sglang_ep.layers.moe.gpu.dispatcher import DeviceDispatcher
from sglang_ep.layers.moe.gpu.row_groups import group_rows
from sglang_ep.layers.moe.moonep.slots import PrefetchSlots
from support import moe_cases

BLOCK, ALIGNMENT = 4, 8


def quantise(tensor, rows=1):
    """In blocks of `rows` by BLOCK, each with its own scale."""
    blocks = tensor.float().unflatten(-1, (-1, BLOCK)).unflatten(-3, (len(tensor) if rows == 1 else -1, rows))
    scales = blocks.abs().amax(dim=(-3, -1), keepdim=True) / 448
    return (blocks / scales).view(tensor.shape).to(torch.float8_e4m3fn), scales[..., 0, :, 0]


def dequantise(values, scales, rows=1):
    return values.float() * scales.repeat_interleave(rows, dim=-2).repeat_interleave(BLOCK, dim=-1)


class DeviceLayer:
    def __init__(self, placement, slots, nodes=1, expert_cost=0, device="cpu", **options):
        self.device, self.expert_cost = torch.device(device), expert_cost
        collectives = Collectives(dist.group.WORLD)
        self.rank, self.ranks, self.homes = collectives.rank, collectives.size, len(placement) // collectives.size
        # An unfilled slot is NaN, so that computing with one, or with its scales, cannot go unnoticed.
        self.rows = [
            torch.full((self.homes + slots, *part.shape[1:]), torch.nan, device=device).to(part.dtype)
            for tensor in moe_cases.expert_weights()
            for part in quantise(tensor, BLOCK)
        ]
        self.load(moe_cases.expert_weights(), placement)
        self.dispatcher = DeviceDispatcher(
            collectives,
            TorchCarrier(collectives, self.homes + slots, quantise),
            PrefetchSlots(collectives, self.rows, slots, nodes),
            self.device,
            **{"tolerance": 0, "copy_cost": 0} | options,
        )

    def load(self, weights, placement):
        self.weights, self.placement = weights, placement
        sizes = torch.linspace(0.5, 2, moe_cases.EXPERTS)[:, None, None]
        stored = [quantise(tensor * sizes, BLOCK) for tensor in weights]
        self.dequantised = [dequantise(*pair, BLOCK) for pair in stored]
        for rows, part in zip(self.rows, (part for pair in stored for part in pair), strict=True):
            rows[: self.homes] = part.float()[placement.reshape(self.ranks, -1)[self.rank]]

    def step(self, seed, tokens, **routing):
        routes, experts = moe_cases.draw_routes((seed, self.rank), tokens, self.placement, **routing)
        inputs = (torch.as_tensor(part, device=self.device) for part in routes)
        arrived, row_counts, combine = self.dispatcher.dispatch(*inputs, self.placement, self.expert_cost)
        hidden, scales, row_of, places = group_rows(arrived, row_counts, ALIGNMENT)
        gate_up, down = (dequantise(*self.rows[at : at + 2], BLOCK)[row_of] for at in (0, 2))
        gate, up = torch.einsum("th,twh->tw", dequantise(hidden, scales), gate_up).chunk(2, dim=1)
        outputs = torch.einsum("tw,thw->th", torch.nn.functional.silu(gate) * up, down)
        sent = dequantise(*quantise(routes.hidden))
        return {
            "actual": combine(kernels_for(self.device).weighted_sum(outputs, places, arrived.weights)).cpu(),
            "expected": moe_cases.dense_moe(self.dequantised, sent, experts, routes.weights),
            "live": int((experts >= 0).sum()),
            "planned": row_counts,
            "arrived": arrived.rows.cpu().numpy(),
        }


def out_of_range(device):
    layer = DeviceLayer(np.arange(moe_cases.EXPERTS), slots=1, device=device)
    slots = torch.tensor([[0, moe_cases.EXPERTS if layer.rank == 0 else 1]], device=device)
    try:
        layer.dispatcher.dispatch(torch.ones(1, 4, device=device), slots, slots.float(), layer.placement, 0)
    except ValueError as error:
        return str(error)


def run_all(device="cpu", brief=False):
    """brief: one case, for the interpreter, which takes milliseconds for each token."""
    ranks = dist.get_world_size()
    cases = {
        (name, label): (placement, options)
        for name, placement in moe_cases.placements(ranks).items()
        for label, options in {
            "no slots": {"slots": 0},
            "one slot": {"slots": 1},
            "enough slots": {"slots": len(placement) // ranks},
            "costs and nodes": {"slots": 2, "nodes": 2, "copy_cost": 3, "expert_cost": 2, "tolerance": 0.1},
        }.items()
        if not brief or (name, label) == ("replicated", "one slot")
    }
    results = {}
    for case, (placement, options) in cases.items():
        layer = DeviceLayer(placement, device=device, **options)
        results[case] = moe_cases.hard_traffic(layer, 4 if brief else 1)
    changes = moe_cases.changes_under_the_slots(lambda *args, **options: DeviceLayer(*args, device=device, **options))
    return {
        "traffic": results | {"changes": list(changes["steps"].values())},
        "copies": changes["copies"],
        "kernels": kernels_for(torch.device(device)).__name__,
        "out of range": out_of_range(device),
    }


def check(world):
    """world: each rank's result of `run_all`."""
    for case in world[0]["traffic"]:
        for steps in zip(*(rank["traffic"][case] for rank in world), strict=True):
            for step in steps:
                torch.testing.assert_close(step["actual"], step["expected"], atol=1e-3, rtol=1e-4)
                rows = step["arrived"]
                assert np.array_equal(np.bincount(rows[rows >= 0], minlength=len(step["planned"])), step["planned"])
                assert (rows >= 0).any(axis=1).all(), "a token crossed to a rank that has none of its routes"
            loads = [step["planned"].sum() for step in steps]
            assert sum(loads) == sum(step["live"] for step in steps)
            if "enough slots" in case:
                assert max(loads) == -(-sum(loads) // len(world))
    first, second = world[0]["copies"]
    assert first == second > 0
    assert all("does not have" in rank["out of range"] for rank in world)
