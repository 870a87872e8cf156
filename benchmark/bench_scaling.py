"""How the planners' time grows: `plan_placement` on steps with the experts, and `plan_step` with the ranks.

    python -m benchmark.bench_scaling

Experts' popularity is lognormal, and varies from step to step. Each time is the median over several such loads.
"""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from sglang_ep import plan_placement, plan_step
from sglang_ep.planning.loads import balancedness, rank_loads

LOADS = 7


def timed(function: Callable[[], object]) -> tuple[float, object]:
    started = time.process_time()
    result = function()
    return time.process_time() - started, result


def placement(experts: int, ranks: int, rng: np.random.Generator) -> tuple[float, float]:
    """64 steps of one layer, with an eighth more slots. Returns the seconds and the balancedness."""
    steps = rng.poisson(rng.lognormal(5, 0.8, experts) * rng.lognormal(0, 0.3, (64, 1, experts)))
    seconds, planned = timed(partial(plan_placement, steps, ranks=ranks, redundant=experts // 8))
    return seconds, balancedness(rank_loads(steps, planned, ranks))


def step(ranks: int, each: int, rng: np.random.Generator) -> tuple[float, float, float]:
    """With 2 empty slots and `each` experts a rank. Returns the seconds, the balancedness and the copies."""
    shares = rng.lognormal(0, 0.8, ranks * each)
    counts, resident = rng.multinomial(32768, shares / shares.sum(), ranks), np.arange(ranks * each).reshape(ranks, -1)
    seconds, plan = timed(partial(plan_step, counts, resident, np.full((ranks, 2), -1)))
    return seconds, balancedness(plan.routes.sum(axis=0)), (plan.prefetched >= 0).sum()


def compare(title: str, small: Callable, large: Callable) -> None:
    rng = np.random.default_rng(0)
    first, second = np.median([[small(rng), large(rng)] for _ in range(LOADS)], axis=0)
    figures = (
        f"{seconds * 1e3:.1f} ms, {', '.join(f'{value:.4g}' for value in rest)}" for seconds, *rest in (first, second)
    )
    print(f"{title}: {second[0] / first[0]:.1f}x ({' to '.join(figures)})", flush=True)


if __name__ == "__main__":
    for few, many in ((8, 8), (32, 32), (8, 80)):
        title = f"256 experts on {few} ranks to 2,560 on {many}"
        compare(title, partial(placement, 256, few), partial(placement, 2560, many))
    for few, many in ((8, 1), (16, 2), (8, 8)):
        compare(f"32 ranks of {few} experts to 256 of {many}", partial(step, 32, few), partial(step, 256, many))
