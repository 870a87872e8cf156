"""The placements that a load is served with, and what it takes to get from each to the next."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.replay.replay import Replay
from sglang_ep.balancing.windows import PREFILL
from sglang_ep.config import EpConfig
from sglang_ep.planning.metrics import arrivals
from sglang_ep.planning.placement.eplb_rule import eplb_rule
from sglang_ep.planning.transfers import layer_moves, link_time
from sglang_ep.simulator.traffic import Period


class Rebalanced(NamedTuple):
    """The end of one period. placement: [layers, slots] the next. steps: those after which experts move.

    link_time: how long the moves hold serving up, in copies within a node.
    """

    placement: np.ndarray
    moves: int = 0
    steps: int = 0
    link_time: float = 0.0

    def with_more(self, moves: float, link_time: float, ranks: int) -> "Rebalanced":
        """Add moves, which all ranks are taken to share evenly, at the default pace."""
        steps = self.steps + math.ceil(moves / ranks / EpConfig.eplb_max_moves_per_step)
        return Rebalanced(self.placement, self.moves + round(moves), steps, self.link_time + link_time)


def by_sglang(deployment: Deployment, current: np.ndarray, period: Period) -> Rebalanced:
    """Rebalance as SGLang's EPLB does: from scratch, and one layer after another between the same two steps."""
    ranks, node_size, load = deployment.ranks, deployment.node_size, period.window.sum(axis=0)
    redundant = current.shape[1] - load.shape[1]
    planned = eplb_rule(load, ranks=ranks, redundant=redundant, nodes=deployment.nodes, groups=deployment.groups)
    moves = [layer_moves(old, new, ranks, node_size) for old, new in zip(current, planned, strict=True)]
    time = sum(link_time(own, node_size, deployment.costs.far) for own in moves)
    return Rebalanced(planned, int(arrivals(current, planned, ranks).sum()), 1, time)


def by_controller(deployment: Deployment, current: np.ndarray, period: Period) -> Rebalanced:
    """Give a controller the period's load, and step it until its rebalance has ended or been skipped."""
    # A load that is shorter than the interval has to repay only its share of the moves.
    costs = deployment.costs._replace(move=deployment.costs.move * period.window_steps / deployment.interval)
    replay = Replay(replace(deployment, costs=costs, interval=period.window_steps), current, lambda *_: 1)
    steps = np.diff(np.linspace(0, period.window_steps, len(period.window) + 1, dtype=np.int64))
    for routes, length in zip(period.window, steps.tolist(), strict=True):
        replay.pass_over(routes, length, PREFILL)
    observer, no_routes, time = replay.observer, np.zeros_like(period.window[:1]), 0.0
    while not observer.last_rebalance and not observer.last_skip:
        time += float(replay.step(no_routes, PREFILL, scored=False).after)
    done = observer.last_rebalance or {}
    return Rebalanced(replay.holdings.placements, int(done.get("moves") or 0), int(done.get("steps") or 0), time)
