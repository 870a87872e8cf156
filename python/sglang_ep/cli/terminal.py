"""Results go to standard output, and progress to standard error."""

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.table import Column, Table

from sglang_ep.formats.faults import printable

Result = dict[str, Any]
Lines = Iterator[RenderableType]

_WIDTH_OF_A_FILE, _SECONDS_A_LINE = 120, 20


class CommandError(Exception):
    """The message is all that the user sees."""


def show(result: Result, describe: Callable[[Result], Lines], as_json: bool) -> None:
    if as_json:
        print(json.dumps(result, indent=2, allow_nan=False))
        return
    console = _console(stderr=False)
    for part in describe(result):
        # A line of flags must stay one line, to be pasted.
        console.print(printable(part) if isinstance(part, str) else part, soft_wrap=isinstance(part, str))


class Lined(str):
    """A table's cell that has several lines. In any other, a line break is shown escaped."""

    def __new__(cls, lines: Iterable[str]) -> "Lined":
        return super().__new__(cls, "\n".join(map(printable, lines)))


def table(
    titles: Iterable[str], rows: Iterable[Iterable[str]], *, text_columns: int = 1, widest: int | None = None
) -> Table:
    """widest: the most characters in a line of the first column."""
    columns = [
        Column(title, justify="left" if place < text_columns else "right", overflow="fold")
        for place, title in enumerate(titles)
    ]
    columns[0].max_width = widest
    built = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in rows:
        built.add_row(*(cell if isinstance(cell, Lined) else printable(cell) for cell in row))
    return built


def notes(result: Result) -> Lines:
    return (f"Note: {note}" for note in result["notes"])


@contextmanager
def progress(label: str, total: float | None = None, lines: bool = False) -> Iterator[Callable[..., None]]:
    """Yields a function that takes how much more is done, and perhaps a new label.

    Only a terminal is shown a bar. lines: anything else gets the label now and then.
    """
    if not sys.stderr.isatty():
        shown = time.monotonic()

        def tell(_: float = 1, text: str = label) -> None:
            nonlocal shown
            if lines and time.monotonic() > shown + _SECONDS_A_LINE:
                shown = time.monotonic()
                print(printable(text), file=sys.stderr, flush=True)

        yield tell
        return
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=_console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(printable(label), total=total)
        yield lambda done=1, text=label: bar.update(task, advance=done, description=printable(text))


def _console(stderr: bool) -> Console:
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else _WIDTH_OF_A_FILE
    return Console(stderr=stderr, width=width, markup=False, highlight=False, emoji=False)
