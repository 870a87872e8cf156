"""`read_load`: tell a load's format from its content."""

import os
import re
import time
import warnings
from contextlib import suppress
from numbers import Integral
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from sglang_ep.formats.arrays import as_array, narrowed, require_fit
from sglang_ep.formats.containers import read_content
from sglang_ep.formats.faults import MOST_SLOTS, FileError, naming, quoted, require_model, require_room, require_size
from sglang_ep.formats.placement import PLACEMENT_KEYS
from sglang_ep.formats.table import Table, load_layout
from sglang_ep.formats.trace import (
    RecordedCosts,
    RecordedLaunch,
    Trace,
    checked,
    from_records,
    from_topk_ids,
    likeness_to_placement,
    oldest_first,
    with_sample,
)

LOAD_KEY, SAMPLE_KEY = "logical_count", "token_sample"
_COUNT_KEYS = (LOAD_KEY, "counts")


def read_load(path: str | os.PathLike[str], *, experts: int | None = None) -> np.ndarray:
    """The routes that each logical expert received, as `plan_placement` takes them.

    path: a dump of SGLang, vllm-ascend or TensorRT-LLM, or a .npy, .npz or CSV file; or a folder of each rank's.
    experts: the model's. A file that lists its counts by expert does not show the last ones if they were idle.

    Returns [steps, layers, experts] if the file has steps, without the unused ones, and otherwise [layers, experts].
    Raises ValueError, naming the file and the cause. Warns where the file leaves something to be assumed.
    """
    if experts is not None and (not isinstance(experts, Integral) or not 1 <= experts <= MOST_SLOTS):
        raise ValueError(f"experts must be a whole number from 1 to {MOST_SLOTS}, got {experts!r}")
    trace = read_trace(Path(path), experts)
    for doubt in trace.doubts:
        warnings.warn(f"{path}: {doubt}", stacklevel=2)
    return trace.counts


def read_trace(path: Path, experts: int | None = None) -> Trace:
    with naming(path):
        if path.is_dir() or (_belongs_to_statistics(path) and path.exists()):
            return _from_folder(path if path.is_dir() else path.parent).with_experts(experts)
        return to_trace(read_content(path), experts=experts, path=path).with_experts(experts)


def _read_records(paths: list[Path]) -> Trace:
    return oldest_first(checked(from_records(map(_opened, paths))), is_ring=False)


def to_trace(content: object, path: Path, experts: int | None = None) -> Trace:
    trace = checked(_as_it_is(content, path, experts))
    if not trace.numbered and (likeness := likeness_to_placement(trace.counts)):
        trace.doubts.append(f"it looks like a placement, {likeness}, and was read as a load")
    # Only SGLang's recorder writes its steps to a ring.
    return oldest_first(trace, is_ring=isinstance(content, dict) and LOAD_KEY in content)


def _as_it_is(content: object, path: Path, experts: int | None = None, of_a_rank: bool = False) -> Trace:
    if isinstance(content, Table):
        return load_layout(content, experts, of_a_rank)
    if not isinstance(content, dict):
        return Trace(as_array(content, "its content"))
    if "records" in content:
        return from_records([(path, content)])
    key = next((key for key in _COUNT_KEYS if key in content), None)
    if "topk_ids" in content:
        return from_topk_ids(content, as_array(content[key], f"`{key}`") if key else None)
    key = key or _only_key(content)
    costs, launch = RecordedCosts.read(content), RecordedLaunch.read(content)
    trace = Trace(as_array(content[key], f"`{key}`"), numbered=key == LOAD_KEY, costs=costs, launch=launch)
    return with_sample(trace, content[SAMPLE_KEY], f"`{SAMPLE_KEY}`") if SAMPLE_KEY in content else trace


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
    if any(map(_belongs_to_statistics, paths)):
        return oldest_first(checked(_read_statistics(folder)), is_ring=False)
    dumps = [path for path in paths if path.suffix.lower() == ".pt" and not path.name.startswith(".")]
    if dumps:
        return read_trace(dumps[0]) if len(dumps) == 1 else _read_records(dumps)
    if files := _rank_files(paths):
        return oldest_first(checked(_sum_ranks(files)), is_ring=False)
    raise ValueError(f"the folder has neither TensorRT-LLM's {_META}, nor SGLang's .pt files, nor a rank0.csv")


def _opened(path: Path) -> tuple[Path, object]:
    with naming(path):
        return path, read_content(path)


# A folder with a file of counts for each rank.


_NAME = re.compile(r".*rank[\W_]*(\d+)(?!\d).*\.(csv|tsv|txt|json|npy|npz)", re.IGNORECASE)


def _rank_files(paths: list[Path]) -> list[Path]:
    """Return those of a folder's files that are named for a rank, in order. No rank may be missing or repeated."""
    names = {path: _NAME.fullmatch(path.name) for path in paths if not path.name.startswith(".")}
    named = sorted((int(name[1]), path) for path, name in names.items() if name)
    for expected, (rank, path) in enumerate(named):
        if rank > expected:
            raise ValueError(f"it has no file of rank {expected}")
        if rank < expected:
            raise ValueError(f"it is ambiguous: {path.name} is a second file of rank {rank}")
    return [path for _, path in named]


def _sum_ranks(paths: list[Path]) -> Trace:
    """Add up the ranks' counts. A file that lists them by id need not reach the last layer or expert; others must."""
    doubts, by_id = [], True
    for path in paths:
        with naming(path):
            own = _as_it_is(read_content(path), path, of_a_rank=True)
            shape, by_id = list(own.counts.shape), by_id and own.by_id
            if path == paths[0]:
                first_shape, numbered, counts = shape, own.numbered, np.zeros((0,) * len(shape))
            if shape[:-2] != first_shape[:-2] or (not by_id and shape != first_shape):
                raise ValueError(f"its shape is {shape}, and that of {paths[0].name} is {first_shape}")
            if not (own.counts >= 0).all():
                raise ValueError("it has a count that is negative or NaN")
            grown = np.maximum(shape, counts.shape)
            require_fit(grown.tolist(), counts.itemsize)
            counts = np.pad(counts, [(0, more) for more in grown - counts.shape])
            counts[tuple(map(slice, shape))] += own.counts
            doubts += [doubt for doubt in own.doubts if doubt not in doubts]
    remarks = [f"the files of {len(paths)} ranks were summed"]
    return Trace(narrowed(counts), numbered=numbered, by_id=by_id, doubts=doubts, remarks=remarks)


# TensorRT-LLM's expert statistics: a folder with `meta_info.json`, and a safetensors file for each rank.


_META = "meta_info.json"
_RANK_FILE = re.compile(r"rank_?(\d+)\.safetensors", re.IGNORECASE)
_KEY = re.compile(r"(\d+)_(\d+)")


def _belongs_to_statistics(path: Path) -> bool:
    return path.name.lower() == _META or bool(_RANK_FILE.fullmatch(path.name))


def _read_statistics(folder: Path) -> Trace:
    with naming(meta_path := next((path for path in folder.iterdir() if path.name.lower() == _META), folder / _META)):
        meta = read_content(meta_path)
        if not isinstance(meta, dict) or not isinstance(experts := meta.get("num_experts"), int) or experts < 1:
            raise ValueError("its `num_experts` is missing, or not an integer above 0")
    files = {int(name[1]): path for path in sorted(folder.iterdir()) if (name := _RANK_FILE.fullmatch(path.name))}
    if (missing := next(rank for rank in range(len(files) + 1) if rank not in files)) < max(len(files), 1):
        raise ValueError(f"it has no rank{missing}.safetensors")

    keys = {path: _keys(path) for path in files.values()}
    present = {place for places in keys.values() for place in places.values()}
    if not present:
        raise ValueError("it is empty: its ranks' files hold no counts")
    iterations, layers = (sorted(set(axis)) for axis in zip(*present, strict=True))
    shape = len(iterations), layers[-1] + 1, experts
    require_model(*shape[1:])
    require_room(shape, 8)
    if len(present) < len(iterations) * len(layers):
        iteration, layer = next((i, layer) for i in iterations for layer in layers if (i, layer) not in present)
        raise ValueError(f"it is truncated: no rank has layer {layer} of iteration {iteration}")

    counts, step_of = np.zeros(shape, np.int64), {iteration: step for step, iteration in enumerate(iterations)}
    for path, places in keys.items():
        with naming(path), safe_open(path, "numpy") as tensors:
            for key, (iteration, layer) in places.items():
                if (row := tensors.get_tensor(key)).shape != (experts,):
                    raise ValueError(f"`{key}` has shape {list(row.shape)}, but {_META} says {experts} experts")
                if not ((row >= 0) & (row % 1 == 0)).all():
                    raise ValueError(f"`{key}` has a count that is negative, NaN or not whole")
                counts[step_of[iteration], layer] += row.astype(np.int64)
    ranks = meta.get("ep_size")
    short = isinstance(ranks, int) and len(files) < ranks
    doubts = [f"it has the files of {len(files)} ranks, and its `ep_size` is {ranks}"] if short else []
    return Trace(counts, numbered=True, doubts=doubts)


def _keys(path: Path) -> dict[str, tuple[int, int]]:
    """Each tensor's iteration and layer."""
    with naming(path):
        require_size(path.stat().st_size, "the file")
        try:
            with safe_open(path, "numpy") as tensors:
                names = tensors.keys()
        except SafetensorError as error:
            raise ValueError(f"it is truncated or damaged ({error})") from None
        places = {name: (int(key[1]), int(key[2])) for name in names if (key := _KEY.fullmatch(name))}
        for name in set(names) - places.keys():
            raise ValueError(f"its key {quoted(name)} is not <iteration>_<layer>")
        return places


# Find and read the files that SGLang's recorder writes for one dump.


PATTERN = "expert_distribution_recorder_*.pt"
BY_RANK_MODES = ("per_pass", "per_token")
# The reply to a dump waits for one rank only, and a shared file system lags.
_WAIT_SECONDS = 10.0
_POLL = 0.2


class DumpError(Exception):
    """The message is the cause, as a sentence about the server."""


class MissingDumpError(DumpError):
    """The files are not all in the folder."""


class Dumps:
    """Make this before the dump is asked for."""

    def __init__(self, folder: Path, mode: str, ranks: int, engines: int) -> None:
        """mode: the recorder's. ranks: in each engine."""
        self._folder, self._by_rank, self._earlier = folder, mode in BY_RANK_MODES, set(folder.glob(PATTERN))
        self._files = engines * (ranks if self._by_rank else 1)

    def read(self) -> tuple[Trace, list[Path]]:
        dumps = self._wait()
        if len(dumps) < self._files:
            raise MissingDumpError(f"its dump is not {'all ' * bool(dumps)}in {self._folder} on this host")
        if len(dumps) > (self._files if self._by_rank else 1):
            raise DumpError(f"several engines dumped, and each file is a load of its own: {', '.join(map(str, dumps))}")
        try:
            with naming(self._folder):
                return _read_records(dumps) if self._by_rank else read_trace(dumps[0]), dumps
        except FileError as error:
            raise DumpError(f"no load was recorded. {error}") from None

    def tidy(self, dumps: list[Path]) -> list[Path]:
        """Delete those that have been read, unless they hold more than their counts. Returns those that stay."""
        for dump in () if self._by_rank else dumps:
            # Another user's stay, and the caller says so.
            with suppress(OSError):
                dump.unlink()
        return [dump for dump in dumps if dump.exists()]

    def _wait(self) -> list[Path]:
        deadline, sizes = time.monotonic() + _WAIT_SECONDS, None
        while True:
            dumps = sorted(set(self._folder.glob(PATTERN)) - self._earlier)
            sizes, last = [dump.stat().st_size for dump in dumps], sizes
            growing = bool(dumps) and sizes != last
            if not growing and (len(dumps) >= self._files or time.monotonic() > deadline):
                return dumps
            time.sleep(_POLL)
