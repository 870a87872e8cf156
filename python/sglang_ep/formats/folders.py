"""Loads that have a file for each rank."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from sglang_ep.formats.arrays import narrowed, require_fit
from sglang_ep.formats.containers import read_content
from sglang_ep.formats.faults import naming, quoted, require_model, require_room, require_size
from sglang_ep.formats.trace import Trace

# A folder with a file of counts for each rank.


_NAME = re.compile(r".*rank[\W_]*(\d+)(?!\d).*\.(csv|tsv|txt|json|npy|npz)", re.IGNORECASE)


def rank_files(paths: list[Path]) -> list[Path]:
    """Return those of a folder's files that are named for a rank, in order. No rank may be missing or repeated."""
    named = sorted(
        (int(name[1]), path) for path in paths if (name := _NAME.fullmatch(path.name)) and path.name[0] != "."
    )
    for expected, (rank, path) in enumerate(named):
        if rank != expected:
            raise ValueError(
                f"it has no file of rank {expected}"
                if rank > expected
                else f"it is ambiguous: {path.name} is a second file of rank {rank}"
            )
    return [path for _, path in named]


def sum_ranks(paths: list[Path], read: Callable[[Path], Trace]) -> Trace:
    """Add up the ranks' counts. A file that lists them by id need not reach the last layer or expert; others must."""
    with naming(paths[0]):
        total, doubts, by_id = read(paths[0]), [], True
    counts = np.zeros((0,) * total.counts.ndim)
    for path in paths:
        with naming(path):
            own = read(path)
            shape, by_id = own.counts.shape, by_id and own.by_id
            if shape[:-2] != total.counts.shape[:-2] or (not by_id and shape != total.counts.shape):
                raise ValueError(
                    f"its shape is {list(shape)}, and that of {paths[0].name} is {list(total.counts.shape)}"
                )
            if not (own.counts >= 0).all():
                raise ValueError("it has a count that is negative or NaN")
            grown = np.maximum(shape, counts.shape)
            require_fit(grown.tolist(), counts.itemsize)
            counts = np.pad(counts, [(0, more) for more in grown - counts.shape])
            counts[tuple(map(slice, shape))] += own.counts
            doubts += own.doubts
    remark = f"the files of {len(paths)} ranks were summed"
    return Trace(
        narrowed(counts), numbered=total.numbered, by_id=by_id, doubts=list(dict.fromkeys(doubts)), remarks=[remark]
    )


# TensorRT-LLM's expert statistics: a folder with `meta_info.json`, and a safetensors file for each rank.


META = "meta_info.json"
_RANK_FILE = re.compile(r"rank_?(\d+)\.safetensors", re.IGNORECASE)
_KEY = re.compile(r"(\d+)_(\d+)")


def belongs_to_statistics(path: Path) -> bool:
    return path.name.lower() == META or bool(_RANK_FILE.fullmatch(path.name))


def read_statistics(folder: Path) -> Trace:
    with naming(meta_path := next((path for path in folder.iterdir() if path.name.lower() == META), folder / META)):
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
                    raise ValueError(f"`{key}` has shape {list(row.shape)}, but {META} says {experts} experts")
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
