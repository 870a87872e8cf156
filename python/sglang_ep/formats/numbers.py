"""Numbers as spreadsheets spell them, and within labels."""

import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from sglang_ep.formats.faults import quoted

_GROUPING = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")
_EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_SPELLINGS = {
    point: re.compile(
        rf"[+-]?(\d+|[1-9]\d{{0,2}}(\{group}\d{{2,3}})*\{group}\d{{3}}|(?=\{point}\d))(\{point}\d*)?([eE][+-]?\d+)?"
    )
    for point, group in (".,", ",.")
}
_WORDS = ("nan", "inf", "infinity")


def is_number(cell: str) -> bool:
    return bool(_points(_plain(cell)))


def decimal_point(cells: Iterable[str]) -> str | None:
    """The decimal point that the cells use, "." or ",", or None if they do not show which."""
    shown = {points[0] for cell in cells if len(points := _points(_plain(cell))) == 1}
    return shown.pop() if len(shown) == 1 else None


def parse_number(cell: str, point: str | None) -> float:
    """Read a cell. point: the file's decimal point if known, without which 1.234 and 1,234 are ambiguous."""
    text = _plain(cell)
    if not (points := _points(text)):
        raise ValueError(f"{quoted(cell)} is not a number" if cell else "a cell is empty")
    if point is None and _EITHER_WAY.fullmatch(text):
        raise ValueError(f"{quoted(cell)} is ambiguous, a fraction or thousands: save it with no thousands separator")
    point = point if point in points else points[0]
    return float(text.replace("," if point == "." else ".", "").replace(",", "."))


def _plain(cell: str) -> str:
    """Remove the spaces and apostrophes between thousands. No such number starts with 0, so `0 722` is two."""
    return _GROUPING.sub(" " if cell.startswith("0") else "", cell.replace("\u2212", "-"))


def _points(text: str) -> list[str]:
    """List the decimal points under which the text is a number."""
    if text.lower().lstrip("+-") in _WORDS:
        return list(_SPELLINGS)
    return [point for point, spelling in _SPELLINGS.items() if spelling.fullmatch(text)]


def counts_up(numbers: ArrayLike) -> bool:
    """Whether the numbers are whole, and each is one more than the last."""
    values = np.asarray(numbers, np.float64)
    return bool(np.isfinite(values).all() and values[0] % 1 == 0 and (np.diff(values) == 1).all())


def stem(label: str) -> str:
    """The label without its case or its numbers, so that `layer_3` and `Layer_12` are equal."""
    return "0" if is_number(label) else re.sub(r"\d+", "0", label.lower())


def label_numbers(labels: list[str]) -> list[int]:
    """Return each label's number if the labels differ in nothing else, and otherwise an empty list."""
    if all(map(is_number, labels)):
        numbers = [parse_number(label, ".") for label in labels]
        return [int(number) for number in numbers] if all(n >= 0 and n.is_integer() for n in numbers) else []
    parts = [part for label in labels if (part := re.fullmatch(r"[^\d-]*(?:(?<=\w)-)?(\d{1,15})\D*", label))]
    return [int(part[1]) for part in parts] if len(parts) == len(labels) and len(set(map(stem, labels))) == 1 else []
