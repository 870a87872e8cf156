"""Turn a table into [layers, columns] or [steps, layers, columns]."""

import math
import re
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sglang_ep.traces.faults import MOST_SLOTS, quoted, require_room
from sglang_ep.traces.numbers import counts_up, label_numbers, stem
from sglang_ep.traces.table import Table

_AXES = ("step", "layer", "expert")
# A row or column of this many consecutive numbers is taken for labels, since counts are unlikely to form one.
_SURE_ROW, _SURE_COLUMN = 16, 4


class Layout(NamedTuple):
    """labels: the layers', or empty. doubts: what was assumed."""

    values: np.ndarray
    labels: list[str]
    doubts: list[str]


def load_layout(table: Table) -> Layout:
    if list(table.keys) == ["expert"] and all(re.match(r"l(ayer)?[\W_]*\d", title, re.I) for title in table.titles):
        table = Table(table.values.T, table.keys["expert"], {"layer": table.titles}, table.doubts)
    if not table.titles and not table.keys and _is_header(table.values):
        table = _without_first_row(table)
    rows, columns = table.values.shape
    # Few models have an odd number of experts, so an odd column count suggests a column of row numbers.
    return _arranged(_without_row_numbers(table) if rows >= _SURE_COLUMN or columns % 2 else table)


def placement_layout(table: Table) -> Layout:
    values = table.values
    # A row that counts up is a placement too, unless it names more experts than the others.
    if not table.titles and len(values) > 1 and counts_up(values[0]) and values[0, -1] > values[1:].max():
        table = _without_first_row(table)
    return _arranged(_without_row_numbers(table) if values.shape[1] % 2 else table)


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
    doubt = f"its first column counts from {values[0, 0]:g}, and was taken for the layers' numbers"
    labels = [f"{number:g}" for number in values[:, 0]]
    return Table(values[:, 1:], table.titles[1:], {"layer": labels}, [*table.doubts, doubt])


def _arranged(table: Table) -> Layout:
    if (numbers := label_numbers(table.titles)) and sorted(numbers) != numbers:
        table = replace(table, values=table.values[:, np.argsort(numbers)])
    if len(set(numbers)) < len(numbers):
        raise ValueError("it is ambiguous: two of its columns have the same number")
    if numbers and (min(numbers) > 1 or not counts_up(sorted(numbers))):
        raise ValueError(f"it is ragged: its {len(numbers)} columns are numbered from {min(numbers)} to {max(numbers)}")
    if not table.keys:
        return Layout(table.values, [], table.doubts)
    if "layer" not in table.keys:
        raise ValueError(f"it is ambiguous: its rows are {next(iter(table.keys))}s, and no column is titled `layer`")
    if "expert" not in table.keys:
        return _gathered(table.keys, table.values, table.doubts)
    if table.values.shape[1] > 1:
        raise ValueError(f"it is ambiguous: any of {', '.join(map(quoted, table.titles[:4]))} may be the count")
    return _gathered(table.keys, table.values[:, 0], table.doubts)


def _gathered(keys: dict[str, list[str]], values: np.ndarray, doubts: list[str]) -> Layout:
    """keys: each row's label on each axis. values: [rows, columns], or [rows] if a row is one expert's."""
    axes = [axis for axis in _AXES if axis in keys]
    names = {axis: _in_order(keys[axis], axis, numbered="expert" in keys) for axis in axes}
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
    if not times.all():
        # An expert with no routes may have no row, but a file that has them all and then stops was cut.
        if "expert" not in keys or times[: len(flat)].all():
            raise ValueError(f"it is truncated: no row is of {where(times == 0)}")
        doubts = [*doubts, f"it has no row of {where(times == 0)}; every count that it lacks was taken for 0"]
    if (layers := label_numbers(names["layer"])) and not counts_up(layers):
        doubts = [*doubts, "its layers' numbers have gaps, and were taken only for their order"]
    if not np.array_equal(flat, np.arange(len(times))):
        rows, values = values, np.zeros((len(times), *values.shape[1:]), values.dtype)
        values[flat] = rows
    return Layout(values.reshape(*shape, *values.shape[1:]), names["layer"], doubts)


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
    lowest = int(min(numbers) == 1 and max(numbers) % 2 == 0)
    return [by_number.get(number, str(number)) for number in range(lowest, max(numbers) + 1)]
