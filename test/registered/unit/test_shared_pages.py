"""Tensors that have some of their pages in common."""

from types import SimpleNamespace

import pytest
import torch
from cuda.bindings import driver

from sglang_ep.layers.moe.moonep.pages import CudaPages, HostPages
from sglang_ep.layers.moe.moonep.shared_memory import share_slots
from sglang_ep.layers.moe.rows import Rows

MIB = 2**20


@pytest.mark.parametrize("row", [2048, 2500], ids=["whole pages", "parts of pages"])
def test_layers_share_their_slots_in_turn_and_no_other_row(row):
    # Three placed rows, two slots, and a fused shared expert's row.
    layers = [[torch.full((6, row // 4, 4), float(layer)).mT, torch.full((6,), float(layer))] for layer in range(5)]
    views = [tensors[0].mT.view(torch.int32) for tensors in layers]
    saved = share_slots(layers, Rows(2, 3, 2), HostPages())
    assert saved == 3 * (16384 if row == 2048 else 4 * HostPages.size)

    for tensor in layers[2]:
        tensor[3:5] = -1
    for layer, (weight, scale) in enumerate(layers):
        assert (weight[[0, 1, 2, 5]] == layer).all()
        assert (weight[3:5] == -1).any() == (layer % 2 == 0)
        assert (scale == -1).any() == (layer == 2)
        assert torch.equal(views[layer], weight.mT.view(torch.int32)), "a runner's own view was left behind"


@pytest.fixture
def calls(monkeypatch):
    """The driver's functions are stood in for. Its structures and constants are the installed ones."""
    seen, handles = [], iter(range(100, 200))
    answers = {
        "cuMemGetAllocationGranularity": lambda: [2 * MIB],
        "cuMemCreate": lambda: [next(handles)],
        "cuMemAddressReserve": lambda: [driver.CUdeviceptr(1024 * MIB)],
        "cuMemMap": list,
        "cuMemSetAccess": list,
    }
    for name, answer in answers.items():
        arguments = getattr(driver, name).__code__.co_argcount

        def stand_in(*args, name=name, answer=answer, arguments=arguments):
            assert len(args) == arguments
            seen.append((name, *args))
            return driver.CUresult.CUDA_SUCCESS, *answer()

        monkeypatch.setattr(driver, name, stand_in)
    monkeypatch.setattr(torch, "as_tensor", lambda array, device: SimpleNamespace(**array.__cuda_array_interface__))
    return seen


@pytest.mark.parametrize("last", [0, 28], ids=["slots last", "a shared expert last"])
def test_on_a_gpu_whole_allocations_are_mapped_end_to_end(calls, last):
    pages = CudaPages(torch.device("cuda", 3))
    tensor = pages.allocate((952 + last) * MIB, pages.create(56 * MIB), 896 * MIB, 952 * MIB)
    assert (tensor.shape, tensor.data) == (((952 + last) * MIB,), (1024 * MIB, False))
    created = [call[1:3] for call in calls if call[0] == "cuMemCreate"]
    assert [(size // MIB, memory.location.id) for size, memory in created] == [(56, 3), (896, 3), (28, 3)][
        : 2 + bool(last)
    ]
    mapped = [(call[1] // MIB - 1024, call[2] // MIB, call[4]) for call in calls if call[0] == "cuMemMap"]
    assert mapped == [(0, 896, 101), (896, 56, 100), (952, 28, 102)][: 2 + bool(last)]
    name, address, size, (access,), _ = calls[-1]
    assert (name, address, size, access.location.id) == ("cuMemSetAccess", 1024 * MIB, (952 + last) * MIB, 3)


def test_a_driver_error_is_named(calls, monkeypatch):
    def cuMemCreate(*_):
        return driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None

    monkeypatch.setattr(driver, "cuMemCreate", cuMemCreate)
    with pytest.raises(RuntimeError, match="cuMemCreate failed with CUDA_ERROR_OUT_OF_MEMORY"):
        CudaPages(torch.device("cuda", 0)).create(2 * MIB)
