"""Test and time all that needs only one GPU: `make test-one-gpu`, with pytest, torch, Triton and Numba installed.

The slots' tests also run with no GPU, on the CPU's pages and thread, at a small size.
"""

import multiprocessing
import time

import numpy as np
import pytest
import torch

from sglang_ep.balancing.moonep import peer_slots
from sglang_ep.kernels.choice import clock_for
from sglang_ep.kernels.cpu import audit as audit_twins
from support import audit_cases, kernel_cases, one_device
from support.kernel_cases import CASES, JOINT_CASES, Case

ON_GPU = bool(torch.cuda.device_count())
DEVICE, LAYOUT = (torch.device("cuda", 0), one_device.V3) if ON_GPU else (torch.device("cpu"), one_device.SMALL)
FULL_SIZE = [
    Case(4096, 8, 256, 32, 32, rank=5, nodes=4, live=4000, crossing=6.4, shared=1),
    Case(4096, 8, 256, 32, 32, rank=5, nodes=4, live=4000),
    Case(20000, 8, 384, 96, 96, rank=50, nodes=12),
]

needs_a_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


@needs_a_gpu
def test_the_audits_kernels_equal_their_numba_twins():
    twins = audit_cases.checksums(audit_twins, "cpu"), audit_cases.tallies(audit_twins, "cpu")
    assert audit_cases.on_triton(DEVICE) == twins


@needs_a_gpu
@pytest.mark.parametrize("split", [False, True], ids=["table", "split"])
@pytest.mark.parametrize(
    "case", [*(CASES | JOINT_CASES).values(), *FULL_SIZE], ids=[*CASES, *JOINT_CASES, "V3, jointly", "V3", "Kimi-K2"]
)
def test_a_kernel_equals_its_numba_twin(case, split):
    torch.testing.assert_close(kernel_cases.run(case, split, "cuda"), kernel_cases.run(case, split), rtol=0, atol=0)


@needs_a_gpu
@pytest.mark.parametrize("split", [False, True], ids=["table", "split"])
def test_a_captured_rewrite_follows_the_batch_the_padding_and_the_placement(split):
    (balancer, ids, tokens), (twin, *_) = (kernel_cases.build(FULL_SIZE[0], device) for device in ("cuda", "cpu"))
    balancer.rewrite(1, ids, tokens, prefill=split)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        rows = balancer.rewrite(1, ids, tokens, prefill=split).rows

    ids.copy_(ids.flip(0))
    tokens.live.fill_(1234)
    for each in (balancer, twin):
        each.place(np.array([1]), twin.placements[:1])
        each.clear_counts()
    graph.replay()
    assert torch.equal(
        rows.cpu(), twin.rewrite(1, ids.cpu(), tokens._replace(live=tokens.live.cpu()), prefill=split).rows
    )
    torch.testing.assert_close(balancer.step_counts(), twin.step_counts(), check_device=False)


@needs_a_gpu
@pytest.mark.parametrize(
    ("tokens", "ours"), [(4096, "joint with Waterfill"), (64, "joint with Waterfill"), (4096, "split"), (128, "table")]
)
def test_and_time_the_kernels_beside_sglangs_maps(tokens, ours):
    from benchmark.bench_kernels import contenders, timings

    placement, ids, functions = contenders(tokens, 32, "cuda")
    for function in functions.values():
        assert np.array_equal(placement[function().cpu()], ids.cpu())
    print(f"\n{tokens} tokens on 32 ranks: {timings(functions, ours)}")


def test_the_clock_times_what_the_device_does_between_two_stamps():
    times, stamp = torch.zeros(2, dtype=torch.int64, device=DEVICE), clock_for(DEVICE)
    stamp(times, 0, 0)
    torch.get_device_module(DEVICE).synchronize()
    started = time.perf_counter_ns()
    stamp(times, 1, -1)
    one_device.pause(DEVICE)
    stamp(times, 1, 1)
    untouched, taken = times.tolist()
    assert untouched == 0
    assert 1e7 < taken < time.perf_counter_ns() - started


@needs_a_gpu
def test_and_time_the_clock_in_a_graph_whose_replays_are_queued_ahead():
    times, stamp = torch.zeros(2, dtype=torch.int64, device=DEVICE), clock_for(DEVICE)
    stamp(times, 0, 0)
    graph, (start, end) = torch.cuda.CUDAGraph(), (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.graph(graph):
        stamp(times, 0, -1)
        one_device.pause(DEVICE)
        for sign in (-1, 1) * 50:
            stamp(times, 1, sign)
        stamp(times, 0, 1)
    graph.replay()
    copies = []
    start.record()
    for _ in range(3):
        times.zero_()
        graph.replay()
        copies.append(times.clone())
    end.record()
    assert not end.query(), "the host has waited"
    whole, empty = torch.stack(copies).sum(dim=0).tolist()
    assert whole / 1e6 == pytest.approx(start.elapsed_time(end), rel=0.05)
    print(f"\nA stamp in a graph takes {empty / 150 / 1e3:.2f} us")


def test_two_sets_of_pages_are_needed(monkeypatch):
    monkeypatch.setattr(peer_slots, "SETS", 1)
    rows, shapes = LAYOUT
    assert one_device.Ranks((type(rows)(2, 3, rows.prefetch), shapes), DEVICE).step(0, late="experts") > 0


def test_and_time_a_copy_between_two_processes_through_the_copy_engines(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    results = (context := multiprocessing.get_context("spawn")).Queue()
    arguments = tmp_path / "store", DEVICE, LAYOUT, results
    processes = [
        context.Process(target=one_device.read_a_peer, args=(rank, *arguments), daemon=True) for rank in (0, 1)
    ]
    for process in processes:
        process.start()
    wrong, rates = zip(*(results.get(timeout=120) for _ in processes), strict=True)
    assert wrong == (0, 0)
    print(f"\nReading another process's experts on the same device: {min(rates) / 1e9:.1f} GB/s")


@pytest.fixture(scope="module")
def ranks():
    """On a GPU these take 46 GB."""
    return one_device.Ranks(LAYOUT, DEVICE)


def test_all_but_two_layers_slots_take_no_memory_and_the_homes_are_kept(ranks):
    rows, shapes = LAYOUT
    slots = rows.prefetch * sum(np.prod(shape) for shape in shapes)
    assert 0.7 < ranks.paged[0].saved_bytes / ((one_device.LAYERS - 2) * slots) <= 1
    for layer, index in np.ndindex(one_device.LAYERS, len(shapes)):
        homes = ranks.tensors[1][layer][index][: rows.placed].flatten(1)
        expected = one_device.value_of(layer, ranks.resident[1], index).tolist()
        assert homes.amin(dim=1).tolist() == homes.amax(dim=1).tolist() == expected


@pytest.mark.parametrize("late", ["copies", "experts"])
def test_a_slot_is_neither_read_before_its_copy_has_landed_nor_overwritten_in_use(ranks, late):
    assert [ranks.step(rank, late) for rank in range(ranks.rows.ranks)] == [0] * ranks.rows.ranks


def test_experts_that_did_not_wait_would_be_caught(ranks):
    assert ranks.step(0, late="copies", waits=False) > 0


def test_and_time_a_step_of_copies(ranks):
    started = time.perf_counter()
    assert not any(ranks.step(rank) for rank in range(ranks.rows.ranks))
    each = (time.perf_counter() - started) / ranks.rows.ranks / one_device.LAYERS
    print(f"\nFilling and reading a layer's slots from the same device, with the host's work: {each * 1e6:.0f} us")
