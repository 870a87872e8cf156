"""From JSON, nested lists and tensors to arrays."""

import json
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from sglang_ep.formats.faults import quoted, require_model, require_room, require_size


def as_array(value: object, name: str, ends_with_layers: bool = True) -> np.ndarray:
    """A list, tensor or array as an array of numbers, without a copy where possible.

    ends_with_layers: its last two axes are layers and something no longer than experts, and are held to the limits.
    """
    require_fit(getattr(value, "shape", ()), max(getattr(value, "itemsize", 4), 1), ends_with_layers)
    if isinstance(value, (list, tuple)):
        return narrowed(_from_lists(value, name, ends_with_layers))
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        require_room(value.shape, max(value.element_size(), 4))
        value = value.detach().to_dense()
        value = (value.float() if value.is_floating_point() and value.element_size() < 4 else value).numpy()
    if not isinstance(value, np.ndarray):
        raise ValueError(f"{name} must be an array, but is {quoted(value)}")
    if value.dtype.kind not in "iuf":
        raise ValueError(f"{name} must hold numbers, but holds {value.dtype}")
    require_room(value.shape, value.itemsize)
    # Half precision overflows when it is summed, and Numba takes no foreign byte order.
    dtype = np.float32 if value.dtype.kind == "f" and value.itemsize < 4 else value.dtype.newbyteorder("=")
    return value.astype(dtype, copy=False)


def require_fit(shape: Sequence[int], itemsize: int, ends_with_layers: bool = True) -> None:
    require_room(shape, itemsize)
    if ends_with_layers and len(shape):
        require_model(shape[-2] if len(shape) > 1 else 1, shape[-1])


def narrowed(values: np.ndarray) -> np.ndarray:
    """Return the values as int32 or int64, if that changes none of them."""
    for dtype in (np.int32, np.int64):
        with np.errstate(invalid="ignore"):
            whole = values.astype(dtype)
        if np.array_equal(whole, values):
            return whole
    return values


def first(found: np.ndarray, axes: tuple[str, ...]) -> str:
    """Where the first True is, in words. axes: their names, of which the last ones are used."""
    index = np.unravel_index(found.argmax(), found.shape)
    return ", ".join(f"{axis} {place}" for axis, place in zip(axes[-found.ndim :], index, strict=True))


def _from_lists(lists: list[object] | tuple[object, ...], name: str, ends_with_layers: bool) -> np.ndarray:
    shape: list[int] = []
    item: object = lists
    while isinstance(item, (list, tuple)) and len(shape) < 5:
        shape.append(len(item))
        item = item[0] if item else None
    # Check the size first: a small pickle or YAML file can refer to one list many times.
    require_fit([*shape, *getattr(item, "shape", ())], 8, ends_with_layers)
    _require_regular(lists, shape, name)
    return np.array(lists, np.float64)


def _require_regular(item: object, shape: list[int], name: str) -> None:
    if not isinstance(item, (list, tuple)):
        raise ValueError(f"it is ragged: {name} is {quoted(item)}, where a list is expected")
    if len(item) != shape[0]:
        raise ValueError(f"it is ragged: {name} has {len(item)} entries, and the first like it has {shape[0]}")
    if len(shape) > 1:
        for index, part in enumerate(item):
            _require_regular(part, shape[1:], f"{name}[{index}]")
    elif not set(map(type, item)) <= {int, float}:
        for index, part in enumerate(item):
            if type(part) not in (int, float) and not hasattr(part, "shape"):
                raise ValueError(f"{name}[{index}] is {quoted(part)}, which is not a number")


# Parse JSON. A large dump's steps become arrays one at a time: as Python lists they take ten times the memory.


_PARSED_WHOLE_BYTES, _MOST_PART_BYTES = 4 * 2**20, 256 * 2**20
_STEPS_KEY = "logical_count"


class _Key(str):
    """A key that a dict keeps beside an equal one, so that a repeated key is seen."""

    __hash__ = object.__hash__


def parse_json(text: str) -> Any:
    try:
        if len(text) > _PARSED_WHOLE_BYTES and text.lstrip().startswith("["):
            return _parse_steps(msgspec.Raw(text))
        if len(text) > _PARSED_WHOLE_BYTES and f'"{_STEPS_KEY}"' in text:
            return _parse_dump(text)
        return _parse_whole(text)
    except (json.JSONDecodeError, msgspec.DecodeError) as error:
        raise ValueError(f"it is truncated, or not valid JSON: {error}") from None


def _parse_whole(text: str | bytes) -> object:
    require_size(len(text), "its JSON, apart from a dump's steps,", _MOST_PART_BYTES)
    return json.loads(text, object_pairs_hook=_unique)


def _parse_dump(text: str) -> dict[str, object]:
    # Python writes these words, which strict JSON does not have. No count may be one of them.
    text = text.replace("NaN", "null").replace("-Infinity", "null").replace("Infinity", "null")
    parts = msgspec.json.decode(text, type=dict[_Key, msgspec.Raw], dec_hook=lambda _, key: _Key(key))
    fields = _unique([(str(key), part) for key, part in parts.items()])
    return {key: _parse_steps(part) if key == _STEPS_KEY else _parse_whole(bytes(part)) for key, part in fields.items()}


def _unique(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"it is ambiguous: the key `{repeated}` stands twice")
    return fields


def _parse_steps(text: msgspec.Raw) -> np.ndarray:
    """Parse each step of a dump by itself, and return [steps, layers, experts]."""
    # Each part takes memory, so rows that are longer than any model's are refused before the text is cut up.
    commas, lists = map(bytes(text).count, (b",", b"["))
    require_model(1, commas // max(lists, 1))
    parts = msgspec.json.decode(text, type=list[msgspec.Raw])
    steps: list[np.ndarray] = []
    for index, part in enumerate(parts):
        require_size(len(part), f"step {index}", _MOST_PART_BYTES)
        steps.append(step := as_array(msgspec.json.decode(part), f"step {index}"))
        if step.shape != steps[0].shape:
            shapes = list(step.shape), list(steps[0].shape)
            raise ValueError(f"it is ragged: step {index} has shape {shapes[0]}, and step 0 {shapes[1]}")
        require_room((len(parts), *step.shape), step.itemsize)
    return np.array(steps)
