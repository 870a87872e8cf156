"""List the tensors of safetensors files from their headers.

The safetensors library maps a file whole, and cannot say which tensor a truncation cuts.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from sglang_ep.models.loading.stored import CheckpointError, FileTensor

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


def list_tensors(folder: Path, files: Iterable[Path]) -> list[FileTensor]:
    """List the files' tensors in their order on disk. folder: where the index is, if there is one."""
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
