"""Shadow mode's replay, which runs in a process of its own."""

import os
import signal
import time
from contextlib import suppress
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil
import pytest
import torch

from sglang_ep.balancing import jobs
from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.replay import process
from sglang_ep.balancing.replay.replay import Replay
from sglang_ep.balancing.replay.shadow import Shadow
from sglang_ep.config import EpConfig, Plan
from sglang_ep.planning.cost.model import gpu_costs
from support.planners import plan_in_one_step

RANKS, STEPS = 16, 12
DEPLOYMENT = Deployment(EpConfig(ep_mode="shadow", plan=Plan(balanced=True)), RANKS, 2, gpu_costs(2))
PLACEMENT = np.tile(np.arange(288) % 256, (58, 1))
RNG = np.random.default_rng(0)
COUNTS = RNG.multinomial(32768, RNG.dirichlet(np.ones(256), 58), (RANKS, 58)).astype(np.int32)


def replays():
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            found += [child] * (process.__name__ in child.cmdline())
    return found


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def shadowed():
    """The first rank's `Shadow`, with the other ranks' counts played here, and its observer."""
    observer, sums = mock.Mock(), SimpleNamespace(gather=lambda _, then: then(COUNTS))
    shadow = Shadow(DEPLOYMENT, PLACEMENT, sums, observer, by_source=True, replays=True)
    yield lambda: shadow.add(torch.empty(0), "prefill"), observer
    shadow.stop()
    wait_for(lambda: not replays())


def test_the_replay_gives_the_same_figures_and_takes_next_to_none_of_the_servers_time(shadowed):
    (step, observer), replay = shadowed, Replay(DEPLOYMENT, PLACEMENT, plan_in_one_step)
    routes, started = replay.step(COUNTS, "prefill").routes, time.process_time()
    replay.step(COUNTS, "prefill")
    in_this_process, started = time.process_time() - started, time.process_time()
    for _ in range(STEPS):
        step()
    wait_for(lambda: observer.shadowed.call_count == STEPS)
    assert (time.process_time() - started) / STEPS < 0.1 * in_this_process
    assert observer.shadowed.call_args.args == ("prefill", 1, routes.mean(axis=1).sum(), routes.max(axis=1).sum())


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_replay_that_dies_or_blocks_is_replaced(shadowed, fault, monkeypatch):
    step, observer = shadowed
    step()
    wait_for(lambda: observer.shadowed.called)
    # Only the first deadline is short, since the next process has to start within its own.
    monkeypatch.setattr(jobs, "deadline", lambda missed: 60 if missed or fault == signal.SIGKILL else 0.2)
    os.kill((first := replays()[0]).pid, fault)
    step()
    wait_for(lambda: not first.is_running())
    step()
    wait_for(lambda: observer.shadowed.call_count == 2)
    assert [call.args[0] for call in observer.late.call_args_list] == ["shadow"] * (fault == signal.SIGSTOP)
