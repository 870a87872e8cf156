"""The balancer's kernels on one GPU, beside SGLang's `static` and `dynamic` maps, written here in torch.

    python -m benchmark.bench_kernels

It needs only torch, Triton and Numba. The layer is DeepSeek-V3's, with 32 replicas. Every contender also counts the
routes, as EPLB needs. They are timed inside a CUDA graph, so their launches are not.
"""

import argparse
from collections.abc import Callable

import numpy as np
import torch
from triton.testing import do_bench_cudagraph

from sglang_ep import plan_placement
from sglang_ep.balancing.balancer import Balancer
from sglang_ep.balancing.holdings import Rows
from sglang_ep.kernels.balance import BalanceKernels, Source, Tokens
from sglang_ep.planning.cost.crossings import Links, unit_of
from sglang_ep.planning.cost.model import gpu_costs
from sglang_ep.planning.dispatch.joint_choice import crossing_price
from sglang_ep.planning.dispatch.plain import slots_of_experts, static_targets

EXPERTS, REDUNDANT, TOP_K, NODE_SIZE = 256, 32, 8, 8


def contenders(
    tokens: int, ranks: int, device: str, kernels: BalanceKernels | None = None
) -> tuple[np.ndarray, torch.Tensor, dict[str, Callable]]:
    """The placement, a batch's expert ids, and for each contender a function that gives their slots."""
    rng = np.random.default_rng(0)
    popularity = rng.lognormal(sigma=0.8, size=EXPERTS)
    (placement,) = plan_placement(popularity[None], ranks=ranks, redundant=REDUNDANT)
    chosen = np.argsort(rng.exponential(size=(tokens, EXPERTS)) / popularity)[:, :TOP_K]
    rows, source = Rows(ranks, len(placement) // ranks), Source(0, min(NODE_SIZE, ranks))
    nodes = ranks // source.node_size

    def ours(split: bool, crossing: float = 0, shared: int = 0) -> Callable:
        priced, links = source._replace(crossing=crossing_price(crossing), shared=shared), Links(unit_of(ranks, nodes))
        balancer = Balancer(placement[None], rows, priced, 0, torch.device(device), top_k=TOP_K, links=links)
        balancer._kernels = kernels or balancer._kernels
        balancer.before_step(tokens, 0)
        return lambda: balancer.rewrite(0, ids, Tokens(), prefill=split).rows

    ids, static, slots, replicas, counts = (
        torch.tensor(array, dtype=torch.int32, device=device)
        for array in (
            chosen,
            static_targets(placement, ranks, nodes)[0],
            slots_of_experts(placement, EXPERTS),
            np.bincount(placement),
            np.zeros_like(placement),
        )
    )

    def counted(placed: torch.Tensor) -> torch.Tensor:
        live = placed.flatten() >= 0
        counts.scatter_add_(0, (placed.flatten() * live).long(), live.int())
        return placed

    return (
        placement,
        ids,
        {
            "joint": ours(True, gpu_costs(nodes).crossing),
            "joint with Waterfill": ours(True, gpu_costs(nodes).crossing, 1),
            "split": ours(True),
            "table": ours(False),
            "static": lambda: counted(static[ids]),
            "dynamic": lambda: counted(slots[ids, torch.randint_like(ids, 2**16) % replicas[ids]]),
        },
    )


def timings(functions: dict[str, Callable], *ours: str) -> str:
    names = *ours, "static", "dynamic"
    return ", ".join(f"{name} {do_bench_cudagraph(functions[name]) * 1e3:.1f} us" for name in names)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=int, default=4096, help="in prefill, on each rank")
    parser.add_argument("--decode-tokens", type=int, default=128)
    parser.add_argument("--ranks", type=int, default=32)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")

    print(f"{torch.cuda.get_device_name()}. The goals on an H100 are 20 us in prefill, and 5 us for the table.")
    for tokens, ours in ((args.tokens, ("joint", "joint with Waterfill", "split")), (args.decode_tokens, ("table",))):
        *_, functions = contenders(tokens, args.ranks, "cuda")
        print(f"{tokens} tokens on {args.ranks} ranks: {timings(functions, *ours)}")


if __name__ == "__main__":
    main()
