"""The host's section under `--moonep-plan exact`: from a batch's counts to this rank's plan and its list of copies.

    python -m benchmark.bench_exact FOLDER

FOLDER is `bench_placement`'s. The GPU waits for this in every layer. Nothing is sent, and the plan stays on the host.
"""

import argparse
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from benchmark.loads import read_load
from sglang_ep import plan_placement
from sglang_ep.balancing.balancer import Balancer
from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.holdings import Rows
from sglang_ep.balancing.moonep.exact import ExactSlots
from sglang_ep.balancing.moonep.peer_slots import PeerCopier
from sglang_ep.config import EpConfig, Plan
from sglang_ep.kernels.balance import Source
from sglang_ep.planning.cost.model import gpu_costs

ROUTES, NODE_SIZE, CPU = 4096 * 8, 8, torch.device("cpu")


def traffic(folder: Path, ranks: int, redundant: int, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Homes that are fitted to one load, [layers, slots], and another's counts, [steps, layers, ranks, experts]."""
    first, second = (read_load(folder, f"prefill_in{length}") for length in (1024, 4096))
    shares = (second / second.sum(axis=1, keepdims=True))[:, None]
    counts = np.random.default_rng(0).multinomial(ROUTES, shares, (steps, len(first), ranks))
    return plan_placement(first, ranks=ranks, redundant=redundant), counts


def measure(homes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Seconds, [steps, layers]."""
    ranks, seconds = counts.shape[2], np.zeros(counts.shape[:2])
    rows = Rows(ranks, homes.shape[1] // ranks, EpConfig.moonep_prefetch_slots)
    balancer, tensors = Balancer(homes, rows, Source(0, NODE_SIZE), 0, CPU), [torch.zeros(rows.width, 1)] * 4
    addresses = dict.fromkeys(np.ndindex(ranks, len(homes)), (0,) * len(tensors))
    copier = PeerCopier(balancer, 0, lambda _: tensors, addresses, SimpleNamespace(copy=lambda *_: None), CPU)
    # At once, as a GPU's host does.
    copier._queue = SimpleNamespace(submit=lambda copy: copy())
    deployment = Deployment(
        EpConfig(moonep_plan="exact", plan=Plan(True, True)), ranks, ranks // NODE_SIZE, gpu_costs()
    )
    exact = ExactSlots(deployment, balancer, copier, SimpleNamespace(rank=0))
    for step, layer in np.ndindex(seconds.shape):
        reports, started = np.pad(counts[step, layer], ((0, 0), (1, 0))), time.perf_counter()
        exact.plan(layer, reports, 0, CPU)
        seconds[step, layer] = time.perf_counter() - started
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=24)
    args = parser.parse_args()
    for ranks in (8, 32):
        for redundant in (0, 32):
            # The first step loads the compiled code, and fills empty slots.
            times = measure(*traffic(args.folder, ranks, redundant, args.steps))[1:] * 1e6
            print(f"{ranks} ranks, {redundant} replicas: median {np.median(times):.0f} us, mean {times.mean():.0f} us")


if __name__ == "__main__":
    main()
