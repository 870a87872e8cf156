"""Check `--init-expert-location` before weights load. SGLang reads it later, in each rank, and trusts it."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sglang_ep.settings import LaunchError

_PLACEMENT, _LOAD = "physical_to_logical_map", "logical_count"


def check_initial_location(value: str, *, layers: int, experts: int, slots: int) -> None:
    """value: the flag's, which is `trivial`, the path of a .pt or .json file, or JSON text."""
    if value == "trivial":
        return
    try:
        content = _read(value)
        if not isinstance(content, dict) or not {_PLACEMENT, _LOAD} & content.keys():
            raise ValueError(f"it has neither `{_PLACEMENT}` nor `{_LOAD}`")
        if _PLACEMENT in content:
            _check_placement(content, layers, experts, slots)
        else:
            _check_load(np.asarray(content[_LOAD], dtype=np.float64), layers, experts)
    except Exception as error:  # torch.load raises whatever its unpickler meets
        shown = value if len(value) <= 200 else value[:200] + "..."
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise LaunchError(f"--init-expert-location {' '.join(shown.split())} cannot be used: {cause}") from None


def _read(value: str) -> Any:
    if value.endswith(".pt"):
        return torch.load(value, map_location="cpu", weights_only=True)
    if value.endswith(".json"):
        return json.loads(Path(value).read_text())
    if not value.lstrip().startswith("{"):
        raise ValueError("it is not JSON text, and its name ends in neither .pt nor .json")
    return json.loads(value)


def _check_placement(content: dict[str, Any], layers: int, experts: int, slots: int) -> None:
    if len(content) > 1:
        raise ValueError(f"SGLang takes no other key beside `{_PLACEMENT}`, and it has {sorted(content)}")
    placement = np.asarray(content[_PLACEMENT])
    if placement.shape != (layers, slots):
        raise ValueError(
            f"its shape is {list(placement.shape)}, but the model has {layers} layers of {experts} experts, "
            f"and --ep-num-redundant-experts makes that {slots} slots"
        )
    if placement.dtype.kind != "i" or placement.min() < 0 or placement.max() >= experts:
        raise ValueError(f"its entries must be whole numbers from 0 to {experts - 1}")
    for layer, row in enumerate(placement):
        if len(missing := np.setdiff1d(np.arange(experts), row)):
            raise ValueError(f"layer {layer} has no slot for expert {missing[0]}")


def _check_load(load: np.ndarray, layers: int, experts: int) -> None:
    if load.ndim not in (2, 3) or load.shape[-2:] != (layers, experts):
        raise ValueError(f"its shape is {list(load.shape)}, but the model has {layers} layers of {experts} experts")
    if not np.isfinite(load).all() or (load < 0).any():
        raise ValueError("its counts must be finite and not negative")
