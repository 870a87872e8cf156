"""A checkpoint's tensors, before any of their values are read."""

import ctypes
import math
import mmap
import os
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path

import torch

Region = tuple[slice, ...]

_MADV_POPULATE_WRITE = 23
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


class CheckpointError(ValueError):
    """The checkpoint does not fit the model. The message names the tensor and its file."""


@dataclass(frozen=True)
class StoredTensor(ABC):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    @abstractmethod
    def origin(self) -> str: ...

    @abstractmethod
    def whole(self) -> torch.Tensor:
        """The whole tensor. From a file, only the part that the caller touches is read."""

    @abstractmethod
    def run(self, first: int, shape: tuple[int, ...]) -> "StoredTensor":
        """The elements from `first` on, in row-major order, as a tensor of `shape`."""

    def copy_to(self, target: torch.Tensor, region: Region) -> None:
        target.copy_(self.whole()[region])

    def __str__(self) -> str:
        return f"{self.name} in {self.origin}"


@dataclass(frozen=True)
class HeldTensor(StoredTensor):
    """A tensor that is already in memory: from a weight update, or from one of SGLang's own readers."""

    values: torch.Tensor

    @classmethod
    def of(cls, name: str, values: torch.Tensor) -> "HeldTensor":
        if values.dtype == torch.float4_e2m1fn_x2:
            values = values.view(torch.uint8)
        return cls(name, values.dtype, tuple(values.shape), values.detach().contiguous())

    @property
    def origin(self) -> str:
        return "the given tensors"

    def whole(self) -> torch.Tensor:
        return self.values

    def run(self, first: int, shape: tuple[int, ...]) -> "HeldTensor":
        return self.of(self.name, self.values.view(-1)[first : first + math.prod(shape)].view(shape))


@dataclass(frozen=True)
class FileTensor(StoredTensor):
    path: Path
    offset: int

    @property
    def origin(self) -> str:
        return str(self.path)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def whole(self) -> torch.Tensor:
        # Map only this tensor, so that its pages are freed with it. Mapping the whole file would keep them all.
        skipped = self.offset % mmap.ALLOCATIONGRANULARITY
        with self.path.open("rb", buffering=0) as file:
            pages = mmap.mmap(
                file.fileno(), skipped + self.nbytes, access=mmap.ACCESS_COPY, offset=self.offset - skipped
            )
        return torch.frombuffer(pages, dtype=self.dtype, offset=skipped).view(self.shape)

    def run(self, first: int, shape: tuple[int, ...]) -> "FileTensor":
        return replace(self, shape=shape, offset=self.offset + first * self.dtype.itemsize)

    def copy_to(self, target: torch.Tensor, region: Region) -> None:
        plain_memory = target.is_cpu and target.is_contiguous()
        if plain_memory:
            # Fault the pages in at once: one by one takes most of the load time. Linux before 5.14 ignores this.
            _madvise(target.data_ptr() & -mmap.PAGESIZE, target.nbytes, _MADV_POPULATE_WRITE)
        if not (plain_memory and target.dtype == self.dtype and target.shape[1:] == self.shape[1:]):
            super().copy_to(target, region)
            return
        unread = memoryview(target.view(-1).view(torch.uint8).numpy())  # type: ignore[arg-type]
        offset = self.offset + region[0].start * target.nbytes // len(target)
        with self.path.open("rb", buffering=0) as file:
            while unread:
                count = os.preadv(file.fileno(), [unread], offset)
                if not count:
                    raise CheckpointError(f"{self} was truncated while it was being read")
                unread, offset = unread[count:], offset + count
