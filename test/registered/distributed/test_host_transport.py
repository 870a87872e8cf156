"""The Unix-socket transport by itself. test_moe_layer.py runs whole layers over it."""

import socket
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from devtools.ranks import run_ranks
from sglang_ep.layers.moe.host_transport import HostTransport

RANKS = 3


def message(source, target):
    """More bytes than a socket buffers, and more tensors than one system call takes."""
    generator = torch.Generator().manual_seed(source * RANKS + target)
    return [
        torch.randn(300_000 + source, generator=generator),
        torch.empty(0, 4),
        torch.randn(5, 3, generator=generator).bfloat16(),
        torch.tensor(source),
        torch.randn(1, 7, generator=generator)[:, target],
        *torch.randn(1500, 2, generator=generator),
    ]


def arrives_whole(transport):
    """For each peer, whether its message did, with all ranks sending at once."""
    rank = transport.rank
    peers = [peer for peer in range(RANKS) if peer != rank]
    arrived = {peer: [torch.zeros_like(tensor) for tensor in message(peer, rank)] for peer in peers}
    transport.exchange(
        [(peer, tensor) for peer in peers for tensor in message(rank, peer)],
        [(peer, tensor) for peer in peers for tensor in arrived[peer]],
    )
    return [all(map(torch.equal, arrived[peer], message(peer, rank))) for peer in peers]


def with_an_early_caller():
    """Each rank's listener gets a connection from a process that it does not await: its own."""
    gather = dist.all_gather_object
    with socket.socket(socket.AF_UNIX) as caller:

        def call_then_gather(gathered, own, group):
            caller.connect(own[0])
            gather(gathered, own, group)

        with patch.object(dist, "all_gather_object", call_then_gather):
            transport = HostTransport(dist.group.WORLD)
        return arrives_whole(transport)


def error_of(transport, sends=(), receives=()):
    try:
        transport.exchange(sends, receives)
    except (RuntimeError, ValueError) as error:
        return f"{type(error).__name__}: {error}"


def faults():
    """Rank 1 is at fault, and rank 0 reports."""
    rank, errors = dist.get_rank(), {}
    from_one, to_one = {"receives": [(1, torch.zeros(4))]}, {"sends": [(1, torch.zeros(4))]}

    transport = HostTransport(dist.group.WORLD)
    if rank == 0:
        errors["strided"] = error_of(transport, sends=[(1, torch.zeros(4, 2)[:, 0])])
        errors["short"] = error_of(transport, **from_one)
    elif rank == 1:
        transport.exchange([(0, torch.zeros(3))], [])
    dist.barrier()

    transport = HostTransport(dist.group.WORLD)
    dist.barrier()
    if rank == 1:
        del transport
    dist.barrier()
    if rank == 0:
        errors["gone, receiving"], errors["gone, sending"] = (error_of(transport, **way) for way in (from_one, to_one))

    transport = HostTransport(dist.group.WORLD, timeout=0.05)
    if rank == 0:
        errors["silent"] = error_of(transport, **from_one)
    dist.barrier()
    return errors


def run_all():
    transport = HostTransport(dist.group.WORLD)
    return {"whole": arrives_whole(transport) + arrives_whole(transport), "caller": with_an_early_caller(), **faults()}


@pytest.fixture(scope="module")
def world():
    return run_ranks(RANKS, run_all)


def test_large_messages_of_many_tensors_cross_both_ways_at_once(world):
    assert [rank["whole"] for rank in world] == [[True] * 4] * RANKS


def test_a_caller_that_is_not_an_awaited_rank_takes_no_ranks_place(world):
    assert [rank["caller"] for rank in world] == [[True] * 2] * RANKS


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("strided", "ValueError: Only contiguous tensors"),
        ("short", "RuntimeError: The ranks are out of step: rank 1 sent 12 bytes, not 16"),
        ("gone, receiving", "LostPeerError: Rank 1 of the expert-parallel group has closed"),
        ("gone, sending", "LostPeerError: Rank 1 of the expert-parallel group has closed"),
        ("silent", "LostPeerError: Ranks [1] of the expert-parallel group did not answer in 0.05 s"),
    ],
)
def test_a_fault_is_an_error_that_names_it(world, fault, error):
    assert world[0][fault].startswith(error)
