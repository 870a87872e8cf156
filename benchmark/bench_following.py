"""Replay a prefill node of 8 ranks through tasks that come and go, beside SGLang's EPLB on the same steps.

    python -m benchmark.bench_following turn|steady|changing|slots TASK.npz TASK.npz ...

turn: the traffic turns to the last task, which it has not had. steady: all tasks, evenly. changing: one task has most
of the ranks, and another takes over every few hundred steps. slots: MoonEP's slots against replicas, on `changing`.

Each rank has a long prompt of one task for a few steps. The real controller plans, and `route_tokens` routes. A quarter
of the layers stand for all. The times are V4-Flash's on H100s, the moves' included, and so are estimates.
"""

import argparse
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmark.loads import sglang_placement
from sglang_ep import route_tokens
from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.interfaces import Sample
from sglang_ep.balancing.replay import Replay
from sglang_ep.balancing.windows import LENGTHS, PREFILL
from sglang_ep.config import EpConfig, Plan
from sglang_ep.formats.placement import in_order
from sglang_ep.formats.trace import count_routes
from sglang_ep.planning.cost.crossings import Links, busiest_link, sent_to_units
from sglang_ep.planning.cost.model import CostModel, gpu_costs
from sglang_ep.planning.cost.model_shape import MODELS
from sglang_ep.planning.cost.timings import GPUS
from sglang_ep.planning.dispatch.plain import slots_of_experts, static_targets
from sglang_ep.planning.loads import SAMPLED_TOKENS, arrivals
from sglang_ep.planning.traffic.rebalance import MoveCosts

RANKS, LAYER_STEP, STEP_SECONDS, STEPS_A_PROMPT, INTERVALS = 8, 4, 0.25, 4, (25, 50, 100, 250, 1000)
# Each of a rank's tokens stands for so many, and one step in so many is scored.
TOKENS, WEIGHT, SCORED = 512, 8, 4
MODEL = CostModel.of(GPUS["h100"], MODELS["v4-flash"], "prefill", 1)
COSTS = gpu_costs(1, MODELS["v4-flash"])


class Served(NamedTuple):
    """layers_us: each scored step's. moving_us, moves: each step's moves and copies."""

    layers_us: np.ndarray
    moving_us: np.ndarray
    moves: np.ndarray

    def time(self, start: int) -> float:
        """Return the mean step's microseconds from that step on."""
        return float(self.layers_us[start // SCORED :].mean() + self.moving_us[start:].mean())


class Traffic:
    """steps: [steps, ranks, tokens] the tokens' rows in `routes`, [tokens, layers, top_k]."""

    def __init__(self, tasks: list[np.ndarray], shares: np.ndarray) -> None:
        """shares: [steps, tasks] how likely a new prompt is to be of each."""
        rng, sizes = np.random.default_rng(0), np.array(list(map(len, tasks)))
        self.routes, task, steps = np.concatenate(tasks).astype(np.int64), np.zeros(RANKS, np.int64), []
        self.experts = int(self.routes.max()) + 1
        for step, share in enumerate(shares):
            ends = (rng.random(RANKS) < 1 / STEPS_A_PROMPT) | (step == 0)
            task = np.where(ends, rng.choice(len(tasks), RANKS, p=share), task)
            steps.append((sizes.cumsum() - sizes)[task, None] + rng.integers(sizes[task, None], size=(RANKS, TOKENS)))
        self.steps = np.array(steps)
        self.counts = np.stack([WEIGHT * count_routes(self.routes[own.ravel()], self.experts) for own in self.steps])

    def time(self, step: int, held: np.ndarray, dispatch: str) -> float:
        """held: [layers, ranks, rows]."""
        total, rng = 0.0, np.random.default_rng(step)
        for ids, rows in zip(np.moveaxis(self.routes[self.steps[step]], 2, 0), held, strict=True):
            slots = rows.ravel()
            if dispatch == "balanced":
                to = [route_tokens(own, rows, rank=n, crossing_cost=COSTS.crossing) for n, own in enumerate(ids)]
            elif dispatch == "static":
                to = static_targets(slots, RANKS, 1)[np.arange(RANKS)[:, None, None], ids] // rows.shape[1]
            else:
                turn = rng.integers(np.bincount(slots)[ids])
                to = slots_of_experts(slots, self.experts)[ids, turn] // rows.shape[1]
            crossings = busiest_link(np.array([sent_to_units(own, RANKS, 1) for own in to])) / TOKENS
            routes = WEIGHT * np.bincount(np.ravel(to), minlength=RANKS)
            total += MODEL.layer_time(routes, np.full(RANKS, rows.shape[1]), crossings)
        return total


class SampledReplay(Replay):
    """Its sample is of the tokens since the last was taken, as a server's is."""

    def __init__(self, traffic: Traffic, deployment: Deployment, placement: np.ndarray) -> None:
        # A rank plans four times the layers that it does here.
        super().__init__(deployment, placement, lambda _, seconds: 2 + int(LAYER_STEP * seconds / STEP_SECONDS))
        self._traffic, self._since = traffic, 0

    def take_sample(self, restart: bool) -> Sample:
        now, sample = self.controller.steps, Future()
        rows = self._traffic.steps[min(self._since, now - 1) : now].ravel()
        rows = np.random.default_rng(now).choice(rows, SAMPLED_TOKENS)
        sample.set_result(dict(enumerate(self._traffic.routes[rows].swapaxes(0, 1))))
        self._since = now if restart else self._since
        return sample


def by_us(traffic: Traffic, replicas: int, slots: int = 0, interval: int = 1000) -> Served:
    # The pace after an alarm, for these layers.
    config = EpConfig(eplb_max_moves_per_step=EpConfig.eplb_max_moves_per_step * LENGTHS[PREFILL] // LAYER_STEP)
    config = replace(config, moonep_prefetch_slots=slots, plan=Plan(True, bool(slots), True))
    deployment = Deployment(config, RANKS, 1, COSTS, static=False, interval=interval, links=Links(1))
    layers, experts = traffic.counts.shape[1:]
    replay, times, after = SampledReplay(traffic, deployment, in_order(layers, experts, experts + replicas)), [], []
    for step, counts in enumerate(traffic.counts):
        if step % SCORED == 0:
            times.append(traffic.time(step, replay.holdings.held, "balanced"))
        before = replay.observer.moves
        work = replay.step(counts[None], PREFILL, scored=False)
        after.append((work.after * MODEL.copy_us, replay.observer.moves - before + work.copies.sum()))
    return Served(np.array(times), *np.transpose(after))


def by_sglang(traffic: Traffic, replicas: int, interval: int) -> Iterator[Served]:
    """Yield it under `static` and under `dynamic`. Its planning is not charged, though serving waits for that too."""
    layers, experts = traffic.counts.shape[1:]
    placement, held, after = in_order(layers, experts, experts + replicas), [], np.zeros((2, len(traffic.steps)))
    for step in range(len(traffic.steps)):
        if step and step % interval == 0:
            old, load = placement, traffic.counts[step - interval : step].sum(axis=0)
            placement = sglang_placement(load, ranks=RANKS, redundant=replicas)
            copies = sum(MoveCosts(1, 1, 1).of(*rows, RANKS) for rows in zip(old, placement, strict=True))
            after[:, step] = copies * MODEL.copy_us, arrivals(old, placement, RANKS).sum()
        held.append(placement.reshape(layers, RANKS, -1))
    for dispatch in ("static", "dynamic"):
        yield Served(np.array([traffic.time(n, held[n], dispatch) for n in range(0, len(held), SCORED)]), *after)


def sglangs_best(traffic: Traffic, replicas: int, intervals: tuple[int, ...], start: int) -> tuple[int, Served]:
    runs = [(interval, served) for interval in intervals for served in by_sglang(traffic, replicas, interval)]
    return min(runs, key=lambda run: run[1].time(start))


def changing_shares(tasks: int, steps: int) -> np.ndarray:
    rng, shares, task = np.random.default_rng(1), [], 0
    while len(shares) < steps:
        shares += [0.9 * np.eye(tasks)[task] + 0.1 / tasks] * int(rng.integers(100, 400))
        task = (task + rng.integers(1, tasks)) % tasks
    return np.array(shares[:steps])


def turn(tasks: list[np.ndarray], replicas: int) -> None:
    (before, after), unseen = (320, 280), np.eye(len(tasks))[-1]
    traffic = Traffic(tasks, np.array([(1 - unseen) / (len(tasks) - 1)] * before + [unseen] * after))
    ours, stale = by_us(traffic, replicas), sglangs_best(traffic, replicas, (before,), before)[1]
    fitted = sglangs_best(traffic, replicas, (100,), 500)[1].layers_us[500 // SCORED :].mean()
    for name, theirs in (("as it was", stale.layers_us[before // SCORED :]), ("fitted to the new task", fitted)):
        # Over 16 steps, since one step's tokens vary.
        speeds = np.convolve(theirs / ours.layers_us[before // SCORED :], np.ones(4) / 4, "valid")
        slower = np.flatnonzero(speeds < 1)
        print(
            f"Over SGLang's placement {name}: {speeds.min():.3f} at worst and {speeds[-16:].mean():.3f} in the end, "
            f"and no slower from step {(slower[-1] + 1) * SCORED if len(slower) else 0} of {after}"
        )
    print(f"{ours.moves[before:].sum():.0f} moves after the turn")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kind", choices=("turn", "steady", "changing", "slots"))
    parser.add_argument("tasks", type=Path, nargs="+")
    parser.add_argument("--replicas", type=int, default=32, help="or under `slots`, a rank's share of them as slots")
    parser.add_argument("--steps", type=int, default=1500)
    args = parser.parse_args()
    tasks, start = [np.load(path)["topk_ids"][:, LAYER_STEP // 2 :: LAYER_STEP] for path in args.tasks], 100
    if args.kind == "turn":
        return turn(tasks, args.replicas)
    if args.kind == "steady":
        ours = by_us(Traffic(tasks, np.full((args.steps, len(tasks)), 1 / len(tasks))), args.replicas, interval=200)
        return print("Moves in each 250 steps:", *(int(own.sum()) for own in np.split(ours.moves, args.steps // 250)))
    traffic = Traffic(tasks, changing_shares(len(tasks), args.steps))
    ours = by_us(traffic, args.replicas)
    if args.kind == "changing":
        interval, other = sglangs_best(traffic, args.replicas, INTERVALS, start)
        name = f"SGLang's EPLB at its best interval, of {interval}"
    else:
        name, other = "Slots", by_us(traffic, 0, args.replicas // RANKS)
    return print(
        f"{name}: {other.time(start) / ours.time(start):.3f} times our time with replicas, "
        f"with {other.moves[start:].sum():,.0f} moves and copies against {ours.moves[start:].sum():,.0f}"
    )


if __name__ == "__main__":
    main()
