"""Find the table in a CSV file: its separator, its header and its rows, without titles, remarks and totals."""

import csv
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TextIO

import numpy as np
from numpy.typing import ArrayLike

from sglang_ep.formats.faults import quoted, require_size

# Numbers as spreadsheets spell them, and within labels.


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


# Rows, and which of them are the table's.


TOTAL = re.compile(r"(grand |sub)?(totals?|sum|mean|average|avg)\W*", re.IGNORECASE)

# In order of preference. Comma and space come last, since they also occur within numbers.
_SEPARATORS = "\t;|, "
_SAMPLE_ROWS = 40
# A title that follows another, and so is a column's.
_LISTED_IDS = re.compile(
    r"(?:(?<=[,;|\t])|(?<=[,;|\t][ \"]))(?:(?:expert|top_?k)[_ ](?:ids|indices)|(?:selected|routed|top_?k)[_ ]experts)"
    r"(?=[\" ]*(?:[,;|\t](?![\" ]*\d)|\s*$))",
    re.IGNORECASE,
)
_MOST_LINE_BYTES = 2**20


class Row(NamedTuple):
    """A line that is not empty. cells: without the empty ones at its end. after_gap: an empty line is above it."""

    line: int
    cells: list[str]
    after_gap: bool

    @property
    def numbers(self) -> int:
        return sum(map(is_number, self.cells))

    @property
    def is_numeric(self) -> bool:
        return 2 * self.numbers >= sum(map(bool, self.cells))


class Sheet(NamedTuple):
    """A file's table. header: empty if it has none. rows: all, read as they are asked for. sample: the first few."""

    separator: str
    header: list[str]
    sample: list[Row]
    rows: Iterator[Row]


def read_sheet(text: TextIO) -> Sheet:
    separator = _separator(list(itertools.islice(filter(str.strip, _lines(text)), _SAMPLE_ROWS)))
    text.seek(0)
    if listed := _LISTED_IDS.search(text.readline(_MOST_LINE_BYTES)):
        raise ValueError(
            f"its column `{listed[0]}` lists each token's experts, and a table must have counts. Count the ids into "
            "the columns layer_id, expert_id and count, or save them as a .npz with `topk_ids` [tokens, layers, top_k]"
        )
    text.seek(0)
    rows = _rows(_lines(text), separator)
    opening = list(itertools.islice(rows, _SAMPLE_ROWS))
    if separator == " ":
        # A comment may have as many words as the table has columns.
        opening = [row for row in opening if row.cells[0] != "#" or _naming_cells(row.cells) > 1]
    header, start = _header(opening)
    if not (sample := list(itertools.filterfalse(_is_remark, opening[start:]))):
        raise ValueError("it is empty: it has no row of numbers")
    # R writes no title over the labels.
    if header and all(len(row.cells) == len(header) + 1 for row in sample):
        header = ["", *header]
    return Sheet(separator, header, sample, itertools.chain(sample, itertools.filterfalse(_is_remark, rows)))


def usual_width(rows: list[Row]) -> int:
    """The most common number of cells in a row; the larger if there is a tie."""
    widths = Counter(len(row.cells) for row in rows)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _lines(text: TextIO) -> Iterator[str]:
    while line := text.readline(2 * _MOST_LINE_BYTES):
        require_size(len(line), "a line", _MOST_LINE_BYTES)
        yield unicodedata.normalize("NFKC", line)


def _separator(lines: list[str]) -> str:
    merits = {
        separator: sum(len(row.cells) > 1 and row.is_numeric for row in _rows(lines, separator))
        for separator in _SEPARATORS
        if any(separator in line for line in lines)
    }
    return next((separator for separator, merit in merits.items() if merit > 0.6 * max(merits.values())), ",")


def _rows(lines: Iterable[str], separator: str) -> Iterator[Row]:
    reader, after_gap = csv.reader(lines, delimiter=separator, skipinitialspace=True), False
    for raw in reader:
        cells = list(map(str.strip, raw))
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield Row(reader.line_num, cells, after_gap)
        after_gap = not cells


def _header(rows: list[Row]) -> tuple[list[str], int]:
    """The header's cells, and the index of the first row of the body."""
    numeric = {index: row for index, row in enumerate(rows) if row.is_numeric}
    width = usual_width(list(numeric.values()))
    start = next((index for index, row in numeric.items() if len(row.cells) >= width), len(rows))
    if start + 1 < len(rows) and _numbers_the_columns(rows[start].cells, rows[start + 1].cells):
        return rows[start].cells, start + 1

    headers = {}
    for index in set(range(start)) - numeric.keys():
        # NumPy writes its header as a comment.
        cells = [rows[index].cells[0].lstrip("# "), *rows[index].cells[1:]]
        cells = cells[1:] if rows[index].cells[0] == "#" and len(cells) > width else cells
        if len(cells) >= max(width, 2) or (len(cells) == width - 1 > 1 and stem(cells[-1]) == stem(cells[-2])):
            headers[index] = cells
    # A title may stand above the header, and a row of units below it.
    chosen = max(headers, key=lambda index: (_naming_cells(headers[index]), index), default=-1)
    # A short row of numbers is not a title. Keep it in the body, so that it is reported.
    short = (index for index, row in numeric.items() if chosen >= 0 or row.numbers > 1 or len(row.cells) == 1)
    return headers.get(chosen, []), next((index for index in short if chosen < index < start), start)


def _numbers_the_columns(cells: list[str], below: list[str]) -> bool:
    """Whether `cells` is a header: titles unlike the labels below them, then expert numbers that count up."""
    first = next(place for place, cell in enumerate(cells) if is_number(cell))
    if not first or list(map(stem, cells[:first])) == list(map(stem, below[:first])):
        return False
    if any(cells[: first - 1]) and not re.search("layer|step|iter", cells[first - 1], re.IGNORECASE):
        return False
    numbers = [parse_number(cell, ".") for cell in cells[first:] if is_number(cell)]
    return numbers[0] in (0, 1) and counts_up(numbers)


def _naming_cells(cells: list[str]) -> int:
    return len({cell for cell in cells if re.search(r"\d|layer|expert|step", cell, re.IGNORECASE)})


def _is_remark(row: Row) -> bool:
    opening = next(filter(None, row.cells))
    if opening.startswith(("#", "```")):
        return not row.is_numeric
    # A line that was cut short after its label must not be skipped as a footnote.
    footnote = row.after_gap and len(row.cells) < 4 and not row.numbers and not re.fullmatch(r"\D{0,12}\d+", opening)
    return footnote or bool(TOTAL.fullmatch(opening))
