"""The Triton kernels without a GPU: run by the interpreter, and compiled for an H100."""

import subprocess
import sys

import pytest
import torch

from benchmark import bench_kernels
from devtools.h100 import compiling_only
from devtools.interpreter import interpreted
from sglang_ep.kernels.triton import balance, clock
from support import kernel_cases
from support.kernel_cases import JOINT_CASES, Case

CASES = kernel_cases.CASES | JOINT_CASES


@pytest.fixture(scope="module")
def results():
    return interpreted(kernel_cases.run_all, "cpu")


@pytest.mark.parametrize(
    ("name", "split"), [*((name, split) for name in CASES for split in (0, 1)), ("V3 on 32 ranks", 2)]
)
def test_a_kernel_equals_its_numba_twin(results, name, split):
    torch.testing.assert_close(results[name, split], kernel_cases.run(CASES[name], split), rtol=0, atol=0)


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with compiling_only() as launches:
        yield launches


@pytest.mark.parametrize(
    "case",
    [
        Case(0, 8, 256, 32, 32, nodes=4, live=0),
        Case(0, 8, 256, 32, 32, nodes=4, live=0, crossing=6.4, shared=1),
        pytest.param(Case(0, 6, 384, 48, 48, live=0, crossing=1, shared=1), marks=pytest.mark.slow),
        pytest.param(Case(0, 6, 384, 8, 16, rank=-1, counted=(0, 0)), marks=pytest.mark.slow),
        pytest.param(Case(0, 8, 384, 96, 96, nodes=12, live=0), marks=pytest.mark.slow),
    ],
    ids=["V3", "V3, jointly", "V4-Pro on 48 units, jointly", "V4-Pro with no all-to-all", "Kimi-K2 on 96 ranks"],
)
def test_every_kernel_compiles_for_an_h100_once_for_all_batches_and_layers(compiled, case):
    for tokens, layer in ((4096, 0), (1, 1), (17, 1), (70000, 0)):
        balancer, _, which = kernel_cases.build(case, kernels=balance)
        for split in (False, True):
            balancer.rewrite(layer, torch.zeros(tokens, case.top_k, dtype=torch.int32), which, prefill=split)
    binaries = {binary.hash: binary for binary in compiled}.values()
    expected = ["_look_up", *(["choose_jointly"] if case.crossing else ["count_routes", "split_routes"])]
    assert sorted(binary.name for binary in binaries if binary.asm["cubin"]) == expected
    for binary in binaries:
        assert ".local" not in binary.asm["ptx"], f"{binary.name} keeps an array in local memory"
        assert binary.metadata.shared <= 227 * 1024, "an H100 has no more shared memory for a program"
        for inexact in ("fma.", "div.full", "div.approx", "sqrt.approx", "rcp.approx"):
            assert inexact not in binary.asm["ptx"], f"{binary.name} would not round as its twin does"


def test_the_clock_compiles_for_an_h100_once_and_reads_its_timer(compiled):
    times = torch.zeros(64, dtype=torch.int64)
    for view, index, sign in ((times, 16, 0), (times[1:], 1, 1), (times, 7, -1)):
        clock.stamp(view, index, sign)
    (binary,) = {binary.hash: binary for binary in compiled}.values()
    assert binary.asm["ptx"].count("%globaltimer") == 1


@pytest.mark.slow
def test_the_balancer_imports_without_sglang():
    modules = "sglang_ep.kernels.triton.balance, sglang_ep.balancing.balancer"
    code = f"import sys; sys.modules['sglang'] = None; import {modules}"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_the_gpu_benchmarks_contenders_all_keep_each_routes_expert():
    placement, ids, contenders = bench_kernels.contenders(16, 8, "cpu")
    assert set(contenders) == {"joint", "joint with Waterfill", "split", "table", "static", "dynamic"}
    for contender in contenders.values():
        assert placement[contender()].tolist() == ids.tolist()
