"""One MoE layer on two ranks, a core each: `balanced` and `moonep` beside plain dispatch, on skewed and even routes.

    python -m benchmark.bench_layer

The layer has Granite's shape. Every step has fresh routes, and the two contenders take turns on each. Plain dispatch
is SGLang's `static` map on the same placement, with no counting. `balanced` has 4 replicas, two of each rank's experts.
MoonEP has none, and starts with empty slots and the server's defaults; its copies are in its time. So are, under
`ahead`, a step's counting and planning, which Granite's 24 layers share. Here 512 / tokens do, or `--layers` if that is
fewer.
"Experts alone" times only the slower rank's kernels: what a dispatch that cost nothing would gain on this host.
"""

import argparse
import time

import numpy as np
import torch
import torch.distributed as dist

from devtools.layer import RankLayer
from devtools.ranks import run_ranks
from sglang_ep.config import EpConfig
from sglang_ep.cpu.cores import take_share
from sglang_ep.cpu.memory import keep_freed_memory
from sglang_ep.distributed.transport import Transport
from sglang_ep.layers.moe.all_to_all import Routes
from sglang_ep.planning.loads import balancedness
from sglang_ep.planning.slots import warm_up_slots
from sglang_ep.planning.transfers import warm_up_transfers

RANKS, EXPERTS, TOP_K, HIDDEN, WIDTH = 2, 32, 8, 1024, 512
HOMES = EXPERTS // RANKS
IN_ORDER = np.arange(EXPERTS)
REPLICATED = np.array([*range(HOMES), HOMES, HOMES + 1, *range(HOMES, EXPERTS), 0, 1])


def draw_routes(rng: np.random.Generator, tokens: int, first_rank_share: float) -> Routes:
    """A token's experts are distinct. Within a rank all are equally likely, so that no one copy helps much."""
    on_first = rng.binomial(TOP_K, first_rank_share, tokens)[:, None]
    first, second = (rng.random((tokens, HOMES)).argsort()[:, :TOP_K] + HOMES * rank for rank in range(RANKS))
    experts = np.where(np.arange(TOP_K) < on_first, first, second).astype(np.int32)
    return Routes(torch.randn(tokens, HIDDEN), torch.from_numpy(experts), torch.rand(tokens, TOP_K))


def prepare_rank() -> tuple[Transport, list[torch.Tensor]]:
    """Returns the transport, and every expert's weights."""
    take_share(dist.get_rank(), RANKS)
    keep_freed_memory()
    torch.manual_seed(0)
    weights = [(torch.randn(EXPERTS, *shape) / 32).bfloat16() for shape in ((2 * WIDTH, HIDDEN), (HIDDEN, WIDTH))]
    return Transport(dist.group.WORLD), weights


def measure(method: str, share: float, tokens: int, steps: int, slots: int, sharing: int) -> tuple[np.ndarray, int]:
    """[2, steps, 3] for plain dispatch and the method: this rank's seconds, its experts', its routes; and copies."""
    (transport, weights), rng = prepare_rank(), np.random.default_rng(dist.get_rank())
    placement = IN_ORDER if slots else REPLICATED
    for warm_up in (warm_up_slots, warm_up_transfers):
        warm_up()
    RankLayer(transport, method, placement, weights, slots=slots)(draw_routes(rng, tokens, share))
    dist.barrier()
    layers = [
        RankLayer(transport, "plain", placement, weights),
        RankLayer(transport, method, placement, weights, slots=slots, layers=sharing),
    ]
    results = np.zeros((2, steps, 3))
    for step in range(steps):
        routes, outputs = draw_routes(rng, tokens, share), []
        for index in (step % 2, 1 - step % 2):
            dist.barrier()
            start = time.perf_counter()
            outputs.append(layers[index](routes))
            results[index, step] = (
                time.perf_counter() - start,
                layers[index].expert_seconds,
                len(layers[index].layout[0]),
            )
        torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)
    return results, layers[1].observer.slots.copies


def speed_up(plain: np.ndarray, ours: np.ndarray) -> str:
    """Total time over total time, with a 95% interval from resampling the steps."""
    picks = np.random.default_rng(0).integers(len(plain), size=(2000, len(plain)))
    low, high = np.percentile(plain[picks].sum(axis=1) / ours[picks].sum(axis=1), [2.5, 97.5])
    return f"{plain.sum() / ours.sum():.3f}x ({low:.3f} to {high:.3f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[8, 64, 512], help="a step, on each rank")
    parser.add_argument("--seconds", type=float, default=20, help="about how long each row runs")
    parser.add_argument("--slots", type=int, nargs="+", default=[EpConfig.moonep_prefetch_slots, 6])
    parser.add_argument("--methods", nargs="+", default=["balanced", "ahead", "exact"])
    parser.add_argument("--shares", type=float, nargs="+", choices=[0.5, 0.75], default=[0.5, 0.75])
    parser.add_argument("--layers", type=int, default=24)
    args = parser.parse_args()

    rows = []
    for method in args.methods:
        choices = [0] if method == "balanced" else args.slots
        rows += [(method, 0.5, tokens, choices[0]) for tokens in args.tokens]
        rows += [(method, 0.75, args.tokens[-1], slots) for slots in choices]
    for method, share, tokens, slots in (row for row in rows if row[1] in args.shares):
        steps, sharing = round(args.seconds / (0.02 + 0.0007 * tokens)), min(max(512 // tokens, 1), args.layers)
        ranks, copies = zip(*run_ranks(RANKS, measure, method, share, tokens, steps, slots, sharing), strict=True)
        seconds, experts, routes = np.stack(ranks, axis=-1).transpose(2, 0, 1, 3)
        (plain, ours), alone = seconds.max(axis=-1), experts.max(axis=-1).sum(axis=1)
        print(
            f"{method}, {slots} slots, {share:.0%} on one rank, {steps} steps of {tokens} tokens: "
            f"plain {plain.mean() * 1e3:.1f} ms; speed-up {speed_up(plain, ours)}, "
            f"experts alone {alone[0] / alone[1]:.3f}x; "
            f"balancedness {balancedness(routes[0]):.3f} -> {balancedness(routes[1]):.3f} with {copies[0]} copies",
            flush=True,
        )


if __name__ == "__main__":
    main()
