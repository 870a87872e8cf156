"""Memory that several tensors and processes can have in common: CUDA's virtual memory on a GPU, `memfd` on the CPU."""

import ctypes
import mmap
import os
import secrets
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Client, Connection, Listener
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
import torch.distributed as dist

_MAP_FIXED, _PROT_NONE = 0x10, 0


class PageBlock:
    """Physical pages with no address. They are freed once no process has this object, or a `PageMapping` of them."""

    def __init__(self, handle: Any, nbytes: int, release: Callable[[Any], object]) -> None:
        self.handle, self.nbytes = handle, nbytes
        weakref.finalize(self, release, handle).atexit = False


class PageMapping:
    """Blocks end to end at one address. They are unmapped when the last reference to this goes, or to its tensor.

    blocks: for the owner to keep them in, if it will export them.
    """

    def __init__(self, address: int, nbytes: int, unmap: Callable[[], object]) -> None:
        self.address, self.nbytes = address, nbytes
        self.blocks: Sequence[PageBlock] = ()
        weakref.finalize(self, unmap).atexit = False

    @property
    def __array_interface__(self) -> dict[str, object]:
        return {"shape": (self.nbytes,), "typestr": "|u1", "data": (self.address, False), "version": 3}

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        return self.__array_interface__ | {"version": 2}


class Pages(Protocol):
    """Allocates, shares and maps pages on one kind of device.

    size: a page's, in bytes. Every block is a whole number of pages.
    """

    size: int

    def create(self, nbytes: int, name: str) -> PageBlock:
        """Allocate pages. name: what a list of the process's memory calls them."""

    def export(self, block: PageBlock) -> int:
        """Return a new file descriptor, with which another process on this host can `open` the block."""

    def open(self, descriptor: int, nbytes: int) -> PageBlock:
        """Take over a descriptor that came from `export`."""

    def map(self, blocks: Sequence[PageBlock], writable: bool) -> PageMapping: ...

    def tensor(self, mapping: PageMapping) -> torch.Tensor:
        """View this rank's own mapping as bytes."""

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Copy between two addresses. On a GPU a copy engine does it, in the current stream's order, with no SM."""

    def release_freed(self) -> None:
        """Give back what the allocator keeps of freed tensors, so that the KV cache can have it."""


def pages_for(device: torch.device) -> Pages:
    return HostPages() if device.type == "cpu" else CudaPages(device)


class HostPages:
    """`Pages` of the host's memory. They are mapped through libc, since Python's own `mmap` takes no address."""

    size = mmap.PAGESIZE

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._libc.mmap.restype = ctypes.c_ssize_t
        self._libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
        self._libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t

    def create(self, nbytes: int, name: str) -> PageBlock:
        block = self.open(os.memfd_create(f"sglang-ep-{name}"), nbytes)
        os.ftruncate(block.handle, nbytes)
        return block

    def export(self, block: PageBlock) -> int:
        return os.dup(block.handle)

    def open(self, descriptor: int, nbytes: int) -> PageBlock:
        return PageBlock(descriptor, nbytes, os.close)

    def map(self, blocks: Sequence[PageBlock], writable: bool) -> PageMapping:
        nbytes, access = sum(block.nbytes for block in blocks), mmap.PROT_READ | mmap.PROT_WRITE * writable
        address = self._mmap(None, nbytes, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
        mapping = PageMapping(address, nbytes, partial(self._libc.munmap, address, nbytes))
        for block in blocks:
            address = self._mmap(address, block.nbytes, access, mmap.MAP_SHARED | _MAP_FIXED, block.handle)
            address += block.nbytes
        return mapping

    def tensor(self, mapping: PageMapping) -> torch.Tensor:
        return torch.from_numpy(np.asarray(mapping))

    def copy(self, target: int, source: int, nbytes: int) -> None:
        ctypes.memmove(target, source, nbytes)

    def release_freed(self) -> None:
        self._libc.malloc_trim(0)

    def _mmap(self, *arguments: int | None) -> int:
        if (address := self._libc.mmap(*arguments, 0)) == -1:
            raise OSError(ctypes.get_errno(), "Shared pages could not be mapped")
        return int(address)


class CudaPages:
    """`Pages` of a GPU's memory, through the CUDA driver's bindings, which torch installs."""

    def __init__(self, device: torch.device) -> None:
        from cuda.bindings import driver

        self._driver, self._device = driver, device
        self._descriptor = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        self._memory, self._access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        self._memory.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._memory.requestedHandleTypes = self._descriptor
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._memory.location, self._access.location):
            location.type, location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, device.index
        smallest = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self.size = int(_call(driver.cuMemGetAllocationGranularity, self._memory, smallest))

    def create(self, nbytes: int, name: str) -> PageBlock:
        return self._block(_call(self._driver.cuMemCreate, nbytes, self._memory, 0), nbytes)

    def export(self, block: PageBlock) -> int:
        return int(_call(self._driver.cuMemExportToShareableHandle, block.handle, self._descriptor, 0))

    def open(self, descriptor: int, nbytes: int) -> PageBlock:
        try:
            return self._block(_call(self._driver.cuMemImportFromShareableHandle, descriptor, self._descriptor), nbytes)
        finally:
            os.close(descriptor)

    def map(self, blocks: Sequence[PageBlock], writable: bool) -> PageMapping:
        """Map for reading and writing in any case, since not every driver has read-only access to a peer."""
        *starts, nbytes = np.cumsum([0, *(block.nbytes for block in blocks)]).tolist()
        address = int(_call(self._driver.cuMemAddressReserve, nbytes, self.size, 0, 0))
        spans = [(address + start, block.nbytes) for start, block in zip(starts, blocks, strict=True)]
        for span, block in zip(spans, blocks, strict=True):
            _call(self._driver.cuMemMap, *span, 0, block.handle, 0)
        mapping = PageMapping(address, nbytes, partial(self._unmap, spans, address, nbytes))
        _call(self._driver.cuMemSetAccess, address, nbytes, [self._access], 1)
        return mapping

    def tensor(self, mapping: PageMapping) -> torch.Tensor:
        return torch.as_tensor(mapping, device=self._device)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        _call(self._driver.cuMemcpyDtoDAsync, target, source, nbytes, torch.cuda.current_stream().cuda_stream)

    def release_freed(self) -> None:
        torch.cuda.empty_cache()

    def _block(self, handle: object, nbytes: int) -> PageBlock:
        return PageBlock(handle, nbytes, partial(_call, self._driver.cuMemRelease))

    def _unmap(self, spans: list[tuple[int, int]], address: int, nbytes: int) -> None:
        # Unlike torch's allocator, the driver does not wait for queued work that still uses the memory.
        torch.cuda.synchronize(self._device)
        for span in spans:
            _call(self._driver.cuMemUnmap, *span)
        _call(self._driver.cuMemAddressFree, address, nbytes)


def _call(function: Callable[..., tuple[Any, ...]], *args: object) -> Any:
    status, *results = function(*args)
    if status.value:
        raise RuntimeError(
            f"{function.__name__} failed with {status.name}. --moonep-plan exact and --moonep-slot-memory shared "
            "keep the experts in CUDA's virtual memory, which every GPU of a node must be able to read"
        )
    return results[0] if results else None


# Connect the ranks on one host, and let them map one another's pages.


Note = TypeVar("Note")


class Peers(dict[int, Connection]):
    """A Unix socket to each other rank of the node, by its rank. rank: this one's."""

    rank: int


def connect_peers(group: dist.ProcessGroup, node_size: int) -> Peers:
    """Open a socket between every two ranks of a node. Every rank of the group calls this, and waits."""
    peers, key = Peers(), secrets.token_bytes(32)
    peers.rank, first = group.rank(), group.rank() // node_size * node_size
    # The socket has no file, and admits no process that lacks the key.
    with Listener(f"\0sglang-ep-{secrets.token_hex(8)}", "AF_UNIX", node_size, key) as listener:
        sockets: list[Any] = [None] * group.size()
        dist.all_gather_object(sockets, (listener.address, key), group)
        for lower in range(first, peers.rank):
            address, their_key = sockets[lower]
            peers[lower] = Client(address, "AF_UNIX", their_key)
            peers[lower].send(peers.rank)
        for _ in range(peers.rank + 1, first + node_size):
            higher = listener.accept()
            peers[higher.recv()] = higher
    return peers


def exchange_blocks(
    pages: Pages, blocks: Sequence[PageBlock], note: Note, peers: Peers
) -> dict[int, tuple[list[PageMapping], Note]]:
    """Let each peer read these blocks, and map the peers'. All ranks of the node call this, and wait.

    note: goes with this rank's blocks. Returns each peer's blocks and note, by its rank.
    """
    theirs = {}
    # One rank sends at a time, so that no two wait for each other to read.
    for owner in sorted([*peers, peers.rank]):
        if owner in peers:
            sizes, their_note = peers[owner].recv()
            mapped = [pages.map([pages.open(recv_handle(peers[owner]), size)], writable=False) for size in sizes]
            theirs[owner] = mapped, their_note
            continue
        for peer in peers.values():
            peer.send(([block.nbytes for block in blocks], note))
            for block in blocks:
                send_handle(peer, descriptor := pages.export(block), None)
                os.close(descriptor)
    return theirs
