"""Detect a file's format, and return what it holds: a dict, a list, an array or a `Table`."""

import json
import math
import pickle
import stat
import zipfile
from pathlib import Path
from types import ModuleType
from typing import IO, Any

import numpy as np

from sglang_ep.formats import trace
from sglang_ep.formats.arrays import parse_json, require_fit
from sglang_ep.formats.faults import require_size
from sglang_ep.formats.table import read_table

_MOST_YAML_BYTES = 16 * 2**20
# An archive's other arrays are only named.
_ARRAYS_READ = {"logical_count", "counts", "topk_ids", "token_sample", "num_experts", "physical_to_logical_map"}
_ARRAYS_READ |= set(trace.KEYS)
_TORCH_SUFFIXES, _TABLE_SUFFIXES = (".pt", ".pth"), (".csv", ".tsv", ".tab", ".txt")


def read_content(path: Path) -> Any:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is not a regular file")
    if not status.st_size:
        raise ValueError("it is empty")
    require_size(status.st_size, "the file")
    with path.open("rb") as file:
        head, suffix = file.read(64), path.suffix.lower()
        if head.startswith(np.lib.format.MAGIC_PREFIX):
            return _read_npy(file, status.st_size)
    if head.startswith(b"PK\x03\x04"):
        return _read_archive(path)
    if suffix in _TORCH_SUFFIXES and head.startswith(b"\x80"):
        return _read_torch(path)

    # Only titles and labels can be in another encoding, and no count depends on them.
    with path.open(encoding=json.detect_encoding(head), errors="replace") as text:
        opening = text.read(4096).strip()
        text.seek(0)
        if not opening and status.st_size < 4096:
            raise ValueError("it is empty")
        if suffix in (".yaml", ".yml"):
            require_size(status.st_size, "the YAML file", _MOST_YAML_BYTES)
            return _parse_yaml(text.read())
        if suffix == ".json" or opening.startswith("{") or "".join(opening.split()).startswith("[["):
            return parse_json(text.read())
        if suffix in _TABLE_SUFFIXES:
            return read_table(text)
    if suffix in (*_TORCH_SUFFIXES, ".npy", ".npz"):
        raise ValueError(f"it is truncated, or not a {suffix} file at all")
    raise ValueError("its format is unknown: give a .pt, .json, .yaml, .npy, .npz or .csv file")


def import_torch() -> ModuleType:
    try:
        import torch
    except ImportError:
        raise ValueError("a .pt file needs PyTorch: `pip install torch`, or use .json or .npz") from None
    return torch


def _read_npy(file: IO[bytes], size: int) -> np.ndarray:
    file.seek(0)
    try:
        first_version = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(file)
    except ValueError:
        raise ValueError("it is truncated or damaged: an array's header cannot be read") from None
    if dtype.hasobject:
        raise ValueError("it holds Python objects, as a ragged array does, and these are never unpickled")
    require_fit(shape, dtype.itemsize)
    if file.tell() + math.prod(shape) * dtype.itemsize > size:
        raise ValueError(f"it is truncated: it ends inside its array of shape {list(shape)}")
    file.seek(0)
    return np.lib.format.read_array(file, allow_pickle=False)


def _read_archive(path: Path) -> object:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            require_size(sum(member.file_size for member in members), "its unpacked content")
            if any(member.filename.endswith("data.pkl") for member in members):
                return _read_torch(path)
            named = {each.filename.removesuffix(".npy"): each for each in members if each.filename.endswith(".npy")}
            arrays: dict[str, object] = dict.fromkeys(named)
            for name in named if len(named) == 1 else named.keys() & _ARRAYS_READ:
                with archive.open(named[name]) as file:
                    arrays[name] = _read_npy(file, named[name].file_size)
    except zipfile.BadZipFile as error:
        raise ValueError(f"it is truncated or damaged ({error})") from None
    if not arrays:
        raise ValueError("it is an archive with no array in it; save a spreadsheet as CSV")
    return arrays


def _read_torch(path: Path) -> object:
    torch = import_torch()
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError("it is damaged, or holds objects that torch.load(weights_only=True) refuses") from None
    except (RuntimeError, EOFError, IndexError) as error:
        raise ValueError(f"it is truncated or damaged ({str(error).partition('.')[0] or 'it ends early'})") from None


def _parse_yaml(text: str) -> object:
    import yaml

    try:
        return yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except yaml.YAMLError as error:
        raise ValueError(f"it is truncated, or not valid YAML: {' '.join(str(error).split())}") from None
