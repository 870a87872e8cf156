"""Turn a CSV file's columns into a load or a placement."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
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
from sglang_ep.formats.trace import AXES, Trace

# A CSV file's columns: which hold labels and which values.


_AXIS_TITLE = re.compile(
    r"(?:moe|model|logical)?[\W_]*(?:(?P<step>step|iter|iteration)|(?P<layer>layer)|(?P<expert>expert))s?"
    r"[\W_]*(?:id|idx|index|no|number|name|[/\\] *experts?)?\W*",
    re.IGNORECASE,
)
# The titles that pandas gives its index column.
_INDEX_TITLE = re.compile(r"|index|unnamed: 0", re.IGNORECASE)


@dataclass
class Table:
    """A table's numbers and labels. Reading it as a load or a placement changes it.

    values: [rows, columns]. titles: those columns', or empty. keys: each row's label on an axis, by the axis.
    layer_title: that of the layers' labels, or empty. doubts: what has been assumed.
    """

    values: np.ndarray
    titles: list[str]
    keys: dict[str, list[str]]
    layer_title: str
    doubts: list[str]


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
    layer_title = sheet.header[axes["layer"]] if sheet.header and "layer" in axes else ""
    return Table(np.stack(values), titles, keys, layer_title, doubts)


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
    stems = Counter(stem(header[column]) for column in rest if header)
    usual, alike = stems.most_common(1)[0] if stems else ("", 0)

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
    leading = [column for column in others if column < columns[0]]
    if leading and "layer" not in axes and "expert" not in axes:
        axes["layer"] = leading[-1]
    left_out = [header[column] for column in others if column not in axes.values() and header[column]]
    doubts = [f"its column {quoted(title)} was left out" for title in left_out if not TOTAL.fullmatch(title)]
    return axes, columns, doubts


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
        table = Table(table.values.T, table.keys["expert"], {"layer": table.titles}, "", table.doubts)
    if not table.titles and not table.keys and _is_header(table.values):
        _take_header(table)
    _drop_summaries(table)
    # Few models have an odd number of experts, so an odd column count suggests a column of row numbers.
    rows, columns = table.values.shape
    if experts != columns and (rows >= _SURE_COLUMN or columns % 2):
        _take_row_numbers(table)
    trace = _arranged(table, experts, of_a_rank)
    if not (numbers := label_numbers(trace.labels)):
        return trace
    if re.search("layer", table.layer_title + trace.labels[0], re.IGNORECASE):
        return _at_their_numbers(trace, numbers, of_a_rank or bool(_ID_TITLE.fullmatch(table.layer_title)))
    if not counts_up(numbers):
        trace.doubts.append("its layers' numbers have gaps, and were taken only for their order")
    return trace


def placement_layout(table: Table) -> np.ndarray:
    """Read a table as a placement, [layers, slots]."""
    values = table.values
    # A row that counts up is a placement too, unless it names more experts than the others.
    if not table.titles and len(values) > 1 and counts_up(values[0]) and values[0, -1] > values[1:].max():
        _take_header(table)
    if values.shape[1] % 2:
        _take_row_numbers(table)
    return _arranged(table).counts


def _at_their_numbers(trace: Trace, numbers: list[int], are_ids: bool) -> Trace:
    """Put rows that are called layers at the model's numbers. The layers that have no row are dense."""
    if not counts_up(numbers):
        trace.doubts.append("its layers' numbers have gaps, which were taken for dense layers")
    elif numbers[0] == 1 and not are_ids:
        advice = "if it is layer 1, title them layer_id"
        trace.doubts.append(f"its layers are numbered from 1, and the first was taken for layer 0; {advice}")
        return trace
    shape = (*trace.counts.shape[:-2], numbers[-1] + 1, trace.counts.shape[-1])
    require_fit(shape, trace.counts.itemsize)
    counts, named = trace.counts, dict(zip(numbers, trace.labels, strict=True))
    if len(numbers) < shape[-2]:
        counts = np.zeros(shape, counts.dtype)
        counts[..., numbers, :] = trace.counts
    labels = [named.get(layer, str(layer)) for layer in range(shape[-2])]
    return replace(trace, counts=counts, labels=labels, numbered=numbers[0] > 0 or are_ids)


def _drop_summaries(table: Table) -> None:
    """Leave out rows such as `max`: those that are called so, and those with no number that sum up the others."""
    labels = table.keys.get("layer", [])
    distinct = list(dict.fromkeys(labels))
    odd = [label for label in distinct if _SUMMARY.fullmatch(label)]
    numbered = [label for label in distinct if re.search(r"\d", label) and label not in odd]
    if len(numbered) > 1 and 2 * len(numbered) >= len(distinct) > len(numbered) and "expert" not in table.keys:
        layers = table.values[np.isin(labels, numbered)].astype(np.float64)
        summaries = np.stack([summary(layers, axis=0) for summary in _SUMMARIES])
        for label in (label for label in distinct if label and label not in numbered + odd):
            # A mean may have been rounded.
            if (abs(summaries - table.values[labels.index(label)]) < 1).all(axis=1).any():
                odd.append(label)
            else:
                table.doubts.append(f"its row {quoted(label)} has no number, and was still taken for a layer")
    if 0 < len(odd) < len(distinct):
        kept = ~np.isin(labels, odd)
        table.values = table.values[kept]
        table.keys = {axis: list(itertools.compress(own, kept)) for axis, own in table.keys.items()}
        table.doubts += [f"its row {quoted(label)} is no layer's, and was left out" for label in odd]


def _is_header(values: np.ndarray) -> bool:
    if len(values) < 2 or values[0, 0] not in (0, 1) or not counts_up(values[0]):
        return False
    # Every token passes every layer, so real layers have equal sums.
    sums = set(values[1:].sum(axis=1).tolist()) - {0}
    odd_one_out = len(sums) == 1 and len(values) > 2
    return values[0].sum() not in sums and (values[0, 0] == 0 or values.shape[1] >= _SURE_ROW or odd_one_out)


def _take_header(table: Table) -> None:
    table.doubts.append(f"its first row counts from {table.values[0, 0]:g}, and was taken for a header")
    table.titles, table.values = [f"{title:g}" for title in table.values[0]], table.values[1:]
    table.keys = {axis: labels[1:] for axis, labels in table.keys.items()}


def _take_row_numbers(table: Table) -> None:
    """Take the first column for the layers' labels, if it counts up."""
    values, titled_alike = table.values, len(set(map(stem, table.titles))) == 1
    if table.keys or titled_alike or min(values.shape) < 2 or not counts_up(values[:, 0]):
        return
    # Every token passes every layer, so equal sums show that the column is of counts.
    if np.ptp(values.sum(axis=1)) == 0:
        return
    if values[0, 0] > _MOST_DENSE:
        table.doubts.append("its first column counts up, and was still taken for counts")
        return
    table.doubts.append(f"its first column counts from {values[0, 0]:g}, and was taken for the layers' numbers")
    table.keys["layer"] = [f"{number:g}" for number in values[:, 0]]
    table.values, table.titles = values[:, 1:], table.titles[1:]


def _arranged(table: Table, experts: int | None = None, of_a_rank: bool = False) -> Trace:
    if (numbers := label_numbers(table.titles)) and sorted(numbers) != numbers:
        table.values = table.values[:, np.argsort(numbers)]
    if len(set(numbers)) < len(numbers):
        raise ValueError("it is ambiguous: two of its columns have the same number")
    if numbers and (min(numbers) > 1 or not counts_up(sorted(numbers))):
        raise ValueError(f"it is ragged: its {len(numbers)} columns are numbered from {min(numbers)} to {max(numbers)}")
    if not table.keys:
        return Trace(table.values, doubts=table.doubts)
    if "layer" not in table.keys:
        raise ValueError(f"it is ambiguous: its rows are {next(iter(table.keys))}s, and no column is titled `layer`")
    if "expert" in table.keys and table.values.shape[1] > 1:
        raise ValueError(f"it is ambiguous: any of {', '.join(map(quoted, table.titles[:4]))} may be the count")
    return _gathered(table, experts, of_a_rank)


def _gathered(table: Table, experts: int | None, of_a_rank: bool) -> Trace:
    """Arrange rows by their step, layer and expert."""
    keys, doubts = table.keys, table.doubts
    values = table.values[:, 0] if "expert" in keys else table.values
    axes = [axis for axis in AXES if axis in keys]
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
        doubts.append(f"it has no row of {where(times == 0)}; every count that it lacks was taken for 0")
    if not np.array_equal(flat, np.arange(len(times))):
        rows, values = values, np.zeros((len(times), *values.shape[1:]), values.dtype)
        values[flat] = rows
    counts = values.reshape(*shape, *values.shape[1:])
    return Trace(counts, labels=names["layer"], by_id="expert" in keys, doubts=doubts)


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
