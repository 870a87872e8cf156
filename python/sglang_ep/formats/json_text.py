"""Parse JSON. A large dump's steps become arrays one at a time: as Python lists they take ten times the memory."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from sglang_ep.formats.arrays import as_array
from sglang_ep.formats.faults import require_model, require_room, require_size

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
