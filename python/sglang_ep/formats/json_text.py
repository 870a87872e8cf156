"""JSON, in which a dump's steps become arrays one at a time. As Python lists they would take ten times the memory."""

import json
import re
from collections import Counter
from typing import Any

import numpy as np

from sglang_ep.formats.arrays import as_array
from sglang_ep.formats.faults import require_room, require_size

_MOST_OTHER_BYTES = 256 * 2**20
_STEPS = re.compile(r'(?:\A|"logical_count"\s*:)\s*(\[)\s*(?=\[\s*\[)')
_BETWEEN_STEPS = re.compile(r"\s*([,\]])\s*")
_STAND_IN = "\0steps"


def parse_json(text: str) -> Any:
    try:
        if not (opening := _STEPS.search(text)):
            return _parse_whole(text, None)
        steps, end = _parse_steps(text, opening.end())
        rest = text[: opening.start(1)] + json.dumps(_STAND_IN) + "\n" * text.count("\n", opening.start(1), end)
        return _parse_whole(rest + text[end:], steps)
    except json.JSONDecodeError as error:
        fault = "truncated" if not error.doc[error.pos : error.pos + 80].strip() else "truncated, or not valid JSON"
        raise ValueError(f"it is {fault}: {error.msg} (line {error.lineno}, column {error.colno})") from None


def _parse_whole(text: str, steps: np.ndarray | None) -> object:
    def restored(value: object) -> object:
        return steps if isinstance(value, str) and value == _STAND_IN else value

    def build(pairs: list[tuple[str, object]]) -> dict[str, object]:
        if len(built := {key: restored(value) for key, value in pairs}) < len(pairs):
            repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise ValueError(f"it is ambiguous: the key `{repeated}` stands twice")
        return built

    require_size(len(text), "its JSON, apart from a dump's steps,", _MOST_OTHER_BYTES)
    return restored(json.loads(text, object_pairs_hook=build))


def _parse_steps(text: str, position: int) -> tuple[np.ndarray, int]:
    """position: of the first step. Returns [steps, layers, experts], and where their list ends."""
    decoder = json.JSONDecoder()
    steps: list[np.ndarray] = []
    while True:
        lists, position = decoder.raw_decode(text, position)
        steps.append(as_array(lists, f"step {len(steps)}"))
        if steps[-1].shape != steps[0].shape:
            shapes = list(steps[-1].shape), list(steps[0].shape)
            raise ValueError(f"it is ragged: step {len(steps) - 1} has shape {shapes[0]}, and step 0 {shapes[1]}")
        require_room((len(steps), *steps[0].shape), steps[-1].itemsize)
        if not (mark := _BETWEEN_STEPS.match(text, position)):
            raise json.JSONDecodeError("Expecting ',' delimiter", text, position)
        position = mark.end()
        if mark[1] == "]":
            return np.stack(steps), position
