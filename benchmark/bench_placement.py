"""`plan_placement` beside SGLang's planners: balance, moves and time.

    python -m benchmark.bench_placement FOLDER

FOLDER has the recorded DeepSeek-V3 loads, each a JSON file with `logical_count`. Each planner fits one load, and then
rebalances its own placement for another. The bound is one that no placement can pass.
"""

import argparse
from pathlib import Path

import numpy as np

from benchmark.loads import PAIRS, REDUNDANT, read_load, sglang_placement, timed
from sglang_ep import plan_placement, plan_step
from sglang_ep.planning.loads import arrivals, balancedness, rank_loads
from sglang_ep.planning.placement.plan import warm_up_placement

# Each layout, and the moves that it is allowed in the run with a limit.
LAYOUTS = (
    ({"ranks": 8}, 350),
    ({"ranks": 16}, 1000),
    ({"ranks": 32}, 2200),
    ({"ranks": 72}, 5000),
    ({"ranks": 144}, 8000),
    ({"ranks": 32, "nodes": 4, "groups": 8}, 3000),
)


def bound(load: np.ndarray, *, ranks: int, redundant: int, nodes: int = 1, groups: int | None = None) -> float:
    """A layer's peak is at least the mean, the heaviest replica that cannot be avoided, and the busiest node's mean."""
    shares = np.sort((load[:, :, None] / np.arange(1, redundant + 2)).reshape(len(load), -1), axis=1)
    peaks = np.maximum(load.sum(axis=1) / ranks, shares[:, -redundant - 1])
    if groups == 2 * nodes:
        by_group = np.sort(load.reshape(len(load), groups, -1).sum(axis=2), axis=1)
        peaks = np.maximum(peaks, (by_group + by_group[:, ::-1]).max(axis=1) * nodes / ranks)
    return float(load.sum() / ranks / peaks.sum())


def best_split(load: np.ndarray, placement: np.ndarray, ranks: int) -> float:
    """The balancedness if each expert's routes are split over its replicas as well as can be."""
    counts, no_slots = np.zeros((len(load), ranks, load.shape[1]), np.int64), np.zeros((ranks, 0), np.int64)
    counts[:, 0] = load
    plans = (plan_step(own, homes.reshape(ranks, -1), no_slots) for own, homes in zip(counts, placement, strict=True))
    return balancedness([plan.routes.sum(axis=0) for plan in plans])


def compare(first: np.ndarray, second: np.ndarray, layout: dict[str, int], max_moves: int | None) -> None:
    def balance(load: np.ndarray, placement: np.ndarray) -> str:
        return f"{balancedness(rank_loads(load, placement, layout['ranks'])):.4f}"

    def change(before: np.ndarray, after: np.ndarray) -> str:
        return f"{balance(second, after)} with {arrivals(before, after, layout['ranks']).sum():5} moves"

    print(f"{layout}: bounds {bound(first, **layout):.4f} and {bound(second, **layout):.4f}")
    for method in ("deepseek", "deepseek_vec"):
        fitted, seconds = timed(sglang_placement, first, **layout, method=method)
        again = sglang_placement(second, **layout, method=method)
        print(f"  {method:12} fit {balance(first, fitted)} in {seconds * 1e3:4.0f} ms; then {change(fitted, again)}")
    fitted, seconds = timed(plan_placement, first, **layout)
    again, seconds_again = timed(plan_placement, second, **layout, current=fitted)
    line = f"  {'ours':12} fit {balance(first, fitted)} in {seconds * 1e3:4.0f} ms; then {change(fitted, again)}"
    line += f" in {seconds_again * 1e3:.0f} ms"
    if max_moves:
        limited, seconds = timed(plan_placement, second, **layout, current=fitted, tolerance=0, max_moves=max_moves)
        line += f"; with no tolerance and a limit, {change(fitted, limited)} in {seconds * 1e3:.0f} ms"
    print(line)
    planned, seconds = timed(plan_placement, second, **layout, current=fitted, split=True)
    before, after = (best_split(second, placement, layout["ranks"]) for placement in (fitted, planned))
    moves = arrivals(fitted, planned, layout["ranks"]).sum()
    print(f"  {'for a split':12} {before:.4f} to {after:.4f} with {moves:5} moves in {seconds * 1e3:.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--pairs", type=int, default=len(PAIRS), help="how many of the pairs of loads to run")
    args = parser.parse_args()

    warm_up_placement()
    for index, names in enumerate(PAIRS[: args.pairs]):
        print(f"\n{' then '.join(names)}")
        for layout, max_moves in LAYOUTS:
            loads = (read_load(args.folder, name) for name in names)
            compare(*loads, layout | {"redundant": REDUNDANT}, None if index else max_moves)

    print("\n512 experts: the first pair, with each layer's experts beside the next layer's")
    loads = [read_load(args.folder, name) for name in PAIRS[0]]
    for ranks in (32, 80, 320):
        compare(
            *(np.hstack((load, np.roll(load, 1, axis=0))) for load in loads), {"ranks": ranks, "redundant": 128}, None
        )


if __name__ == "__main__":
    main()
