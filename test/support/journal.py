"""Have a forked server's ranks write down what their controllers are given and decide, and replay that."""

import pickle
from collections import defaultdict
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import torch.distributed as dist

from sglang_ep.balancing.planner import Planner
from sglang_ep.balancing.rank import Rank
from sglang_ep.balancing.replay import Replay


def keep_journal():
    """`prepare` for a forked server. Each rank then appends to a file of its own, after every step."""
    after_step, start, asked = Rank.after_step, Planner.start, []
    take_sample, samples = Rank.take_sample, []

    def start_noted(*args):
        asked.append(pending := start(*args))
        return pending

    def take_sample_noted(*args, **options):
        samples.append(sample := take_sample(*args, **options))
        return sample

    def after_step_noted(rank):
        # The start-up check's steps have a controller of their own.
        if not rank.serving:
            after_step(rank)
            asked[:] = samples[:] = []
            return
        controller, first = rank.controller, rank.holdings.placements.copy()
        step = {
            "phase": controller.phase,
            "updates": controller._updates,
            "baseline": controller.eplb.baseline.placement,
            "counts": rank.step_counts().by_expert.numpy(),
        }
        after_step(rank)
        step |= {"deployment": rank.deployment, "placement before": first, "decided": decided(controller)}
        step["tokens"], samples[:] = samples[-1].result() if samples else {}, []
        with open(f"journal-{dist.get_rank()}.pickle", "ab") as file:
            file.write(pickle.dumps(step | {"plans": [(pending.job, pending.ready) for pending in asked]}))

    Planner.start, Rank.after_step, Rank.take_sample = start_noted, after_step_noted, take_sample_noted


def decided(controller):
    """The placement and the slots, and decode's table."""
    return controller.holdings.held.copy(), controller.holdings.turns.copy()


def read_journals(server):
    """[steps][ranks], for the steps that all have written."""
    journals = []
    for path in sorted(server.folder.glob("journal-*.pickle")):
        journals.append([])
        with path.open("rb") as file, suppress(EOFError, pickle.UnpicklingError):
            while True:
                journals[-1].append(pickle.load(file))
    return list(zip(*journals, strict=False))


def replayed(steps, delay=0):
    """Yields what a replay has decided after each step.

    It is given the steps' counts and samples, SGLang's placement, and for how many steps the server worked on each
    plan, plus `delay`.
    """
    waited = defaultdict(int)
    for step, *_ in steps:
        for index, (_, ready) in enumerate(step["plans"]):
            waited[index] += not ready
    # The last of those steps was the vote's. A plan that was never ready must not be so here.
    lengths = defaultdict(list)
    for index, (job, ready) in enumerate(steps[-1][0]["plans"]):
        lengths[job].append(waited[index] - ready + delay)

    first, updates = steps[0][0], 0
    replay = Replay(first["deployment"], first["placement before"], lambda job, _: (lengths[job] or [1]).pop(0))
    for ranks in steps:
        for _ in range(updates, updates := ranks[0]["updates"]):
            replay.controller.weights_changed()
        replay.controller.eplb.rebalancer.baseline = SimpleNamespace(placement=ranks[0]["baseline"])
        replay.tokens = {layer: tokens for rank in ranks for layer, tokens in rank["tokens"].items()}
        replay.step(np.stack([rank["counts"] for rank in ranks]), ranks[0]["phase"], scored=False)
        yield decided(replay.controller)
