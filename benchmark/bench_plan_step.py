"""Copies and balance of `plan_step` beside MoonEP's rule, on recorded per-token routes.

    python -m benchmark.bench_plan_step FOLDER

FOLDER holds one `.npz` a task, with `topk_ids` [tokens, layers, top_k]. The tasks are served in turn.
"""

import argparse
import time
from pathlib import Path

import numpy as np

from sglang_ep import plan_step
from sglang_ep.planning.exact.copies import moonep_rule
from sglang_ep.planning.loads import balancedness


def read_steps(folder: Path, tokens: int) -> list[np.ndarray]:
    """Each step's routes, [tokens, layers, top_k]. A task's last, partial step is left out."""
    steps = []
    for path in sorted(folder.glob("*.npz")):
        ids = np.load(path)["topk_ids"].astype(np.int64)
        steps += [ids[start : start + tokens] for start in range(0, len(ids) - tokens + 1, tokens)]
    if not steps:
        raise SystemExit(f"{folder} has no .npz file with {tokens} tokens or more")
    return steps


def compare(steps: list[np.ndarray], ranks: int, slots: int, tolerance: float) -> dict[str, float]:
    experts = max(step.max() for step in steps) + 1
    resident = np.arange(experts).reshape(ranks, -1)
    is_home = np.arange(experts)[:, None] // resident.shape[1] == np.arange(ranks)
    plain, ours, seconds = [], [], []
    our_copies = rule_copies = 0
    for layer in range(steps[0].shape[1]):
        prefetched = np.full((ranks, slots), -1)
        for step in steps:
            shards = np.array_split(step[:, layer], ranks)
            counts = np.stack([np.bincount(shard.ravel(), minlength=experts) for shard in shards])
            at_home = counts.sum(axis=0)[:, None] * is_home
            plain.append(at_home.sum(axis=0))
            rule_copies += np.count_nonzero(moonep_rule(at_home)[~is_home])

            start = time.perf_counter()
            plan = plan_step(counts, resident, prefetched, tolerance=tolerance)
            seconds.append(time.perf_counter() - start)
            ours.append(plan.routes.sum(axis=0))
            our_copies += np.count_nonzero(plan.prefetched != prefetched)
            prefetched = plan.prefetched
    return {
        "unbalanced": balancedness(plain),
        "balancedness": balancedness(ours),
        "rule_copies": rule_copies / len(ours),
        "copies": our_copies / len(ours),
        "median_us": np.median(seconds) * 1e6,
        "p99_us": np.percentile(seconds, 99) * 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 16])
    parser.add_argument("--tokens", type=int, default=1024, help="tokens a step, over all ranks")
    parser.add_argument("--slots", type=int, default=2)
    parser.add_argument("--tolerance", type=float, default=0.02)
    args = parser.parse_args()

    steps = read_steps(args.folder, args.tokens)
    print(f"{len(steps)} steps x {steps[0].shape[1]} layers; copies are per layer-step")
    for ranks in args.ranks:
        row = compare(steps, ranks, args.slots, args.tolerance)
        print(
            f"{ranks:3} ranks: balancedness {row['unbalanced']:.3f} -> {row['balancedness']:.4f}; "
            f"copies {row['copies']:.3f}, MoonEP's rule {row['rule_copies']:.2f}, "
            f"ratio {row['copies'] / row['rule_copies']:.4f}; "
            f"plan time median {row['median_us']:.0f} us, p99 {row['p99_us']:.0f} us"
        )


if __name__ == "__main__":
    main()
