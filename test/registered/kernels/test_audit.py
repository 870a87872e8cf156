"""The audit's kernels: what they find, and that Triton's agree with Numba's and compile for an H100."""

import pytest
import torch

from devtools.h100 import compiling_only
from devtools.interpreter import interpreted
from sglang_ep.balancing.audit import as_words
from sglang_ep.kernels.audit import WrongRoute
from sglang_ep.kernels.cpu import audit as on_cpu
from sglang_ep.kernels.triton import audit as on_gpu
from support import audit_cases
from support.audit_cases import EXPERTS, LAYER


def checksums(tensor):
    sums = torch.zeros(len(tensor), dtype=torch.int64)
    on_cpu.add_checksums(as_words(tensor), torch.arange(len(tensor)), sums)
    return sums.tolist()


def test_a_wrong_route_is_named_and_padding_is_not_checked():
    ids, found = audit_cases.routes()[0], audit_cases.tallies(on_cpu, "cpu")
    assert (found["none"], found["padding"]) == ([149 * 4, 0], [70 * 4, 0])
    assert {name: WrongRoute.unpack(wrong) for name, (_, wrong) in found.items() if wrong} == {
        "an empty row": (LAYER, ids[149, 2], EXPERTS, -1),
        "no row": (LAYER, ids[70, 0], -1, -1),
        "past the last row": (LAYER, ids[0, 1], -1, -1),
        "the shared expert": (LAYER, EXPERTS, 0, EXPERTS - 1),
    }


LAYOUTS = {
    "plain": lambda values: values.bfloat16(),
    "transposed": lambda values: values.mT.contiguous().mT,
    "with gaps": lambda values: values[:, :, :3],
    "experts interleaved": lambda values: values.permute(1, 2, 0).contiguous().permute(2, 0, 1),
    "an odd number of bytes": lambda values: values[:, 0, :3].to(torch.float8_e4m3fn),
    "one value": lambda values: values[:, 0, 0].bfloat16(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_checksum_shows_any_one_change_in_its_own_row_alone(layout):
    tensor = LAYOUTS[layout](torch.randn(5, 4, generator=torch.Generator().manual_seed(0)).repeat(3, 1, 1))
    (whole,) = set(checksums(tensor))
    for index in torch.ones(tensor.shape[1:]).nonzero().tolist():
        value = tensor[1, *index].clone()
        tensor[1, *index] = value.float() * -1
        assert [each == whole for each in checksums(tensor)] == [True, False, True]
        tensor[1, *index] = value


def test_a_checksum_shows_two_lines_exchanged_even_if_their_sums_are_equal():
    scales = torch.tensor([[1.0, 2.0, 4.0], [2.0, 4.0, 1.0]])
    assert len(set(checksums(torch.stack((scales, scales.flip(0)))))) == 2


def test_the_triton_kernels_equal_their_numba_twins():
    twins = audit_cases.checksums(on_cpu, "cpu"), audit_cases.tallies(on_cpu, "cpu")
    assert interpreted(audit_cases.on_triton, "cpu") == twins


def test_each_kernel_compiles_for_an_h100_once_for_all_batches_and_layers(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    (ids, rows, held), tally = audit_cases.routes(), torch.zeros(3, dtype=torch.int64)
    with compiling_only() as launches:
        for tokens, layer in ((128, 0), (1, 1), (17, 16)):
            on_gpu.check_routes(ids[layer:][:tokens], rows[:tokens], held[layer % 3], held, tally, layer, EXPERTS)
            on_gpu.add_checksums(torch.zeros(3, 4096, dtype=torch.int32), tally[layer % 3 :], tally[layer % 3 :])
    binaries = {binary.hash: binary for binary in launches}.values()
    assert sorted(binary.name for binary in binaries if binary.asm["cubin"]) == ["_add_checksums", "_check_routes"]
