"""One MoE layer on two ranks, a core each: MoonEP beside plain dispatch, on skewed and on even routing.

    python -m benchmark.bench_layer

The layer has Granite's shape. Every step has fresh routes, and the two dispatchers take turns on each.
MoonEP starts with empty slots and the server's defaults, and its copies are in its time.
"Experts alone" times only the slower rank's kernels: what a dispatch that cost nothing would gain on this host.
"""

import argparse
import time

import numpy as np
import torch
import torch.distributed as dist

from devtools.ranks import run_ranks
from sglang_ep.layers.moe.costs import CPU_COSTS
from sglang_ep.layers.moe.dispatch import AllToAllDispatcher, Routes
from sglang_ep.layers.moe.host_transport import HostTransport
from sglang_ep.layers.moe.moonep.dispatcher import MoonEPDispatcher
from sglang_ep.layers.moe.moonep.slots import PrefetchSlots
from sglang_ep.layers.moe.runner import run_experts
from sglang_ep.layers.moe.warm_up import warm_up_dispatch
from sglang_ep.portable.cores import take_share
from sglang_ep.portable.memory import keep_freed_memory
from sglang_ep.settings import Settings

RANKS, EXPERTS, TOP_K, HIDDEN, WIDTH = 2, 32, 8, 1024, 512
HOMES = EXPERTS // RANKS


def draw_routes(rng: np.random.Generator, tokens: int, first_rank_share: float) -> np.ndarray:
    """[tokens, TOP_K] distinct experts. Within a rank all are equally likely, so that no one copy helps much."""
    on_first = rng.binomial(TOP_K, first_rank_share, tokens)[:, None]
    first, second = (rng.random((tokens, HOMES)).argsort()[:, :TOP_K] + HOMES * rank for rank in range(RANKS))
    return np.where(np.arange(TOP_K) < on_first, first, second).astype(np.int32)


def measure(share: float, tokens: int, steps: int, slots: int) -> dict:
    rank = dist.get_rank()
    take_share(rank, RANKS)
    keep_freed_memory()
    warm_up_dispatch(torch.bfloat16, moonep=True)
    torch.manual_seed(rank)
    rows = [(torch.randn(HOMES + slots, *shape) / 32).bfloat16() for shape in ((2 * WIDTH, HIDDEN), (HIDDEN, WIDTH))]
    transport = HostTransport(dist.group.WORLD)
    moonep = MoonEPDispatcher(
        transport,
        PrefetchSlots(transport, rows, slots),
        tolerance=Settings.moonep_tolerance,
        copy_cost=CPU_COSTS.copy,
        expert_cost=CPU_COSTS.read,
    )
    contenders = [
        ("plain", AllToAllDispatcher(transport), [tensor[:HOMES] for tensor in rows]),
        ("moonep", moonep, rows),
    ]

    rng = np.random.default_rng(rank)
    seconds = {"plain": [], "moonep": []}
    expert_seconds = {"plain": [], "moonep": []}
    for _ in range(steps):
        weights = rng.random((tokens, TOP_K), np.float32)
        routes = Routes(torch.randn(tokens, HIDDEN), draw_routes(rng, tokens, share), weights)
        outputs = []
        contenders.reverse()
        for name, dispatcher, tensors in contenders:
            dist.barrier()
            start = time.perf_counter()
            layout, combine = dispatcher.dispatch(routes, np.arange(EXPERTS))
            dispatched = time.perf_counter()
            computed = run_experts(layout, *tensors)
            expert_seconds[name].append(time.perf_counter() - dispatched)
            outputs.append(combine(computed))
            dist.barrier()
            seconds[name].append(time.perf_counter() - start)
        torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)
    totals = {name: np.array(times) for name, times in seconds.items()}
    return {"stats": moonep.stats, "experts": expert_seconds, **totals}


def speed_up(plain: np.ndarray, moonep: np.ndarray) -> str:
    """Total time over total time, with a 95% interval from resampling the steps."""
    picks = np.random.default_rng(0).integers(len(plain), size=(2000, len(plain)))
    low, high = np.percentile(plain[picks].sum(axis=1) / moonep[picks].sum(axis=1), [2.5, 97.5])
    return f"{plain.sum() / moonep.sum():.3f}x ({low:.3f} to {high:.3f})"


def slower_rank_seconds(results: list[dict], name: str) -> float:
    return np.max([result["experts"][name] for result in results], axis=0).sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=int, default=512, help="a step, on each rank")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--slots", type=int, nargs="+", default=[Settings.moonep_prefetch_slots, 6])
    args = parser.parse_args()

    for name, share, slot_counts in (("3/4 on one rank", 0.75, args.slots), ("even", 0.5, args.slots[-1:])):
        for slots in slot_counts:
            results = run_ranks(RANKS, measure, share, args.tokens, args.steps, slots)
            plain, moonep, stats = (results[0][key] for key in ("plain", "moonep", "stats"))
            experts_alone = slower_rank_seconds(results, "plain") / slower_rank_seconds(results, "moonep")
            print(
                f"{name}, {slots} slots: plain {plain.mean() * 1e3:.0f} ms, MoonEP {moonep.mean() * 1e3:.0f} ms; "
                f"speed-up {speed_up(plain, moonep)}, experts alone {experts_alone:.3f}x; "
                f"balancedness {stats.mean_load / stats.peak_as_routed:.3f} -> "
                f"{stats.mean_load / stats.peak_as_computed:.3f} with {stats.copies} copies"
            )


if __name__ == "__main__":
    main()
