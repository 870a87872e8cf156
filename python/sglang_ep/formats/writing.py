"""Write loads and placements. A reader, or a crash, finds the old file or the new one, whole."""

import itertools
import json
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from sglang_ep.formats.containers import import_torch
from sglang_ep.formats.faults import naming
from sglang_ep.formats.load import LOAD_KEY, SAMPLE_KEY
from sglang_ep.formats.placement import ASCEND_KEY, SGLANG_KEY, TENSORRT_KEY
from sglang_ep.formats.trace import RecordedCosts, RecordedLaunch

LOAD_SUFFIXES = (".pt", ".json", ".npz")
# The file types that each engine reads.
PLACEMENT_SUFFIXES = {"sglang": (".json", ".pt"), "vllm-ascend": (".json",), "tensorrt-llm": (".yaml", ".yml")}


def check_output(path: Path, suffixes: tuple[str, ...] = (), inputs: tuple[Path | None, ...] = ()) -> None:
    """Refuse a path that cannot be written. Call it first, so that no long job is wasted."""
    with naming(path):
        if path.exists() and not path.is_file():
            raise ValueError("it exists, and is not a regular file")
        if path.exists() and any(source and source.exists() and source.samefile(path) for source in inputs):
            raise ValueError("it is an input too, and would be overwritten")
        if suffixes and path.suffix not in suffixes:
            raise ValueError(f"its name must end in {' or '.join(suffixes)}")
        if not (folder := path.resolve().parent).is_dir() or not os.access(folder, os.W_OK):
            raise ValueError(f"{folder} is not a folder that can be written to")
        if path.suffix == ".pt":
            import_torch()


@contextmanager
def replacing(path: Path, private: bool = False) -> Iterator[BinaryIO]:
    with naming(path):
        target = path.resolve()
        draft = target.with_name(f".sglang-ep-{uuid.uuid4().hex}")
        try:
            with draft.open("xb") as file:
                if private:
                    draft.chmod(0o600)
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.exists() and not private:
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def keep_copy(path: Path) -> Path:
    """Copy a file that is about to be replaced, to a name that has the time at which it was written."""
    with naming(path):
        written = time.strftime("%Y%m%d-%H%M%S", time.gmtime(path.stat().st_mtime))
        names = (path.with_stem(f"{path.stem}.{written}{'-' * more}") for more in itertools.count())
        return Path(shutil.copy2(path, next(name for name in names if not name.exists())))


def write_load(
    path: Path,
    counts: np.ndarray,
    sample: np.ndarray | None = None,
    costs: RecordedCosts | None = None,
    launch: RecordedLaunch | None = None,
) -> None:
    """A file that has a sample of tokens is for its owner alone, since routes can give away a prompt."""
    arrays = {LOAD_KEY: counts} if sample is None else {LOAD_KEY: counts, SAMPLE_KEY: sample}
    arrays |= (costs.arrays() if costs else {}) | (launch.arrays() if launch else {})
    write_arrays(path, arrays, private=sample is not None)


def write_placement(path: Path, placement: np.ndarray, engine: str, ranks: int, is_moe: np.ndarray) -> None:
    """placement: [layers, slots], dense layers included. is_moe: [layers]."""
    if engine == "sglang":
        write_arrays(path, {SGLANG_KEY: placement})
        return
    text = _ascend_text(placement[is_moe], ranks) if engine == "vllm-ascend" else _tensorrt_text(placement, is_moe)
    with replacing(path) as file:
        file.write(text.encode())


def write_arrays(path: Path, arrays: dict[str, Any], private: bool = False) -> None:
    with replacing(path, private) as file:
        if path.suffix == ".pt":
            torch = import_torch()
            torch.save({key: torch.from_numpy(array) for key, array in arrays.items()}, file)
        elif path.suffix == ".npz":
            np.savez_compressed(file, **arrays)
        else:
            for number, (key, array) in enumerate(arrays.items()):
                opening = ("\n], " if number else "{") + f'"{key}": [\n'
                for index, row in enumerate(array):
                    file.write(((",\n" if index else opening) + json.dumps(row.tolist())).encode())
            file.write(b"\n]}\n")


def _ascend_text(rows: np.ndarray, ranks: int) -> str:
    layers = [
        {
            "layer_id": layer,
            "device_count": ranks,
            "device_list": [{"device_id": rank, "device_expert": experts} for rank, experts in enumerate(devices)],
        }
        for layer, devices in enumerate(rows.reshape(len(rows), ranks, -1).tolist())
    ]
    return json.dumps({"moe_layer_count": len(layers), ASCEND_KEY: layers}) + "\n"


def _tensorrt_text(placement: np.ndarray, is_moe: np.ndarray) -> str:
    import yaml

    assignments = {layer: placement[layer].tolist() for layer in np.flatnonzero(is_moe).tolist()}
    content = {"num_slots": placement.shape[1], "layer_updates_per_iter": 0, TENSORRT_KEY: assignments}
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    return yaml.dump(content, Dumper=dumper, sort_keys=False, default_flow_style=None, width=2**20)
