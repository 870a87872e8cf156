"""`balanced` dispatch on recorded loads: the local split against the linear program, under drift; and decode.

    python -m benchmark.bench_split FOLDER

FOLDER is `bench_placement`'s. The decode times are modelled, not measured.
"""

import argparse
import math
from pathlib import Path

import numpy as np
from scipy.optimize import linprog
from scipy.sparse import coo_array

from benchmark.loads import PAIRS, REDUNDANT, read_load, sglang_placement
from sglang_ep import plan_placement, plan_step, split_routes
from sglang_ep.planning.dispatch.plain import static_rank_loads
from sglang_ep.planning.dispatch.replica_table import TURNS, plan_table
from sglang_ep.planning.loads import balancedness, rank_loads

RANKS = (8, 16, 32)
TOKENS, TOP_K, NODE_SIZE = 4096, 8, 8
# Estimates for DeepSeek-V3 in FP8 on Hopper, in microseconds.
EXPERT_READ, ROUTE = 15, 0.1
EARLIER_STEPS = 32
DECODE_LOADS = ("decode_in1000out1000", "decode_in500out1500", "decode_in2000out100")


def linear_program(load: np.ndarray, placement: np.ndarray, ranks: int) -> dict:
    """The routes of each slot, then the peak, which is to be as low as can be."""
    slots = np.arange(len(placement))
    on_rank = np.hstack((np.eye(ranks)[:, slots // (len(slots) // ranks)], -np.ones((ranks, 1))))
    of_expert = coo_array((np.ones(len(slots)), (placement, slots)), shape=(len(load), len(slots) + 1))
    peak = np.append(np.zeros(len(slots)), 1)
    return {"c": peak, "A_ub": coo_array(on_rank), "b_ub": np.zeros(ranks), "A_eq": of_expert, "b_eq": load}


def against_optimum(load: np.ndarray, placements: np.ndarray, ranks: int) -> str:
    """One prefill step, in which each rank's routes are drawn from the load."""
    rng, nodes, loads, optimum = np.random.default_rng(0), max(ranks // NODE_SIZE, 1), [], 0
    for totals, placement in zip(load, placements, strict=True):
        counts, resident = rng.multinomial(TOKENS * TOP_K, totals / totals.sum(), ranks), placement.reshape(ranks, -1)
        splits = (split_routes(own, resident, rank=rank, nodes=nodes) for rank, own in enumerate(counts))
        loads.append(sum(splits).sum(axis=0))
        optimum += math.ceil(linprog(**linear_program(counts.sum(axis=0), placement, ranks)).fun - 1e-6)
    static, even = static_rank_loads(load, placements, ranks, nodes), rank_loads(load, placements, ranks)
    ours, best = balancedness(loads), len(load) * TOKENS * TOP_K / optimum
    return (
        f"static {balancedness(static):.4f}, even shares {balancedness(even):.4f}, local split {ours:.4f}, "
        f"optimum {best:.4f}, short by {best - ours:.4f}"
    )


def decode_times(load: np.ndarray, placements: np.ndarray, ranks: int, tokens: int, steps: int = 4) -> np.ndarray:
    """The busiest rank's time, summed: under `dynamic`, which picks a replica at random; with each step planned;
    and with a table that is planned from earlier steps.
    """
    rng, no_slots, times = np.random.default_rng(tokens), np.empty((ranks, 0), np.int64), np.zeros(3)
    turns = (np.arange(ranks)[:, None, None] + np.arange(tokens // ranks)[:, None]) % TURNS
    for totals, placement in zip(load, placements, strict=True):
        # A token's experts are distinct, and drawn in proportion to the load.
        waits = rng.standard_exponential((EARLIER_STEPS + steps, *turns.shape[:2], len(totals)), np.float32)
        drawn = np.argpartition(waits / np.float32(totals + 1e-9), TOP_K)[..., :TOP_K]
        earlier = np.bincount(drawn[:EARLIER_STEPS].ravel(), minlength=len(totals)) / EARLIER_STEPS
        (table,) = plan_table(earlier[None], placement[None], ranks, EXPERT_READ / ROUTE)
        replicas = np.bincount(placement)
        for chosen in drawn[EARLIER_STEPS:]:
            counts = np.stack([np.bincount(row.ravel(), minlength=len(totals)) for row in chosen])
            plan = plan_step(counts, placement.reshape(ranks, -1), no_slots, expert_cost=EXPERT_READ / ROUTE)
            slots = np.argsort(placement)[(replicas.cumsum() - replicas)[chosen] + rng.integers(replicas[chosen])]
            dynamic, looked_up = (
                np.bincount(each.ravel(), minlength=len(placement)).reshape(ranks, -1)
                for each in (slots, table[chosen, turns])
            )
            times += [
                (routes * ROUTE + (routes > 0) * EXPERT_READ).sum(axis=1).max()
                for routes in (dynamic, plan.routes.T, looked_up)
            ]
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    planners = {"SGLang's": sglang_placement, "our": plan_placement}

    for names in PAIRS:
        print(f"\nFitted on {names[0]}, serving {names[1]} with no rebalance")
        first, second = (read_load(args.folder, name) for name in names)
        for ranks in RANKS:
            for whose, plan in planners.items():
                placements = plan(first, ranks=ranks, redundant=REDUNDANT)
                print(f"  {ranks:2} ranks, {whose:8} placement: {against_optimum(second, placements, ranks)}")

    print(f"\nDecode, fitted on {DECODE_LOADS[0]}: modelled time saved over `dynamic`, on all three decode loads")
    loads = [read_load(args.folder, name) for name in DECODE_LOADS]
    for ranks in RANKS:
        for whose, plan in planners.items():
            placements, savings = plan(loads[0], ranks=ranks, redundant=REDUNDANT), []
            for tokens in (256, 512, 1024):
                dynamic, planned, table = sum(decode_times(load, placements, ranks, tokens) for load in loads)
                kept = (dynamic - table) / (dynamic - planned)
                savings.append(
                    f"{tokens} tokens {1 - planned / dynamic:.1%}, table {1 - table / dynamic:.1%} ({kept:.0%})"
                )
            print(f"  {ranks:2} ranks, {whose:8} placement: {'; '.join(savings)}")


if __name__ == "__main__":
    main()
