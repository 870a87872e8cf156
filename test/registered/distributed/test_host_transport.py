"""The all-to-all through shared pages, against gloo's."""

import time
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist

from devtools.ranks import run_ranks
from sglang_ep.distributed.transport import HostTransport, Transport

RANKS = 3


def exchange_in_turn(transport):
    """The ranks take turns at being slow, so that one runs as far ahead as it can."""
    rng, results = np.random.default_rng(transport.rank), []
    for step in range(30):
        sent = (rng.integers(0, 50, RANKS) * (rng.random(RANKS) < 0.7) * (step % 7 > 0)).tolist()
        values = torch.rand(sum(sent), 4, generator=torch.Generator().manual_seed(RANKS * step + transport.rank))
        time.sleep(0.002 * (step // 3 % RANKS == transport.rank))
        results.append(transport.all_to_all([values.bfloat16(), torch.full((sum(sent), 1), step)], sent))
    return results


def without_a_peer(leaves):
    transport = HostTransport(dist.group.WORLD, timedelta(seconds=0.3))
    if transport.rank == 2:
        for peer in transport._peers.values() if leaves else ():
            peer.close()
        return dist.barrier()
    with pytest.raises(ConnectionError) as raised:
        transport.all_to_all([torch.zeros(RANKS, 1)], [1] * RANKS)
    dist.barrier()
    return str(raised.value)


def run_all():
    results = [exchange_in_turn(kind(dist.group.WORLD)) for kind in (HostTransport, Transport)]
    return results, without_a_peer(leaves=False), without_a_peer(leaves=True)


@pytest.fixture(scope="module")
def world():
    return run_ranks(RANKS, run_all)


def test_every_rank_gets_what_gloo_would_bring(world):
    for (ours, gloos), *_ in world:
        torch.testing.assert_close(ours, gloos, rtol=0, atol=0)


def test_a_peer_that_is_silent_or_gone_is_named(world):
    _, silent, gone = world[0]
    assert all("rank 0 could not exchange tokens with rank 2" in message for message in (silent, gone))
    assert ("within 0.3 s" in silent, "within" in gone) == (True, False)
