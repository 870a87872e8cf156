"""The Triton kernels without a GPU: run by the interpreter, and compiled for an H100."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from benchmark import bench_kernels
from devtools.interpreter import interpreted
from sglang_ep.kernels import reference
from sglang_ep.kernels import triton as kernels
from support import kernel_cases


@pytest.fixture(scope="module")
def results():
    return interpreted(lambda: (kernel_cases.run_all("cpu"), kernel_cases.long_sum("cpu")))


@pytest.mark.parametrize("shape", kernel_cases.SHAPES)
@pytest.mark.parametrize("kernel", kernel_cases.KERNELS)
def test_a_kernel_equals_its_reference(results, kernel, shape):
    torch.testing.assert_close(*results[0][kernel, shape])


def test_the_combine_adds_in_float32(results):
    assert results[1] == 264


def test_the_references_line_routes_up_by_id_and_then_in_order():
    ids = torch.tensor([[1, 0], [-1, 1], [0, 1]]).repeat(100, 1)
    counted = reference.count_routes(ids, 2)
    assert counted.totals.tolist() == [200, 300, 0]
    starts, ends, addresses = (torch.tensor(values).int() for values in ([0, 200], [200, 450, 500], [7, 8, 9]))
    assigned = reference.assign_routes(counted, starts, ends, addresses)
    assert (assigned[ids == 0].tolist(), assigned[ids == 1].tolist()) == ([7] * 200, [8] * 250 + [9] * 50)
    assert reference.first_visits(torch.tensor([[5, -1, 0, 4]]), 4).tolist() == [[1, -1, 0, -1]]


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    """Launches compile for sm_90, with the specialisations that their arguments call for, and do not run."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    h100 = SimpleNamespace(
        get_current_device=lambda: "h100",
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    monkeypatch.setattr(driver, "_active", h100)
    binaries, launch = {}, triton.JITFunction.run

    def compile_only(kernel, *args, warmup, **options):
        binary = launch(kernel, *args, warmup=True, **options)
        binaries[binary.hash] = binary

    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    return binaries


def launch_all(tokens, top_k, slots, hidden):
    ids, weights = torch.zeros(tokens, top_k, dtype=torch.int32), torch.zeros(tokens, top_k)
    plan = torch.zeros(slots + 2 * tokens, dtype=torch.int32).split([slots, tokens, tokens])
    counted = kernels.count_routes(ids, slots)
    kernels.first_visits(kernels.assign_routes(counted, *plan), slots // 8 + 2)
    for dtype, scales in ((torch.bfloat16, None), (torch.float8_e4m3fn, torch.empty(tokens, hidden // 128))):
        rows = torch.empty(tokens, hidden, dtype=dtype)
        places = kernels.gather_rows(counted, plan[0], rows, rows, scales, scales)
    kernels.weighted_sum(torch.empty(tokens, hidden, dtype=torch.bfloat16), places, weights)
    kernels.look_up(ids, torch.zeros(slots, 17, dtype=torch.int32), torch.zeros(slots, dtype=torch.int32), tokens % 8)


@pytest.mark.parametrize(("top_k", "slots", "hidden"), [(8, 288, 7168), (6, 416, 7168)], ids=["V3", "V4-Pro"])
def test_every_kernel_compiles_for_an_h100_once_for_all_batch_sizes(compiled, top_k, slots, hidden):
    launch_all(4096, top_k, slots, hidden)
    first = dict(compiled)
    names = {binary.name for binary in first.values() if binary.asm["cubin"]}
    assert names == {"_count", "_assign", "_first_visits", "_gather", "_weighted_sum", "_look_up"}
    for binary in first.values():
        assert ".local" not in binary.asm["ptx"], f"{binary.name} keeps an array in local memory"
        if binary.name in ("_gather", "_weighted_sum"):
            assert "ld.global.v4.b32" in binary.asm["ptx"], "hidden states are not read 16 bytes at a time"
            assert "st.global.v4.b32" in binary.asm["ptx"], "hidden states are not written 16 bytes at a time"
    for tokens in (1, 17):
        launch_all(tokens, top_k, slots, hidden)
    assert compiled.keys() == first.keys()


@pytest.mark.slow
def test_the_kernels_import_without_sglang():
    code = "import sys; sys.modules['sglang'] = None; import sglang_ep.kernels.triton"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_the_gpu_benchmarks_cases_are_runnable_and_count_their_bytes():
    cases = {case.name: case for case in bench_kernels.cases(16, 2, 128, "cpu")}
    assert {name.partition(",")[0] for name in cases} == set(kernel_cases.KERNELS)
    assert all(len(case.run(reference)) for case in cases.values())
    places = cases["gather_rows, BF16"].run(reference)
    assert (
        cases["gather_rows, BF16"].nbytes == cases["weighted_sum"].nbytes == (len(places) + (places >= 0).sum()) * 256
    )
