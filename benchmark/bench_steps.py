"""Estimate a prefill layer's speed over plain SGLang at its best, on steps as prompts fill them, on one node.

    python -m benchmark.bench_steps TASK.npz TASK.npz ... [--replicas 32] [--waterfill]

The first half of each task's tokens is fitted, and the second is scored. Routes and crossings are counted. The times
are V3's on H100s, so they are estimates.
"""

import argparse
from pathlib import Path

import numpy as np

from benchmark.bench_traffic import STEP_TOKENS, Layout, measure, sglang_settings
from sglang_ep import plan_placement
from sglang_ep.config import BALANCED
from sglang_ep.formats.trace import count_routes
from sglang_ep.planning.cost.model import gpu_costs
from sglang_ep.planning.loads import SAMPLED_TOKENS

RANKS, FITTED_STEPS, SCORED_STEPS = 8, 32, 6
# The runs of one task that a step's tokens come in.
KINDS = {"Short prompts": 512, "A long prompt a rank": RANKS, "Bursts of one task": 1}


def draw_step(tasks: list[np.ndarray], runs: int, tokens: int, rng: np.random.Generator) -> np.ndarray:
    """Return [tokens, layers, top_k], rank by rank."""
    chosen = (tasks[index] for index in rng.integers(len(tasks), size=runs))
    return np.concatenate([task[rng.integers(len(task), size=tokens // runs)] for task in chosen])


def compare(tasks: list[np.ndarray], runs: int, layout: Layout) -> tuple[float, float]:
    """Return the speed of the default plan, and of a plan for the counts."""
    rng, experts = np.random.default_rng(0), max(task.max() for task in tasks) + 1
    fitted, later = zip(*(np.array_split(task, 2) for task in tasks), strict=True)
    load = np.stack([count_routes(draw_step(fitted, runs, STEP_TOKENS, rng), experts) for _ in range(FITTED_STEPS)])
    steps = [draw_step(later, runs, RANKS * STEP_TOKENS, rng) for _ in range(SCORED_STEPS)]
    theirs = [[each.plain for each in sglang_settings(load.sum(axis=0), step, layout, None)] for step in steps]
    sample, speeds = rng.permutation(np.concatenate(fitted))[:SAMPLED_TOKENS], []
    for tokens in (sample, None):
        placement = plan_placement(load, ranks=RANKS, redundant=layout.replicas, tokens=tokens, shared=layout.waterfill)
        ours = [measure(step, placement, layout, BALANCED, gpu_costs().crossing).plain for step in steps]
        speeds.append(np.mean(theirs, axis=0).min() / np.mean(ours))
    return speeds[0], speeds[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", type=Path, nargs="+")
    parser.add_argument("--replicas", type=int, default=0)
    parser.add_argument("--waterfill", action="store_true", help="ours, and for SGLang its own")
    parser.add_argument("--layer-step", type=int, default=10)
    args = parser.parse_args()
    layers = slice(args.layer_step // 2, None, args.layer_step)
    tasks = [np.load(path)["topk_ids"][:, layers].astype(np.int64) for path in args.tasks]
    for kind, runs in KINDS.items():
        ours, by_counts = compare(tasks, runs, Layout(1, RANKS, args.replicas, args.waterfill))
        print(f"{kind}: {ours:.3f} (by counts alone {by_counts:.3f})", flush=True)


if __name__ == "__main__":
    main()
