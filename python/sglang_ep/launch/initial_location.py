"""Read `--init-expert-location` as the `sglang-ep` command reads its files, and check it against the model."""

from pathlib import Path
from typing import Any

import numpy as np

from sglang_ep.config import EpConfig, LaunchError
from sglang_ep.formats.arrays import as_array, parse_json
from sglang_ep.formats.containers import read_content
from sglang_ep.formats.faults import FileError, naming
from sglang_ep.formats.load import LOAD_KEY, to_trace
from sglang_ep.formats.placement import SGLANG_KEY, checked_placement


def read_initial_location(
    value: str, config: EpConfig, *, layers: int, experts: int, slots: int
) -> tuple[str, np.ndarray] | None:
    """Return SGLang's key for what it is, a placement or a load, and its array. value: a file's path, or JSON text.

    The placement that a server saves for itself may have any number of slots, and is None until it has saved one.
    """
    if (resumes := config.resumes(value)) and not Path(value).exists():
        return None
    shown = " ".join((value if len(value) <= 200 else value[:200] + "...").split())
    model = f"the model has {layers} layers of {experts} experts"
    try:
        with naming(f"--init-expert-location {shown} cannot be used"):
            content = parse_json(value) if value.lstrip().startswith("{") else read_content(Path(value))
            if not isinstance(content, dict) or not {SGLANG_KEY, LOAD_KEY} & content.keys():
                raise ValueError(
                    f"it has neither `{SGLANG_KEY}` nor `{LOAD_KEY}`; `sglang-ep plan` writes a file that has"
                )
            if SGLANG_KEY in content:
                placement = _placement(content, (layers, None if resumes else slots), model)
                return SGLANG_KEY, checked_placement(placement, experts)
            load = to_trace({LOAD_KEY: content[LOAD_KEY]}, Path(value)).counts
            if load.shape[-2:] != (layers, experts):
                raise ValueError(f"its shape is {list(load.shape)}, but {model}")
            return LOAD_KEY, load
    except FileError as error:
        raise LaunchError(str(error)) from None


def _placement(content: dict[str, Any], shape: tuple[int, int | None], model: str) -> np.ndarray:
    if len(content) > 1:
        raise ValueError(f"SGLang takes no other key beside `{SGLANG_KEY}`, and it has {sorted(content)}")
    placement = as_array(content[SGLANG_KEY], f"`{SGLANG_KEY}`")
    if placement.ndim != 2 or placement.shape != (shape[0], shape[1] or placement.shape[1]):
        slots = f", and --ep-num-redundant-experts makes that {shape[1]} slots" * bool(shape[1])
        raise ValueError(f"its shape is {list(placement.shape)}, but {model}{slots}")
    return placement
