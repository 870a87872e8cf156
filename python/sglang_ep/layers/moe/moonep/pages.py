"""Memory that several tensors can have in common: CUDA's virtual memory on a GPU, and `memfd` on the CPU."""

import ctypes
import mmap
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Protocol

import torch

_MAP_FIXED = 0x10


class Pages(Protocol):
    """size: a page's, in bytes. Every other size and offset is a multiple of it. Nothing is ever freed."""

    size: int

    def create(self, nbytes: int) -> object:
        """Physical memory, with no address yet."""

    def allocate(self, nbytes: int, shared: object, start: int, end: int) -> torch.Tensor:
        """Contiguous bytes, of which those from `start` to `end` are all of `shared`, and the rest are new."""

    def release_freed(self) -> None:
        """Give back what the allocator keeps of freed tensors, so that the KV cache can have it."""


def pages_for(device: torch.device) -> Pages:
    return HostPages() if device.type == "cpu" else CudaPages(device)


class HostPages:
    size = mmap.PAGESIZE

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._libc.mmap.restype = ctypes.c_void_p
        self._libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long

    def create(self, nbytes: int) -> int:
        descriptor = os.memfd_create("sglang-ep-slots")
        os.ftruncate(descriptor, nbytes)
        return descriptor

    def allocate(self, nbytes: int, shared: object, start: int, end: int) -> torch.Tensor:
        tensor = torch.frombuffer(mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
        # Python's own `mmap` takes no address.
        address, access = tensor.data_ptr() + start, mmap.PROT_READ | mmap.PROT_WRITE
        if self._libc.mmap(address, end - start, access, mmap.MAP_SHARED | _MAP_FIXED, shared, 0) != address:
            raise OSError(ctypes.get_errno(), "The prefetch slots' shared pages could not be mapped")
        return tensor

    def release_freed(self) -> None:
        self._libc.malloc_trim(0)


class CudaPages:
    """Through the driver's bindings, which torch installs."""

    def __init__(self, device: torch.device) -> None:
        from cuda.bindings import driver

        self._driver, self._device = driver, device
        self._memory, self._access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        self._memory.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._memory.location, self._access.location):
            location.type, location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, device.index
        smallest = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self.size = int(_call(driver.cuMemGetAllocationGranularity, self._memory, smallest))

    def create(self, nbytes: int) -> object:
        return _call(self._driver.cuMemCreate, nbytes, self._memory, 0)

    def allocate(self, nbytes: int, shared: object, start: int, end: int) -> torch.Tensor:
        address = int(_call(self._driver.cuMemAddressReserve, nbytes, self.size, 0, 0))
        for first, last, pages in ((0, start, None), (start, end, shared), (end, nbytes, None)):
            if last > first:
                pages = self.create(last - first) if pages is None else pages
                _call(self._driver.cuMemMap, address + first, last - first, 0, pages, 0)
        _call(self._driver.cuMemSetAccess, address, nbytes, [self._access], 1)
        array = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=array), device=self._device)

    def release_freed(self) -> None:
        torch.cuda.empty_cache()


def _call(function: Callable[..., tuple[Any, ...]], *args: object) -> Any:
    status, *results = function(*args)
    if status.value:
        raise RuntimeError(f"--moonep-slot-memory shared: {function.__name__} failed with {status.name}")
    return results[0] if results else None
