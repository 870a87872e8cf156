"""A checkpoint's tensors, before any of their values are read."""

import ctypes
import json
import math
import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

Region = tuple[slice, ...]

_INDEX = "model.safetensors.index.json"
_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F4": torch.uint8,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
}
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
    origin = "the given tensors"

    @classmethod
    def of(cls, name: str, values: torch.Tensor) -> "HeldTensor":
        if values.dtype == torch.float4_e2m1fn_x2:
            values = values.view(torch.uint8)
        return cls(name, values.dtype, tuple(values.shape), values.detach().contiguous())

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


def list_tensors(folder: Path, files: Iterable[Path]) -> list[FileTensor]:
    """List the files' tensors from their headers, in their order on disk. folder: where the index is, if there is one.

    The safetensors library maps a file whole, and cannot say which tensor a truncation cuts.
    """
    tensors = [tensor for path in files for tensor in _tensors_in(path)]
    if (folder / _INDEX).is_file():
        found = {tensor.name for tensor in tensors}
        for name, file in json.loads((folder / _INDEX).read_text())["weight_map"].items():
            if name not in found:
                raise CheckpointError(f"{name} is missing from {folder / file}, where {_INDEX} says that it is")
    return tensors


def _tensors_in(path: Path) -> list[FileTensor]:
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if length > _LONGEST_HEADER:
            raise CheckpointError(f"{path} is not a safetensors file; was it cloned without Git LFS?")
        if _LENGTH_BYTES + length > size:
            raise CheckpointError(f"{path} is truncated: its {size} bytes end within the header")
        text = file.read(length)
    try:
        entries = [(name, entry) for name, entry in json.loads(text).items() if name != "__metadata__"]
    except (ValueError, AttributeError) as error:
        raise CheckpointError(f"{path} has a damaged header: {error}") from None

    tensors = [_tensor(name, entry, path, _LENGTH_BYTES + length) for name, entry in entries]
    tensors.sort(key=lambda tensor: (tensor.offset, tensor.nbytes))
    end = _LENGTH_BYTES + length
    for tensor in tensors:
        if tensor.offset != end:
            raise CheckpointError(f"{tensor} does not start where the tensor before it ends: the header is damaged")
        end += tensor.nbytes
        if end > size:
            raise CheckpointError(f"{path} is truncated: its {size} bytes end within {tensor.name}")
    if end != size:
        raise CheckpointError(f"{path} has {size - end} bytes more than its header accounts for")
    return tensors


def _tensor(name: str, entry: Any, path: Path, data_start: int) -> FileTensor:
    try:
        kind, shape, (start, stop) = entry["dtype"], [int(size) for size in entry["shape"]], entry["data_offsets"]
        if kind not in _DTYPES:
            raise ValueError(f"its dtype is {kind}, which no supported format uses")
        if kind == "F4":
            shape[-1] //= 2
        tensor = FileTensor(name, _DTYPES[kind], tuple(shape), path, data_start + start)
        if tensor.nbytes != stop - start:
            raise ValueError(f"it has {stop - start} bytes, and {kind} {entry['shape']} takes {tensor.nbytes}")
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise CheckpointError(f"{name} in {path} cannot be read: {error}") from None
    return tensor
