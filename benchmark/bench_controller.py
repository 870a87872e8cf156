"""How soon the controller acts on V3's loads: its planning time, a rebalance's steps, and the slots' lag in decode.

    python -m benchmark.bench_controller V3_FOLDER

Steps and copies are counted in a replay, and planning is timed here. Times on a GPU are the cost model's estimates.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmark.loads import read_load
from sglang_ep import plan_placement
from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.replay import Replay
from sglang_ep.balancing.warm_up import warm_up_for
from sglang_ep.config import EpConfig, Plan
from sglang_ep.planning.cost.model import CostModel, gpu_costs, planning_seconds
from sglang_ep.planning.cost.model_shape import MODELS
from sglang_ep.planning.cost.timings import GPUS

NODE_SIZE, TOKENS, INTERVAL, MOE_SHARE = 8, 128, 1000, 0.6


class Decoder:
    """A replayed decode server whose homes are fitted to the first load. seconds: each plan's, by job and rank."""

    def __init__(self, loads: list[np.ndarray], ranks: int, redundant: int, config: EpConfig) -> None:
        self.costs = CostModel.of(GPUS["h100"], MODELS["v3"], "decode", ranks // NODE_SIZE)
        self._shares, self._ranks = [load / load.sum(axis=1, keepdims=True) for load in loads], ranks
        self._rng, self.seconds = np.random.default_rng(0), defaultdict(list)
        even = np.full(ranks, 8.0 * TOKENS), np.full(ranks, (256 + redundant) / ranks)
        self.step_us = len(loads[0]) * float(self.costs.layer_time(*even)) / MOE_SHARE
        deployment = Deployment(config, ranks, ranks // NODE_SIZE, gpu_costs(ranks // NODE_SIZE), static=False)
        self.replay = Replay(deployment, plan_placement(loads[0], ranks=ranks, redundant=redundant), self._plan_steps)
        warm_up_for(deployment, self.replay.holdings)
        plan = self.replay._ranks.plan

        def timed(job: str, shares: list) -> object:
            planned = plan(job, shares)
            self.seconds[job].append([share.seconds for share in planned.shares])
            return planned

        self.replay._ranks.plan = timed

    def _plan_steps(self, job: str, _: float) -> int:
        return 2 + int(planning_seconds(job, len(self._shares[0]), self._ranks) * 1e6 / self.step_us)

    def draw(self, load: int, steps: int = 1) -> np.ndarray:
        return self._rng.multinomial(8 * TOKENS * self._ranks * steps, self._shares[load])

    def serve(self, load: int, steps: int) -> np.ndarray:
        """Return each step's MoE microseconds, and those of the copies after it, [2, steps]."""
        work = [self.replay.step(self.draw(load)[None], "decode") for _ in range(steps)]
        return np.array([(self.costs.layer_time(*each[:2]).sum(), each.after * self.costs.copy_us) for each in work]).T

    def planning(self) -> str:
        each = ((job, np.array(seconds)) for job, seconds in self.seconds.items())
        return "; ".join(
            f"{job} {times.sum(axis=1).max():.2f} s for all layers, {times.max():.3f} s on the slowest rank "
            f"({times.max() / times.sum(axis=1).max():.3f}x), {times.mean() * 1e3:.1f} ms on the mean one"
            for job, times in each
        )


def rebalance(loads: list[np.ndarray], ranks: int, balanced: bool, budget: int) -> str:
    server = Decoder(loads, ranks, 32, EpConfig(eplb_max_moves_per_step=budget, plan=Plan(balanced, incremental=True)))
    for _ in range(8):
        server.replay.pass_over(server.draw(1, INTERVAL // 8), INTERVAL // 8, "prefill")
    observer, added = server.replay.observer, []
    while not observer.last_rebalance and not observer.last_skip:
        added.append(server.replay.step(np.zeros((1, *loads[0].shape)), "prefill", scored=False).after)
    if not (done := observer.last_rebalance):
        return "skipped"
    added_ms = np.array(added[-done["steps"] :]) * server.costs.copy_us / 1e3
    return (
        f"{done['moves']:,} moves in {done['steps']} steps, which add {added_ms.mean():.1f} ms to a step and at most "
        f"{added_ms.max():.1f}, of about {server.step_us / 1e3:.0f}; {server.planning()}"
    )


def follow(loads: list[np.ndarray], ranks: int, redundant: int, slots: int, offset: int, steps: int) -> str:
    server = Decoder(loads, ranks, redundant, EpConfig(moonep_prefetch_slots=slots, plan=Plan(True, True)))
    server.replay.pass_over(server.draw(0, INTERVAL), INTERVAL, "decode")
    server.serve(0, 60 + offset)
    server.replay.pass_over(server.draw(0, INTERVAL), INTERVAL, "decode")
    before, (moe, copies) = server.serve(0, 64)[0, -8:].mean(), server.serve(1, steps)
    worst, settled = moe[:3].mean(), moe[-16:].mean()
    lags = [int(np.argmax(moe <= worst - share * (worst - settled))) for share in (0.5, 0.9)]
    return (
        f"{before / 1e3:.1f} ms before, {worst / 1e3:.1f} at the change, {settled / 1e3:.1f} after {steps} steps; "
        f"first copies after {np.argmax(copies > 0) + 1} steps, half the gain after {lags[0]}, "
        f"nine tenths after {lags[1]}; copies add at most {copies.max() / 1e3:.1f} ms to a step; {server.planning()}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--loads", nargs=2, default=["decode_in1000out1000", "decode_in2000out100"])
    parser.add_argument("--ranks", type=int, nargs="*", default=[32, 144], help="for a rebalance")
    parser.add_argument("--budget", type=int, default=EpConfig.eplb_max_moves_per_step)
    parser.add_argument("--slot-ranks", type=int, nargs="*", default=[8, 32], help="for the slots")
    parser.add_argument("--slots", type=int, default=EpConfig.moonep_prefetch_slots)
    parser.add_argument("--offsets", type=int, nargs="+", default=[0, 4], help="steps into a window, of the change")
    parser.add_argument("--steps", type=int, default=96, help="after the change")
    args = parser.parse_args()
    loads = [read_load(args.folder, name) for name in args.loads]
    for ranks in args.ranks:
        for dispatch in ("dynamic", "balanced"):
            line = rebalance(loads, ranks, dispatch == "balanced", args.budget)
            print(f"Rebalance, {ranks} ranks, {dispatch}: {line}", flush=True)
    for ranks in args.slot_ranks:
        for offset in args.offsets:
            line = follow(loads, ranks, -256 % ranks, args.slots, offset, args.steps)
            print(f"Slots, {ranks} ranks, offset {offset}: {line}", flush=True)


if __name__ == "__main__":
    main()
