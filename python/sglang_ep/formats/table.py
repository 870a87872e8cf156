"""A CSV file's columns: which hold labels and which values."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import TextIO

import numpy as np

from sglang_ep.formats.arrays import narrowed
from sglang_ep.formats.faults import quoted, require_room
from sglang_ep.formats.numbers import decimal_point, is_number, parse_number, stem
from sglang_ep.formats.sheet import TOTAL, Row, Sheet, read_sheet, usual_width

_AXIS_TITLE = re.compile(
    r"(?:moe|model|logical)?[\W_]*(?:(?P<step>step|iter|iteration)|(?P<layer>layer)|(?P<expert>expert))s?"
    r"[\W_]*(?:id|idx|index|no|number|name|[/\\] *experts?)?\W*",
    re.IGNORECASE,
)
# The titles that pandas gives its index column.
_INDEX_TITLE = re.compile(r"|index|unnamed: 0", re.IGNORECASE)


@dataclass(frozen=True)
class Table:
    """A table's numbers and labels.

    values: [rows, columns]. titles: those columns', or empty. keys: each row's label on an axis, by the axis.
    key_titles: those of the keys' columns, where they have one.
    """

    values: np.ndarray
    titles: list[str] = field(default_factory=list)
    keys: dict[str, list[str]] = field(default_factory=dict)
    doubts: list[str] = field(default_factory=list)
    key_titles: dict[str, str] = field(default_factory=dict)


def read_table(text: TextIO) -> Table:
    sheet = read_sheet(text)
    width = len(sheet.header) or usual_width(sheet.sample)
    axes, columns, doubts = _columns(sheet, width)
    point = decimal_point(cell for column in columns for cell in _cells(sheet, column))
    point = point or ("." if sheet.separator == "," else None)

    keys: dict[str, list[str]] = {axis: [] for axis in axes}
    values, needed = [], max([*columns, *axes.values()]) + 1
    for row in sheet.rows:
        if not needed <= len(row.cells) <= width:
            usual = f"the header has {width}" if sheet.header else f"others have {width}"
            raise ValueError(f"it is ragged or truncated: line {row.line} has {len(row.cells)} cells, and {usual}")
        if row.cells != sheet.header:
            for axis, column in axes.items():
                keys[axis].append(row.cells[column])
            values.append(_values(row, columns, point))
            require_room((len(values), len(columns)), values[-1].itemsize)
    titles = [sheet.header[column] for column in columns if sheet.header]
    return Table(
        np.stack(values), titles, keys, doubts, {axis: sheet.header[axes[axis]] for axis in axes if sheet.header}
    )


def _cells(sheet: Sheet, column: int) -> list[str]:
    return [row.cells[column] for row in sheet.sample if column < len(row.cells) and row.cells[column]]


def _columns(sheet: Sheet, width: int) -> tuple[dict[str, int], list[int], list[str]]:
    """The column of each axis's labels, the columns of values, and what was assumed."""
    header = sheet.header
    axes: dict[str, int] = {}
    for column, title in enumerate(header):
        if (named := _AXIS_TITLE.fullmatch(title)) and axes.setdefault(str(named.lastgroup), column) != column:
            raise ValueError(f"it is ambiguous: two columns are titled {named.lastgroup}")
    # A sheet need not start in its first column.
    margin = next((column for column in range(width) if _cells(sheet, column)), 0)
    rest = [column for column in range(margin, width) if column not in axes.values()]
    usual, alike = (
        Counter(stem(header[column]) for column in rest if header).most_common(1)[0] if header and rest else ("", 0)
    )

    def holds_values(column: int) -> bool:
        if alike > max(len(rest) // 2, 1):
            return stem(header[column]) == usual
        if header and (TOTAL.fullmatch(header[column]) or _INDEX_TITLE.fullmatch(header[column])):
            return False
        cells = _cells(sheet, column)
        return 2 * sum(map(is_number, cells)) >= len(cells) or not (header or column == margin)

    columns = list(filter(holds_values, rest))
    if not columns:
        raise ValueError("it is empty: it has no column of counts")
    others = sorted(set(rest) - set(columns))
    if (
        "layer" not in axes
        and "expert" not in axes
        and (leading := [column for column in others if column < columns[0]])
    ):
        axes["layer"] = leading[-1]
    left_out = [header[column] for column in others if column not in axes.values() and header[column]]
    return (
        axes,
        columns,
        [f"its column {quoted(title)} was left out" for title in left_out if not TOTAL.fullmatch(title)],
    )


def _values(row: Row, columns: list[int], point: str | None) -> np.ndarray:
    cells = [row.cells[column] for column in columns]
    if all(cells) and (digits := "".join(cells)).isascii() and digits.isdecimal():
        return narrowed(np.array(cells, np.float64))
    values = np.empty(len(cells))
    for place, (column, cell) in enumerate(zip(columns, cells, strict=True)):
        try:
            values[place] = parse_number(cell, point)
        except ValueError as error:
            raise ValueError(f"line {row.line}, column {column + 1}: {error}") from None
    return narrowed(values)
