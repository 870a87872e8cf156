"""Balance and copies of `--moonep-plan ahead` on recorded loads, with no replicas and with the server's lag.

    python -m benchmark.bench_slots V3_FOLDER V2_LITE_FOLDER

The folders are `bench_placement`'s and `bench_plan_step`'s. Each rank's own routes go through the local split.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmark.loads import read_load
from sglang_ep import plan_placement
from sglang_ep.config import EpConfig
from sglang_ep.planning.cost_model import GPU_COSTS
from sglang_ep.planning.local_split import first_rows, split_over
from sglang_ep.planning.metrics import balancedness
from sglang_ep.planning.moonep_rule import moonep_rule
from sglang_ep.planning.slot_planner import COPIES_IN_PREFILL, PLAN_INTERVAL, SlotPlanner, warm_up_slots

ROUTES, NODE_SIZE, SIDE_BY_SIDE, REQUESTS = 4096 * 8, 8, 4, 4
# The steps for which the ranks vote on a plan, if it is made within one step.
LAG = 2

# Each layer's homes, [layers, slots], and the steps, each [layers, ranks, experts].
Traffic = tuple[np.ndarray, Iterator[np.ndarray]]


def drifted(folder: Path, names: list[str], ranks: int, steps: int) -> Traffic:
    """Homes are fitted to the first load, which is served until the turn. Then the second is."""
    first, second = (read_load(folder, name) for name in names)
    rng, shares = np.random.default_rng(0), [load / load.sum(axis=1, keepdims=True) for load in (first, second)]
    drawn = (rng.multinomial(ROUTES, shares[step >= 0][:, None], (len(first), ranks)) for step in range(-steps, steps))
    return plan_placement(first, ranks=ranks), drawn


def turning(folder: Path, task: str, ranks: int, steps: int) -> Traffic:
    """Each rank serves four requests a step: of all tasks until the turn, and then of one.

    Four layers side by side stand for one of 256 experts.
    """
    requests = {}
    for path in sorted(folder.glob("*.npz")):
        data = np.load(path)
        experts, ids = data["counts"].shape[-1], data["topk_ids"]
        layers = ids.shape[1] // SIDE_BY_SIDE * SIDE_BY_SIDE
        ids = ids[:, :layers].astype(np.int64) + experts * np.arange(layers)[:, None]
        each = [
            np.bincount(own.ravel(), minlength=layers * experts) for own in np.split(ids, data["seq_lens"].cumsum())
        ]
        requests[path.stem] = np.stack(each[:-1]).reshape(len(each) - 1, -1, SIDE_BY_SIDE * experts)
    rng, pools = np.random.default_rng(0), (np.concatenate(list(requests.values())), requests[task])
    drawn = (
        rng.choice(pools[step >= 0], (ranks, REQUESTS)).sum(axis=1).swapaxes(0, 1) for step in range(-steps, steps)
    )
    return plan_placement(pools[0].sum(axis=0), ranks=ranks), drawn


def schedule(planner: SlotPlanner, resident: np.ndarray, slots: int, seconds: list[float]) -> Iterator[tuple]:
    """As a prefill server has them in each step: the slots in use, [layers, ranks, B], and the copies."""
    in_use = np.full((*resident.shape[:2], slots), -1)
    yield in_use, 0
    while True:
        started = time.perf_counter()
        planned = planner.plan(resident, in_use)
        seconds.append((time.perf_counter() - started) / len(planned))
        changed = np.flatnonzero((planned != in_use).any(axis=(1, 2)))
        at_once = len(planned) if planner.shared else max(COPIES_IN_PREFILL // slots, 1)
        turns = [changed[:0]] * LAG + [changed[start : start + at_once] for start in range(0, len(changed), at_once)]
        planner.changed(changed)
        for layers in turns + [changed[:0]] * (PLAN_INTERVAL - len(turns)):
            before, in_use = in_use, in_use.copy()
            in_use[layers] = planned[layers]
            filling = in_use != before
            yield (in_use, (in_use >= 0).sum()) if planner.shared else (np.where(filling, -1, in_use), filling.sum())


def replay(traffic: Traffic, ranks: int, args: argparse.Namespace, planner: SlotPlanner) -> str:
    homes, steps = traffic
    resident, experts = homes.reshape(len(homes), ranks, -1), homes.shape[1]
    plain, ours, seconds, copies, rule_copies = [], [], [], 0, 0
    slots = schedule(planner, resident, args.slots, seconds)
    for step, (counts, (in_use, copied)) in enumerate(zip(steps, slots, strict=False)):
        planner.observe(counts.sum(axis=1))
        if step < args.steps:
            continue
        copies += copied
        for own, rows, sources in zip(resident, np.concatenate((resident, in_use), axis=2), counts, strict=True):
            is_home, holds = first_rows(own, experts) >= 0, first_rows(rows, experts) >= 0
            at_home = sources.sum(axis=0)[:, None] * is_home
            plain.append(at_home.sum(axis=0))
            rule_copies += np.count_nonzero(moonep_rule(at_home)[~is_home])
            splits = (split_over(routes, holds, rank, NODE_SIZE) for rank, routes in enumerate(sources))
            ours.append(sum(splits).sum(axis=0))
    half = len(ours) // 2
    return (
        f"homes alone {balancedness(plain):.4f}; ahead {balancedness(ours):.4f}, "
        f"in the second half {balancedness(ours[half:]):.4f}; copies {copies / rule_copies:.1%} of MoonEP's rule; "
        f"a layer's plan {np.median(seconds) * 1e3:.2f} ms, at most {max(seconds) * 1e3:.1f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("v3", type=Path)
    parser.add_argument("v2_lite", type=Path)
    parser.add_argument("--loads", nargs=2, default=["prefill_in1024", "prefill_in4096"], help="before and after")
    parser.add_argument("--task", default="law")
    parser.add_argument("--steps", type=int, default=128, help="on each side of the turn; those after it are scored")
    parser.add_argument("--slots", type=int, default=EpConfig.moonep_prefetch_slots)
    parser.add_argument("--tolerance", type=float, default=EpConfig.moonep_tolerance)
    parser.add_argument("--copy-cost", type=float, default=GPU_COSTS.copy)
    parser.add_argument("--shared", action="store_true", help="as under --moonep-slot-memory shared")
    args = parser.parse_args()

    warm_up_slots()
    cases = [("V3", ranks, drifted(args.v3, args.loads, ranks, args.steps)) for ranks in (8, 16, 32)]
    cases += [("V2-Lite", ranks, turning(args.v2_lite, args.task, ranks, args.steps)) for ranks in (8, 16)]
    for name, ranks, traffic in cases:
        nodes = ranks // NODE_SIZE if args.shared else 1
        planner = SlotPlanner(tolerance=args.tolerance, copy_cost=args.copy_cost, nodes=nodes, shared=args.shared)
        print(f"{name}, {ranks} ranks: {replay(traffic, ranks, args, planner)}", flush=True)


if __name__ == "__main__":
    main()
