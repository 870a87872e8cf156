"""Balance and copies of `--moonep-plan ahead` on recorded loads, with no replicas and with the server's lag.

    python -m benchmark.bench_slots V3_FOLDER V2_LITE_FOLDER

The folders are `bench_placement`'s and `bench_plan_step`'s. Each rank's own routes go through the local split.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmark.loads import read_load
from sglang_ep import plan_placement
from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.replay import Replay
from sglang_ep.config import EpConfig, Plan
from sglang_ep.planning.cost.model import gpu_costs
from sglang_ep.planning.dispatch.local_split import first_rows
from sglang_ep.planning.exact.copies import moonep_rule
from sglang_ep.planning.loads import balancedness

ROUTES, NODE_SIZE, SIDE_BY_SIDE, REQUESTS = 4096 * 8, 8, 4, 4
# A plan is made within one prefill step, and the counts reach a GPU's host a step late.
PLAN_STEPS = 2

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


def replay(traffic: Traffic, deployment: Deployment, scored_from: int) -> str:
    (homes, steps), ranks = traffic, deployment.ranks
    server, plain, ours, copies, rule_copies = Replay(deployment, homes, lambda *_: PLAN_STEPS), [], [], 0, 0
    for step, counts in enumerate(steps):
        if step < scored_from:
            server.step(counts.swapaxes(0, 1), "prefill", scored=False)
            continue
        work = server.step(counts.swapaxes(0, 1), "prefill")
        ours.append(work.routes)
        copies += work.copies.sum()
        for own, sources in zip(homes, counts, strict=True):
            is_home = first_rows(own.reshape(ranks, -1), len(own)) >= 0
            at_home = sources.sum(axis=0)[:, None] * is_home
            plain.append(at_home.sum(axis=0))
            rule_copies += np.count_nonzero(moonep_rule(at_home)[~is_home])
    return (
        f"homes alone {balancedness(plain):.4f}; ahead {balancedness(ours):.4f}, "
        f"in the second half {balancedness(ours[len(ours) // 2 :]):.4f}; "
        f"copies {copies / rule_copies:.1%} of MoonEP's rule"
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
    parser.add_argument("--copy-cost", type=float, default=gpu_costs().copy)
    parser.add_argument("--shared", action="store_true", help="as under --moonep-slot-memory shared")
    args = parser.parse_args()

    config = EpConfig(
        moonep_prefetch_slots=args.slots,
        moonep_tolerance=args.tolerance,
        moonep_slot_memory="shared" if args.shared else "per-layer",
        plan=Plan(balanced=True, moonep=True),
    )
    cases = [("V3", ranks, drifted(args.v3, args.loads, ranks, args.steps)) for ranks in (8, 16, 32)]
    cases += [("V2-Lite", ranks, turning(args.v2_lite, args.task, ranks, args.steps)) for ranks in (8, 16)]
    for name, ranks, traffic in cases:
        deployment = Deployment(
            config, ranks, ranks // NODE_SIZE, gpu_costs(ranks // NODE_SIZE)._replace(copy=args.copy_cost)
        )
        print(f"{name}, {ranks} ranks: {replay(traffic, deployment, args.steps)}", flush=True)


if __name__ == "__main__":
    main()
