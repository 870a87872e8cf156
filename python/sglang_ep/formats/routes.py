"""Loads that were saved token by token, or pass by pass."""

import re
import zlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from sglang_ep.formats.arrays import as_array, first
from sglang_ep.formats.faults import MOST_SLOTS, naming, require_model, require_room
from sglang_ep.formats.trace import Trace

_PADDING = -1
_IDS_AT_ONCE = 2**22
_DUMP_NAME, _ONE_DUMP_SECONDS = re.compile(r".*_(\d+\.\d+)_\d+\.pt", re.IGNORECASE), 10


def count_routes(topk_ids: np.ndarray, experts: int) -> np.ndarray:
    """topk_ids: [tokens, layers, top_k]. Returns [layers, experts]."""
    layers = topk_ids.shape[1]
    require_model(layers, experts)
    offsets = np.arange(layers)[:, None] * (experts + 1) - _PADDING
    counts = np.zeros(layers * (experts + 1), np.int64)
    for part in np.array_split(topk_ids, topk_ids.size // _IDS_AT_ONCE + 1):
        counts += np.bincount((part.astype(np.int64) + offsets).ravel(), minlength=len(counts))
    return counts.reshape(layers, -1)[:, 1:].copy()


def from_topk_ids(content: dict[str, object], counts: np.ndarray | None) -> Trace:
    """counts: the file's own counts, if it has any. They must agree with its `topk_ids`."""
    ids, by_id = as_array(content["topk_ids"], "`topk_ids`"), False
    if ids.ndim != 3 or not ids.size:
        raise ValueError(f"`topk_ids` has shape {list(ids.shape)}, not [tokens, layers, top_k] with none of them 0")
    if counts is not None and counts.ndim:
        experts = counts.shape[-1]
    elif "num_experts" in content:
        experts = int(np.asarray(content["num_experts"]).item())
    else:
        experts = int(np.clip(np.nan_to_num(float(ids.max())), 0, MOST_SLOTS - 1)) + 1
        by_id = True
    _require_ids(ids, experts, "`topk_ids`", ("token", "layer", "choice"))
    totals = count_routes(ids, experts)
    if counts is None:
        return Trace(totals, ids, by_id=by_id)
    if not np.array_equal(counts.sum(axis=0) if counts.ndim == 3 else counts, totals):
        raise ValueError("it is ambiguous: its counts are not those of its `topk_ids`, as [tokens, layers, top_k]")
    return Trace(counts, ids) if counts.ndim == 2 else Trace(counts, sample=ids)


def with_sample(trace: Trace, content: object, name: str) -> Trace:
    """Add a sample of tokens, which need not add up to the counts. name: what the file calls it."""
    ids, shape = as_array(content, name), trace.counts.shape[-2:]
    if len(shape) < 2 or ids.ndim != 3 or not ids.size or ids.shape[1] != shape[0]:
        raise ValueError(f"{name} has shape {list(ids.shape)}, not [tokens, layers, top_k] for counts of {list(shape)}")
    _require_ids(ids, shape[1], name, ("token", "layer", "choice"))
    return replace(trace, sample=ids.astype(np.int16))


def from_records(dumps: Iterable[tuple[Path, object]]) -> Trace:
    """The files of SGLang's `per_token` and `per_pass` modes, one for each rank, and what each holds."""
    by_rank: dict[int, list[tuple[Path, dict[int, int]]]] = {}
    passes: dict[int, np.ndarray] = {}
    for path, dump in dumps:
        with naming(path):
            for rank, own in _passes_by_rank(dump).items():
                earlier = by_rank.setdefault(rank, [])
                sums = {step: zlib.crc32(counts.tobytes()) for step, counts in own.items()}
                if not any(_repeats(path, sums, *other, rank) for other in earlier):
                    for step, counts in own.items():
                        passes[step] = passes.get(step, 0) + counts
                        require_room((len(passes), *counts.shape), counts.itemsize)
                earlier.append((path, sums))
    if not passes:
        raise ValueError("it is empty: it has no records")
    remark = f"it has the records of rank {', '.join(map(str, sorted(by_rank)))}; a folder's files are summed"
    return Trace(np.stack([passes[step] for step in sorted(passes)]), numbered=True, remarks=[remark])


def _passes_by_rank(dump: object) -> dict[int, dict[int, np.ndarray]]:
    if not isinstance(dump, dict) or not {"records", "last_physical_to_logical_map"} <= dump.keys():
        raise ValueError("it is not one rank's `records` with their map; name the one file to read")
    placement = as_array(dump["last_physical_to_logical_map"], "its map")
    _require_ids(placement, MOST_SLOTS, "its map", ("layer", "slot"), lowest=0)
    found: dict[int, dict[int, np.ndarray]] = {}
    for record in dump["records"]:
        own, step = found.setdefault(int(record.get("rank", 0)), {}), int(record["forward_pass_id"])
        own[step] = own.get(step, 0) + _logical_counts(record, placement.astype(np.int64))
        require_room((len(own), *own[step].shape), own[step].itemsize)
    return found


def _repeats(path: Path, own: dict[int, int], other: Path, others: dict[int, int], rank: int) -> bool:
    """Say whether a second file of one rank has the same routes as the first, or else further ones.

    Ranks that divide their experts between them all write the same number, at the same time and of the same passes.
    own, others: each pass's checksum.
    """
    times = [float(found[1]) for each in (path, other) if (found := _DUMP_NAME.fullmatch(each.name))]
    if own.keys() != others.keys() or len(times) < 2 or abs(times[0] - times[1]) > _ONE_DUMP_SECONDS:
        raise ValueError(f"it is ambiguous: {other.name} is of rank {rank} too; keep one recording")
    return own == others


def _logical_counts(record: dict[str, object], placement: np.ndarray) -> np.ndarray:
    if "global_physical_count" in record:
        physical = as_array(record["global_physical_count"], "`global_physical_count`")
    else:
        ids = as_array(record.get("topk_ids_of_layer"), "a record's `topk_ids_of_layer`", ends_with_layers=False)
        _require_ids(ids, placement.shape[1], "`topk_ids_of_layer`", ("layer", "token", "choice"))
        physical = count_routes(ids.swapaxes(0, 1), placement.shape[1])
    if physical.shape != placement.shape:
        raise ValueError(f"a record's shape is {list(physical.shape)}, and its map's {list(placement.shape)}")
    if not (physical >= 0).all():
        raise ValueError(f"pass {record['forward_pass_id']} has a count that is negative or NaN")
    counts = np.zeros((len(placement), placement.max() + 1), np.result_type(physical, np.int32))
    np.add.at(counts, (np.arange(len(placement))[:, None], placement), physical)
    return counts


def _require_ids(ids: np.ndarray, limit: int, name: str, axes: tuple[str, ...], lowest: int = _PADDING) -> None:
    if ids.ndim != len(axes):
        raise ValueError(f"{name} has shape {list(ids.shape)}, not [{', '.join(axes)}]")
    wrong = (ids < lowest) | (ids >= limit) | (ids != np.floor(ids) if ids.dtype.kind == "f" else False)
    if wrong.any():
        raise ValueError(f"{name} is {ids[wrong][0]} at {first(wrong, axes)}, which is no id from 0 to {limit - 1}")
