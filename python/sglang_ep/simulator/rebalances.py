"""The placements that a timeline is served with, step by step, and the moves that lead from each to the next."""

from bisect import bisect_right
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.replay.replay import Replay
from sglang_ep.planning.metrics import arrivals
from sglang_ep.planning.transfers import layer_moves, link_time
from sglang_ep.simulator.planned import by_sglangs_rule
from sglang_ep.simulator.traffic import Timeline


class Moved(NamedTuple):
    """The moves that follow one step. began: the step after which their plan was started.

    link_time: how long they hold serving up, in copies within a node. placement: [layers, slots] after them.
    """

    step: int
    began: int
    moves: int
    link_time: float
    placement: np.ndarray


@dataclass
class Placements:
    """first: [layers, slots] the one that the server starts from."""

    first: np.ndarray
    moved: list[Moved] = field(default_factory=list)

    def at(self, step: int) -> np.ndarray:
        """Return the one that serves a step, which is counted from 0."""
        done = bisect_right(self.moved, step - 1, key=lambda each: each.step)
        return self.moved[done - 1].placement if done else self.first


def by_sglang(deployment: Deployment, first: np.ndarray, timeline: Timeline) -> Placements:
    """Rebalance as SGLang's EPLB does: from scratch, and one layer after another between the same two steps."""
    ranks, node_size, interval, found = deployment.ranks, deployment.node_size, deployment.interval, Placements(first)
    for end in range(interval, timeline.length + 1, interval):
        load, old = timeline.routes(end - interval, end), found.at(end)
        new = by_sglangs_rule(load, first.shape[1] - load.shape[1], deployment, deployment.groups)
        moves = [layer_moves(*rows, ranks, node_size) for rows in zip(old, new, strict=True)]
        time = sum(link_time(own, node_size, deployment.costs.far) for own in moves)
        found.moved.append(Moved(end - 1, end - 1, int(arrivals(old, new, ranks).sum()), time, new))
    return found


def by_controller(replay: Replay, timeline: Timeline) -> Placements:
    """Serve the timeline with the server's own controller, until the last rebalance that it has begun has ended.

    Once the load's own steps have run out, those in which nothing is planned or moved are passed over.
    """
    controller, found, began = replay.controller, Placements(replay.holdings.placements.copy()), 0
    assert controller.eplb
    while (busy := controller.eplb.planning or not controller.eplb.settled) or controller.steps < timeline.length:
        passed = min(timeline.stride, timeline.length - controller.steps) - 1
        if passed > 0 and not busy and controller.steps >= timeline.followed:
            routes = timeline.routes(controller.steps, controller.steps + passed)
            replay.pass_over(routes, passed, timeline.phase_of(routes / passed))
        step, moves = controller.steps, replay.observer.moves
        began, counts = began if busy else step, timeline.step(step)
        work = replay.step(counts[None], timeline.phase_of(counts), scored=False, tokens=timeline.own_tokens(step))
        if work.after or replay.observer.moves > moves:
            placement = replay.holdings.placements.copy()
            found.moved.append(Moved(step, began, replay.observer.moves - moves, float(work.after), placement))
    return found
