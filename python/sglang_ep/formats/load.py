"""`read_load`: tell a load's format from its content."""

import os
import time
import warnings
from collections.abc import Iterable
from contextlib import suppress
from numbers import Integral
from pathlib import Path

import numpy as np

from sglang_ep.formats import folders
from sglang_ep.formats.arrays import as_array
from sglang_ep.formats.containers import read_content
from sglang_ep.formats.faults import MOST_SLOTS, FileError, naming, quoted
from sglang_ep.formats.folders import rank_files, sum_ranks
from sglang_ep.formats.placement import PLACEMENT_KEYS
from sglang_ep.formats.table import Table, load_layout
from sglang_ep.formats.trace import (
    RecordedCosts,
    RecordedLaunch,
    Trace,
    checked,
    doubting_placement,
    from_records,
    from_topk_ids,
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
        if path.is_dir() or (folders.belongs_to_statistics(path) and path.exists()):
            return _from_folder(path if path.is_dir() else path.parent).with_experts(experts)
        return to_trace(read_content(path), experts=experts, path=path).with_experts(experts)


def read_rank_files(paths: Iterable[Path]) -> Trace:
    return oldest_first(checked(from_records(map(_opened, paths))), is_ring=False)


def to_trace(content: object, path: Path, experts: int | None = None) -> Trace:
    trace = checked(_as_it_is(content, path, experts))
    # Only SGLang's recorder writes its steps to a ring.
    from_sglang = isinstance(content, dict) and LOAD_KEY in content
    return oldest_first(trace if trace.numbered else doubting_placement(trace), is_ring=from_sglang)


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
    if any(map(folders.belongs_to_statistics, paths)):
        return oldest_first(checked(folders.read_statistics(folder)), is_ring=False)
    dumps = [path for path in paths if path.suffix.lower() == ".pt" and not path.name.startswith(".")]
    if not dumps and (files := rank_files(paths)):
        summed = sum_ranks(files, lambda path: _as_it_is(read_content(path), path, of_a_rank=True))
        return oldest_first(checked(summed), is_ring=False)
    if not dumps:
        raise ValueError(
            f"the folder has neither TensorRT-LLM's {folders.META}, nor SGLang's .pt files, nor a rank0.csv"
        )
    return read_trace(dumps[0]) if len(dumps) == 1 else read_rank_files(dumps)


def _opened(path: Path) -> tuple[Path, object]:
    with naming(path):
        return path, read_content(path)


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
                return read_rank_files(dumps) if self._by_rank else read_trace(dumps[0]), dumps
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
