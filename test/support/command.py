"""Run `sglang-ep`, in this process or as a user does."""

import contextlib
import io
import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from sglang_ep.cli.main import main

EXAMPLE = Path(__file__).parents[2] / "examples" / "granite.npz"


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def run(*arguments):
    out, err, status = io.StringIO(), io.StringIO(), 0
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
    return Outcome(status, out.getvalue(), err.getvalue())


def run_apart(*arguments, prelude="", **options):
    script = f"{prelude}\nfrom sglang_ep.cli.main import main\nmain()"
    command = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    return Outcome(done.returncode, done.stdout, done.stderr)


def result_of(*arguments, status=0, after=()):
    outcome = run(*arguments, "--json", *after)
    assert outcome.status == status, outcome
    return json.loads(outcome.out)


def refusal(*arguments):
    """The one line that it is refused with."""
    status, out, err = run(*arguments)
    assert (status, out) == (2, "")
    (line,) = err.splitlines()
    return line
