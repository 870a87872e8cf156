"""A server with the default interval and costs, whose traffic turns to a task that it has never had."""

import numpy as np
import pytest

from devtools.server import DP_ATTENTION, serve
from support.oracle import SMALL_MODEL, Oracle, generate
from support.replaying import write_replaying_model

pytestmark = pytest.mark.slow

WORDS, EXPERTS = 256, 16
FLAGS = (*DP_ATTENTION, *SMALL_MODEL, "--moe-a2a-backend", "deepep", "--disable-radix-cache")
FLAGS += ("--enable-eplb", "--eplb-algorithm", "incremental")


def routes_of_task(liked, seed):
    scores = np.random.default_rng(seed).gumbel(size=(WORDS, 4, EXPERTS)) + 2.5 * np.isin(np.arange(EXPERTS), liked)
    return np.argsort(-scores)[..., :3]


def test_within_100_steps_of_a_turn_it_is_balanced_again_and_ahead_of_sglangs_eplb(tmp_path):
    # The first task suits the experts in order. The second's are all on the first rank.
    routes = np.concatenate((routes_of_task([0, 1, 8, 9], 0), routes_of_task([2, 3, 4, 5], 1)))
    model, rng = write_replaying_model(routes, tmp_path, hidden=128, width=64), np.random.default_rng(0)

    def prompts(task):
        return (task * WORDS + rng.integers(2, WORDS, (2, 200))).tolist()

    def serve_steps(task, steps):
        """Returns the balancedness over those steps: ours, and the baseline's."""
        before = server.state()["balance"]["prefill"]
        while (after := server.state()["balance"]["prefill"])["steps"] < before["steps"] + steps:
            generate(server, prompts(task), 1)
        mean = after["mean_load"] - before["mean_load"]
        return [mean / (after[peak] - before[peak]) for peak in ("peak_as_computed", "peak_as_baseline")]

    with serve(model, FLAGS, forked=True) as server:
        serve_steps(0, 40)
        at_first, _ = serve_steps(1, 6)
        serve_steps(1, 80)
        ours, baseline = serve_steps(1, 10)
        Oracle(model).check(server, prompts(1), 2)
    assert max(at_first, baseline) < 0.75 < 0.9 < ours
