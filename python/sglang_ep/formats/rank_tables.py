"""A folder with a file of counts for each rank."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from sglang_ep.formats.arrays import narrowed, require_fit
from sglang_ep.formats.faults import naming
from sglang_ep.formats.trace import Trace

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
