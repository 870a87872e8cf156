"""Turn a CSV file's columns into a load or a placement."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TextIO

import numpy as np

from sglang_ep.formats.arrays import narrowed, require_fit
from sglang_ep.formats.faults import MOST_SLOTS, quoted, require_room
from sglang_ep.formats.sheet import (
    TOTAL,
    Row,
    Sheet,
    counts_up,
    decimal_point,
    is_number,
    label_numbers,
    parse_number,
    read_sheet,
    stem,
    usual_width,
)
from sglang_ep.formats.trace import Trace

# A CSV file's columns: which hold labels and which values.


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


# Turn a table into [layers, columns] or [steps, layers, columns].


_AXES = ("step", "layer", "expert")
# A row or column of this many consecutive numbers is taken for labels, since counts are unlikely to form one.
_SURE_ROW, _SURE_COLUMN = 16, 4
# No model has this many dense layers first, so a column that counts up from further on is of counts.
_MOST_DENSE = 64
_SUMMARY = re.compile(r"(max|min)(imum)?|median|std(ev)?|peak|p\d\d", re.IGNORECASE)
_SUMMARIES: tuple[Callable[..., np.ndarray], ...] = (np.max, np.min, np.sum, np.mean, np.median)
_ID_TITLE = re.compile(r".*(id|idx|index)\W*", re.IGNORECASE)


def load_layout(table: Table, experts: int | None = None, of_a_rank: bool = False) -> Trace:
    """Read a table as a load.

    experts: the model's, if known. of_a_rank: other files have the rest of the load, so any row may be missing.
    """
    if list(table.keys) == ["expert"] and all(re.match(r"l(ayer)?[\W_]*\d", title, re.I) for title in table.titles):
        table = Table(table.values.T, table.keys["expert"], {"layer": table.titles}, table.doubts)
    if not table.titles and not table.keys and _is_header(table.values):
        table = _without_first_row(table)
    table, (rows, columns) = _without_summaries(table), table.values.shape
    # Few models have an odd number of experts, so an odd column count suggests a column of row numbers.
    if experts != columns and (rows >= _SURE_COLUMN or columns % 2):
        table = _without_row_numbers(table)
    trace = _arranged(table, experts, of_a_rank)
    if "layer" in table.keys and re.search("layer", table.key_titles.get("layer", "") + trace.labels[0], re.IGNORECASE):
        return _at_their_numbers(trace, of_a_rank or bool(_ID_TITLE.fullmatch(table.key_titles.get("layer", ""))))
    if (numbers := label_numbers(trace.labels or [""])) and not counts_up(numbers):
        trace.doubts.append("its layers' numbers have gaps, and were taken only for their order")
    return trace


def placement_layout(table: Table) -> Trace:
    """Read a table as a placement, whose rows are the result's `counts`."""
    values = table.values
    # A row that counts up is a placement too, unless it names more experts than the others.
    if not table.titles and len(values) > 1 and counts_up(values[0]) and values[0, -1] > values[1:].max():
        table = _without_first_row(table)
    return _arranged(_without_row_numbers(table) if values.shape[1] % 2 else table)


def _at_their_numbers(trace: Trace, are_ids: bool) -> Trace:
    """Put rows that are called layers at the model's numbers. The layers that have no row are dense."""
    if not (numbers := label_numbers(trace.labels)):
        return trace
    if numbers[0] == 1 and counts_up(numbers) and not are_ids:
        doubt = (
            "its layers are numbered from 1, and the first was taken for layer 0; if it is layer 1, title them layer_id"
        )
        return replace(trace, doubts=[*trace.doubts, doubt])
    shape = (*trace.counts.shape[:-2], numbers[-1] + 1, trace.counts.shape[-1])
    require_fit(shape, trace.counts.itemsize)
    counts, named = trace.counts, dict(zip(numbers, trace.labels, strict=True))
    if len(numbers) < shape[-2]:
        counts = np.zeros(shape, counts.dtype)
        counts[..., numbers, :] = trace.counts
    gaps = [] if counts_up(numbers) else ["its layers' numbers have gaps, which were taken for dense layers"]
    labels = [named.get(layer, str(layer)) for layer in range(shape[-2])]
    return replace(trace, counts=counts, labels=labels, numbered=numbers[0] > 0 or are_ids, doubts=trace.doubts + gaps)


def _without_summaries(table: Table) -> Table:
    """Leave out rows such as `max`: those that are called so, and those with no number that sum up the others."""
    labels = table.keys.get("layer", [])
    distinct = list(dict.fromkeys(labels))
    odd, doubts = [label for label in distinct if _SUMMARY.fullmatch(label)], list(table.doubts)
    numbered = [label for label in distinct if re.search(r"\d", label) and label not in odd]
    if len(numbered) > 1 and 2 * len(numbered) >= len(distinct) > len(numbered) and "expert" not in table.keys:
        layers = table.values[np.isin(labels, numbered)].astype(np.float64)
        summaries = np.stack([summary(layers, axis=0) for summary in _SUMMARIES])
        for label in (label for label in distinct if label and label not in numbered + odd):
            # A mean may have been rounded.
            if (abs(summaries - table.values[labels.index(label)]) < 1).all(axis=1).any():
                odd.append(label)
            else:
                doubts.append(f"its row {quoted(label)} has no number, and was still taken for a layer")
    if not odd or len(odd) == len(distinct):
        return replace(table, doubts=doubts)
    kept = ~np.isin(labels, odd)
    keys = {axis: list(itertools.compress(own, kept)) for axis, own in table.keys.items()}
    doubts += [f"its row {quoted(label)} is no layer's, and was left out" for label in odd]
    return replace(table, values=table.values[kept], keys=keys, doubts=doubts)


def _is_header(values: np.ndarray) -> bool:
    if len(values) < 2 or values[0, 0] not in (0, 1) or not counts_up(values[0]):
        return False
    # Every token passes every layer, so real layers have equal sums.
    sums = set(values[1:].sum(axis=1).tolist()) - {0}
    odd_one_out = len(sums) == 1 and len(values) > 2
    return values[0].sum() not in sums and (values[0, 0] == 0 or values.shape[1] >= _SURE_ROW or odd_one_out)


def _without_first_row(table: Table) -> Table:
    doubt = f"its first row counts from {table.values[0, 0]:g}, and was taken for a header"
    keys = {axis: labels[1:] for axis, labels in table.keys.items()}
    return Table(table.values[1:], [f"{title:g}" for title in table.values[0]], keys, [*table.doubts, doubt])


def _without_row_numbers(table: Table) -> Table:
    values, titled_alike = table.values, len(set(map(stem, table.titles))) == 1
    if table.keys or titled_alike or min(values.shape) < 2 or not counts_up(values[:, 0]):
        return table
    # Every token passes every layer, so equal sums show that the column is of counts.
    if np.ptp(values.sum(axis=1)) == 0:
        return table
    if values[0, 0] > _MOST_DENSE:
        return replace(table, doubts=[*table.doubts, "its first column counts up, and was still taken for counts"])
    doubt = f"its first column counts from {values[0, 0]:g}, and was taken for the layers' numbers"
    labels = [f"{number:g}" for number in values[:, 0]]
    return Table(values[:, 1:], table.titles[1:], {"layer": labels}, [*table.doubts, doubt])


def _arranged(table: Table, experts: int | None = None, of_a_rank: bool = False) -> Trace:
    if (numbers := label_numbers(table.titles)) and sorted(numbers) != numbers:
        table = replace(table, values=table.values[:, np.argsort(numbers)])
    if len(set(numbers)) < len(numbers):
        raise ValueError("it is ambiguous: two of its columns have the same number")
    if numbers and (min(numbers) > 1 or not counts_up(sorted(numbers))):
        raise ValueError(f"it is ragged: its {len(numbers)} columns are numbered from {min(numbers)} to {max(numbers)}")
    if not table.keys:
        return Trace(table.values, doubts=table.doubts)
    if "layer" not in table.keys:
        raise ValueError(f"it is ambiguous: its rows are {next(iter(table.keys))}s, and no column is titled `layer`")
    if "expert" not in table.keys:
        return _gathered(table, table.values, experts, of_a_rank)
    if table.values.shape[1] > 1:
        raise ValueError(f"it is ambiguous: any of {', '.join(map(quoted, table.titles[:4]))} may be the count")
    return _gathered(table, table.values[:, 0], experts, of_a_rank)


def _gathered(table: Table, values: np.ndarray, experts: int | None, of_a_rank: bool) -> Trace:
    """Arrange rows by their step, layer and expert. values: [rows, columns], or [rows] if a row is one expert's."""
    keys, doubts = table.keys, list(table.doubts)
    axes = [axis for axis in _AXES if axis in keys]
    names = {axis: _in_order(keys[axis], axis, numbered="expert" in keys) for axis in axes}
    if "expert" in keys and not of_a_rank and names["expert"][0] not in keys["expert"]:
        last = len(names["expert"]) - 1
        whole = len(values) == last * math.prod(len(names[axis]) for axis in axes[:-1])
        if last == experts or (experts is None and whole and last % 2 == 0):
            names["expert"].pop(0)
            doubts.append("its experts are numbered from 1, and the first was taken for expert 0")
    shape = tuple(len(names[axis]) for axis in axes)
    require_room((*shape, *values.shape[1:]), 8)
    places = {axis: {name: place for place, name in enumerate(names[axis])} for axis in axes}
    flat = np.ravel_multi_index([np.array([places[axis][label] for label in keys[axis]]) for axis in axes], shape)

    def where(found: np.ndarray) -> str:
        index = np.unravel_index(found.argmax(), shape)
        return ", ".join(f"{axis} {quoted(names[axis][place])}" for axis, place in zip(axes, index, strict=True))

    times = np.bincount(flat, minlength=math.prod(shape))
    if times.max() > 1:
        raise ValueError(f"it is ambiguous: several rows are of {where(times > 1)}")
    if not times.all() and not (of_a_rank and "expert" in keys):
        # An expert with no routes may have no row, but a file that has them all and then stops was cut.
        if "expert" not in keys or times[: len(flat)].all():
            raise ValueError(f"it is truncated: no row is of {where(times == 0)}")
        doubts = [*doubts, f"it has no row of {where(times == 0)}; every count that it lacks was taken for 0"]
    if not np.array_equal(flat, np.arange(len(times))):
        rows, values = values, np.zeros((len(times), *values.shape[1:]), values.dtype)
        values[flat] = rows
    return Trace(
        values.reshape(*shape, *values.shape[1:]), labels=names["layer"], by_id="expert" in keys, doubts=doubts
    )


def _in_order(labels: list[str], axis: str, numbered: bool) -> list[str]:
    """The distinct labels, sorted by their numbers if they have any, since a sheet may be sorted by something else."""
    distinct = list(dict.fromkeys(labels))
    if not (numbers := label_numbers(distinct)):
        if numbered:
            stems = Counter(map(stem, distinct))
            odd = min(distinct, key=lambda label: (bool(label_numbers([label])), stems[stem(label)]))
            raise ValueError(f"its {axis}s must be numbered alike, and one is {quoted(odd)}")
        return distinct
    by_number = dict(zip(numbers, distinct, strict=True))
    if len(by_number) < len(distinct):
        raise ValueError(f"it is ambiguous: two of its {axis}s have the same number")
    if axis != "expert":
        return [by_number[number] for number in sorted(numbers)]
    if max(numbers) > MOST_SLOTS:
        raise ValueError(f"it has expert {max(numbers)}, and the limit is {MOST_SLOTS}")
    return [by_number.get(number, str(number)) for number in range(max(numbers) + 1)]
