"""What the commands that read a load share: opening it, and showing progress."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from sglang_ep.balancing.warm_up import NEEDED_LATE
from sglang_ep.cli.terminal import announcing_compilation, progress
from sglang_ep.simulator.inputs import Load

# What the commands that simulate do meanwhile: show progress, and on first use compile on the other cores too.


_HELPER = "from sglang_ep.balancing.warm_up import NEEDED_LATE\nfor warm_up in NEEDED_LATE[{}::{}]: warm_up()"


@contextmanager
def simulating() -> Iterator[Callable[..., None]]:
    """Yields a function that takes each further part of 1 that is done."""
    with ExitStack() as helpers:

        def start_helpers() -> None:
            # They fill Numba's cache. Whatever is not there in time is compiled here, so their faults do not matter.
            count = min((os.cpu_count() or 1) - 1, len(NEEDED_LATE))
            for index in range(count):
                command, silent = [sys.executable, "-c", _HELPER.format(index, count)], subprocess.DEVNULL
                helpers.callback(helpers.enter_context(subprocess.Popen(command, stdin=silent, stderr=silent)).kill)

        with progress("Simulating", 1) as advance, announcing_compilation(start_helpers):
            yield advance


# Open a command's load, and describe it.


def open_load(path: Path, dense_layers: int | None, experts: int | None) -> Load:
    with progress(f"Reading {path}"):
        return Load.open(path, dense_layers, experts)


def describe_load(summary: dict) -> str:
    steps = f"{summary['steps']:,} steps" if summary["steps"] > 1 else "totals"
    layers = f"{summary['moe_layers']} MoE layers of {summary['layers']}"
    return f"{summary['path']}: {steps}, {layers}, {summary['experts']} experts, {summary['routes']:,} routes"
