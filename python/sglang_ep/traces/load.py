"""`read_load`: tell a load's format from its content."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from sglang_ep.traces import tensorrt
from sglang_ep.traces.arrays import as_array
from sglang_ep.traces.containers import read_content
from sglang_ep.traces.faults import naming, quoted
from sglang_ep.traces.placement import PLACEMENT_KEYS
from sglang_ep.traces.routes import from_records, from_topk_ids
from sglang_ep.traces.table import Table
from sglang_ep.traces.table_layout import load_layout
from sglang_ep.traces.trace import Trace, checked, oldest_first

LOAD_KEY = "logical_count"
_COUNT_KEYS = (LOAD_KEY, "counts")


def read_load(path: str | os.PathLike[str]) -> np.ndarray:
    """The routes that each logical expert received, as `plan_placement` takes them.

    path: a dump of SGLang, vllm-ascend or TensorRT-LLM, or a .npy, .npz or CSV file.

    Returns [steps, layers, experts] if the file has steps, without the unused ones, and otherwise [layers, experts].
    Raises ValueError, naming the file and the cause. Warns where the file leaves something to be assumed.
    """
    trace = read_trace(Path(path))
    for doubt in trace.doubts:
        warnings.warn(f"{path}: {doubt}", stacklevel=2)
    return trace.counts


def read_trace(path: Path) -> Trace:
    with naming(path):
        if path.is_dir() or (tensorrt.belongs_to_statistics(path) and path.exists()):
            return _from_folder(path if path.is_dir() else path.parent)
        return to_trace(read_content(path), path)


def read_rank_files(paths: Iterable[Path]) -> Trace:
    return oldest_first(checked(from_records(map(_opened, paths))), is_ring=False)


def to_trace(content: object, path: Path) -> Trace:
    if isinstance(content, Table):
        values, labels, doubts = load_layout(content)
        return oldest_first(checked(Trace(values, labels=labels, doubts=doubts)), is_ring=False)
    if not isinstance(content, dict):
        return oldest_first(checked(Trace(as_array(content, "its content"))), is_ring=True)
    if "records" in content:
        return oldest_first(checked(from_records([(path, content)])), is_ring=False)

    key = next((key for key in _COUNT_KEYS if key in content), None)
    if "topk_ids" in content:
        trace = from_topk_ids(content, as_array(content[key], f"`{key}`") if key else None)
    else:
        key = key or _only_key(content)
        trace = Trace(as_array(content[key], f"`{key}`"), numbered=key == LOAD_KEY)
    return oldest_first(checked(trace), is_ring=True)


def _only_key(content: dict[str, object]) -> str:
    if content.keys() & PLACEMENT_KEYS:
        raise ValueError("it is a placement, where a load is expected")
    if not content:
        raise ValueError("it is empty")
    if len(content) > 1:
        keys = ", ".join(map(quoted, list(content)[:6]))
        raise ValueError(f"it is ambiguous: it has no `{LOAD_KEY}`, `counts` or `topk_ids`, but {keys}")
    return next(iter(content))


def _from_folder(folder: Path) -> Trace:
    paths = sorted(folder.iterdir())
    if any(map(tensorrt.belongs_to_statistics, paths)):
        return oldest_first(checked(tensorrt.read_statistics(folder)), is_ring=False)
    dumps = [path for path in paths if path.suffix.lower() == ".pt" and not path.name.startswith(".")]
    if not dumps:
        raise ValueError(f"the folder has neither TensorRT-LLM's {tensorrt.META} nor SGLang's .pt files")
    return read_trace(dumps[0]) if len(dumps) == 1 else read_rank_files(dumps)


def _opened(path: Path) -> tuple[Path, object]:
    with naming(path):
        return path, read_content(path)
