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
import torch
import torch.distributed as dist
from scipy.optimize import nnls

from benchmark.bench_layer import EXPERTS, HIDDEN, HOMES, RANKS, TOP_K, WIDTH, draw_routes
from devtools.ranks import run_ranks
from sglang_ep.layers.moe.costs import CPU_COSTS
from sglang_ep.layers.moe.dispatch import AllToAllDispatcher, Routes
from sglang_ep.layers.moe.host_transport import HostTransport
from sglang_ep.layers.moe.moonep.dispatcher import MoonEPDispatcher
from sglang_ep.layers.moe.moonep.slots import PrefetchSlots
from sglang_ep.layers.moe.runner import run_experts
from sglang_ep.layers.moe.warm_up import warm_up_dispatch
from sglang_ep.planning.cost_model import PRESETS, CostModel
from sglang_ep.portable.cores import take_share
from sglang_ep.portable.memory import keep_freed_memory

SLOTS = 6
FITTED_TOKENS, JUDGED_TOKENS = (1, 16, 128, 512), (4, 48, 256)
SHARES = (0.5, 0.75, 0.9)
# `cold` empties the slots before each step, so that its copies are in every one.
DISPATCH = ("plain", "moonep", "cold")
SETTINGS = list(itertools.product(sorted(FITTED_TOKENS + JUDGED_TOKENS), SHARES, DISPATCH))
CONSTANTS = ("route_us", "read_us", "copy_us", "plan_us", "layer_us")


def measure(steps: int) -> np.ndarray:
    """[settings, steps, 4] this rank's microseconds, routes, active experts and arrivals."""
    rank = dist.get_rank()
    take_share(rank, RANKS)
    keep_freed_memory()
    warm_up_dispatch(torch.bfloat16, moonep=True)
    rows = [(torch.randn(HOMES + SLOTS, *shape) / 32).bfloat16() for shape in ((2 * WIDTH, HIDDEN), (HIDDEN, WIDTH))]
    transport, rng = HostTransport(dist.group.WORLD), np.random.default_rng(rank)
    slots = [PrefetchSlots(transport, rows, SLOTS) for _ in SETTINGS]
    planners = [
        MoonEPDispatcher(transport, own, tolerance=0.02, copy_cost=8, expert_cost=CPU_COSTS.read) for own in slots
    ]

    results = np.zeros((len(SETTINGS), steps, 4))
    # The settings take turns, so that a busy spell falls on all alike.
    for step, (index, (tokens, share, dispatch)) in itertools.product(range(steps), enumerate(SETTINGS)):
        routes = Routes(
            torch.randn(tokens, HIDDEN), draw_routes(rng, tokens, share), rng.random((tokens, TOP_K), np.float32)
        )
        dispatcher = AllToAllDispatcher(transport) if dispatch == "plain" else planners[index]
        if dispatch == "cold":
            slots[index].drop()
        held = slots[index].table[rank].copy()
        dist.barrier()
        start = time.perf_counter()
        layout, combine = dispatcher.dispatch(routes, np.arange(EXPERTS))
        combine(run_experts(layout, *(tensor[: len(layout.expert_ids)] for tensor in rows)))
        seconds, sizes = time.perf_counter() - start, np.diff(layout.cu_seqlens, prepend=0)
        results[index, step] = (
            seconds * 1e6,
            sizes.sum(),
            np.count_nonzero(sizes),
            (slots[index].table[rank] != held).sum(),
        )
    return results


def predict(costs: CostModel, work: np.ndarray) -> np.ndarray:
    """work: [3, settings, steps, ranks]. Returns each setting's median."""
    planned = np.array([dispatch != "plain" for *_, dispatch in SETTINGS])[:, None]
    return np.median(costs.layer_time(*work, planned), axis=1)


def fit(work: np.ndarray, measured: np.ndarray, chosen: np.ndarray) -> CostModel:
    """By least relative error. The model is linear in its constants, given which rank is the slower."""
    zero = replace(PRESETS["granite-cpu"], **dict.fromkeys(CONSTANTS, 0))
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

    for name, model in (("The fit", costs), ("The preset granite-cpu", PRESETS["granite-cpu"])):
        predicted = predict(model, work)
        judged = [values[~fitted].reshape(-1, len(DISPATCH)) for values in (predicted, measured)]
        print(f"{name}, on the sizes that were held out")
        print(f"  a step's time: {errors(*judged)}")
        print(f"  the speed-up over plain dispatch: {errors(*(values[:, :1] / values[:, 1:] for values in judged))}")


if __name__ == "__main__":
    main()
