"""Tensors that have some of their pages in common."""

import gc
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from cuda.bindings import driver

from sglang_ep.balancing.holdings import Rows
from sglang_ep.balancing.moonep.peer_slots import PagedWeights
from sglang_ep.distributed.pages import CudaPages, HostPages

MIB = 2**20


def paged_layers(row):
    # Three placed rows, two slots, and a fused shared expert's row.
    layers = [[torch.full((6, row // 4, 4), float(layer)).mT, torch.full((6,), float(layer))] for layer in range(5)]
    return layers, PagedWeights(HostPages(), Rows(2, 3, 2), range(5), shares_slots=True)


@pytest.mark.parametrize("row", [2048, 2500], ids=["whole pages", "parts of pages"])
def test_layers_share_their_slots_in_turn_and_no_other_row(row):
    layers, paged = paged_layers(row)
    views = [tensors[0].mT.view(torch.int32) for tensors in layers]
    for each in enumerate(layers):
        paged.adopt(*each)
    assert paged.saved_bytes == 3 * (16384 if row == 2048 else 4 * HostPages.size)

    for tensor in layers[2]:
        tensor[3:5] = -1
    for layer, (weight, scale) in enumerate(layers):
        assert (weight[[0, 1, 2, 5]] == layer).all()
        assert (weight[3:5] == -1).any() == (layer % 2 == 0)
        assert (scale == -1).any() == (layer == 2)
        assert torch.equal(views[layer], weight.mT.view(torch.int32)), "a runner's own view was left behind"


def pages_in_use():
    """This process's mappings of such pages, and its descriptors for them."""
    gc.collect()
    links = [os.readlink(path) for path in Path("/proc/self/fd").iterdir() if path.exists()]
    return Path("/proc/self/maps").read_text().count("memfd:sglang-ep"), sum("sglang-ep" in link for link in links)


def test_pages_are_freed_when_a_reload_replaces_a_tensor_and_the_new_one_is_shared_again():
    before, (layers, paged) = pages_in_use(), paged_layers(2048)
    seen = []
    for dtype in (torch.float32, torch.float64, torch.float32):
        for layer, tensors in enumerate(layers):
            tensors[0] = tensors[0].to(dtype, copy=True)
            paged.adopt(layer, tensors)
        seen.append((pages_in_use(), paged.saved_bytes // dtype.itemsize))
    assert seen == [((before[0] + 15, before[1] + 12), 3 * 4096)] * 3
    assert [(weight[0, 0, 0], scale[0]) for weight, scale in layers] == [(layer, layer) for layer in range(5)]
    layers.clear()
    tensors.clear()
    assert pages_in_use() == before


@pytest.fixture
def calls(monkeypatch):
    """The driver's functions are stood in for. Its structures and constants are the installed ones."""
    seen, handles = [], iter(range(100, 200))
    answers = {
        "cuMemGetAllocationGranularity": lambda: [2 * MIB],
        "cuMemCreate": lambda: [next(handles)],
        "cuMemAddressReserve": lambda: [driver.CUdeviceptr(1024 * MIB)],
        "cuMemExportToShareableHandle": lambda: [os.open(os.devnull, os.O_RDONLY)],
        "cuMemImportFromShareableHandle": lambda: [next(handles)],
        **dict.fromkeys(("cuMemMap", "cuMemSetAccess", "cuMemcpyDtoDAsync"), list),
        **dict.fromkeys(("cuMemUnmap", "cuMemAddressFree", "cuMemRelease"), list),
    }
    for name, answer in answers.items():
        arguments = getattr(driver, name).__code__.co_argcount

        def stand_in(*args, name=name, answer=answer, arguments=arguments):
            assert len(args) == arguments
            seen.append((name, *args))
            return driver.CUresult.CUDA_SUCCESS, *answer()

        monkeypatch.setattr(driver, name, stand_in)
    monkeypatch.setattr(torch, "as_tensor", lambda array, device: SimpleNamespace(**array.__cuda_array_interface__))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: seen.append(("synchronize",)))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=7))
    return seen


@pytest.mark.parametrize("last", [0, 28], ids=["slots last", "a shared expert last"])
def test_on_a_gpu_whole_allocations_are_mapped_end_to_end(calls, last):
    pages = CudaPages(torch.device("cuda", 3))
    shared, *own = [pages.create(size * MIB, "") for size in (56, 896, last) if size]
    tensor = pages.tensor(mapping := pages.map([own[0], shared, *own[1:]], writable=True))
    assert (tensor.shape, tensor.data) == (((952 + last) * MIB,), (1024 * MIB, False))
    created = [call[1:3] for call in calls if call[0] == "cuMemCreate"]
    assert [(size // MIB, memory.location.id) for size, memory in created] == [(56, 3), (896, 3), (28, 3)][
        : 2 + bool(last)
    ]
    mapped = [(call[1] // MIB - 1024, call[2] // MIB, call[4]) for call in calls if call[0] == "cuMemMap"]
    assert mapped == [(0, 896, 101), (896, 56, 100), (952, 28, 102)][: 2 + bool(last)]
    name, address, size, (access,), _ = calls[-1]
    assert (name, address, size, access.location.id) == ("cuMemSetAccess", 1024 * MIB, (952 + last) * MIB, 3)

    calls.clear()
    del mapping, shared, own
    freed = ["synchronize", *["cuMemUnmap"] * len(mapped), "cuMemAddressFree", *["cuMemRelease"] * len(mapped)]
    assert [call[0] for call in calls] == freed


def test_on_a_gpu_a_peers_block_is_opened_by_its_descriptor_and_read_by_the_copy_engines(calls):
    pages = CudaPages(torch.device("cuda", 3))
    descriptor = pages.export(pages.create(2 * MIB, ""))
    pages.copy(5, pages.map([pages.open(descriptor, 2 * MIB)], writable=False).address, 100)
    by_name, kind = {call[0]: call[1:] for call in calls}, pages._descriptor
    assert by_name["cuMemCreate"][1].requestedHandleTypes == kind
    assert by_name["cuMemExportToShareableHandle"] == (100, kind, 0)
    assert by_name["cuMemImportFromShareableHandle"] == (descriptor, kind)
    assert by_name["cuMemcpyDtoDAsync"] == (5, 1024 * MIB, 100, 7)
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.close(descriptor)


def test_a_driver_error_is_named(calls, monkeypatch):
    def cuMemCreate(*_):
        return driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None

    monkeypatch.setattr(driver, "cuMemCreate", cuMemCreate)
    with pytest.raises(RuntimeError, match="cuMemCreate failed with CUDA_ERROR_OUT_OF_MEMORY"):
        CudaPages(torch.device("cuda", 0)).create(2 * MIB, "")
