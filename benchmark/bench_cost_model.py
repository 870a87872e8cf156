"""The form of `sglang-ep simulate`'s cost model, against `bench_layer`'s layer on two ranks.

    python -m benchmark.bench_cost_model

The constants are fitted on some batch sizes and judged on the others. A step's time is that of its slower rank, and
each setting counts with its median step.
"""

import argparse
import itertools
import time
from dataclasses import replace

import numpy as np
import torch.distributed as dist
from scipy.optimize import nnls

from benchmark.bench_layer import IN_ORDER, RANKS, draw_routes, prepare_rank
from devtools.layer import RankLayer
from devtools.ranks import run_ranks
from sglang_ep.planning.cost.model import GRANITE_ON_CPU, CostModel

SLOTS = 6
FITTED_TOKENS, JUDGED_TOKENS = (1, 16, 128, 512), (4, 48, 256)
SHARES = (0.5, 0.75, 0.9)
# `cold` empties the slots before each step, so that its copies are in every one.
DISPATCH = ("plain", "moonep", "cold")
SETTINGS = list(itertools.product(sorted(FITTED_TOKENS + JUDGED_TOKENS), SHARES, DISPATCH))
CONSTANTS = ("route_us", "read_us", "copy_us", "plan_us", "layer_us")


def measure(steps: int) -> np.ndarray:
    """[settings, steps, 4] this rank's microseconds, routes, active experts and arrivals."""
    (transport, weights), rank = prepare_rank(), dist.get_rank()
    rng = np.random.default_rng(rank)
    layers = {
        (share, dispatch): RankLayer(transport, method, IN_ORDER, weights, slots=SLOTS, copy_cost=8)
        for share in SHARES
        for dispatch, method in zip(DISPATCH, ("plain", "exact", "exact"), strict=True)
    }
    results = np.zeros((len(SETTINGS), steps, 4))
    # The settings take turns, so that a busy spell falls on all alike.
    for step, (index, (tokens, share, dispatch)) in itertools.product(range(steps), enumerate(SETTINGS)):
        routes, layer = draw_routes(rng, tokens, share), layers[share, dispatch]
        if dispatch == "cold":
            layer.parts.exact.empty_slots()
            layer.balancer.set_prefetched(np.array([0]), np.full((RANKS, SLOTS), -1))
        held = layer.balancer.held[0, rank].copy()
        dist.barrier()
        start = time.perf_counter()
        layer(routes)
        seconds, sizes = time.perf_counter() - start, np.diff(layer.layout.cu_seqlens, prepend=0)
        arrivals = (layer.balancer.held[0, rank] != held).sum()
        results[index, step] = seconds * 1e6, sizes.sum(), np.count_nonzero(sizes), arrivals
    return results


def predict(costs: CostModel, work: np.ndarray) -> np.ndarray:
    """work: [3, settings, steps, ranks]. Returns each setting's median."""
    planned = np.array([dispatch != "plain" for *_, dispatch in SETTINGS])[:, None]
    routes, active, copies = work
    time = costs.layer_time(routes, active) + copies.max(axis=-1) * costs.copy_us + planned * costs.plan_us
    return np.median(time, axis=1)


def fit(work: np.ndarray, measured: np.ndarray, chosen: np.ndarray) -> CostModel:
    """By least relative error. The model is linear in its constants, given which rank is the slower."""
    zero = replace(GRANITE_ON_CPU, **dict.fromkeys(CONSTANTS, 0))
    terms = np.stack([predict(replace(zero, **{name: 1}), work) for name in CONSTANTS], axis=1)
    constants, _ = nnls((terms / measured[:, None])[chosen], np.ones(chosen.sum()))
    return replace(zero, **dict(zip(CONSTANTS, constants, strict=True)))


def errors(predicted: np.ndarray, measured: np.ndarray) -> str:
    relative = np.abs(predicted / measured - 1)
    return f"median error {np.median(relative):.1%}, largest {relative.max():.1%}, of {relative.size}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=15, help="of each setting")
    times, *work = np.stack(run_ranks(RANKS, measure, parser.parse_args().steps), axis=-1).transpose(2, 0, 1, 3)
    work, measured = np.array(work), np.median(times.max(axis=-1), axis=1)
    fitted = np.array([tokens in FITTED_TOKENS for tokens, *_ in SETTINGS])
    costs = fit(work, measured, fitted)
    print("Fitted: " + ", ".join(f"{name} {getattr(costs, name):.0f}" for name in CONSTANTS))

    for name, model in (("The fit", costs), ("The preset granite-cpu", GRANITE_ON_CPU)):
        predicted = predict(model, work)
        judged = [values[~fitted].reshape(-1, len(DISPATCH)) for values in (predicted, measured)]
        print(f"{name}, on the sizes that were held out")
        print(f"  a step's time: {errors(*judged)}")
        print(f"  the speed-up over plain dispatch: {errors(*(values[:, :1] / values[:, 1:] for values in judged))}")


if __name__ == "__main__":
    main()
