"""Have SGLang resolve launches as it would on GPUs, in a process of its own."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from tempfile import TemporaryFile
from typing import Any, Protocol

from sglang_ep.simulator.errors import InputError


class Resolve(Protocol):
    def __call__(self, *launches: dict[str, Any]) -> list[dict[str, Any]]:
        """Each launch has `argv`, and may have `env`. `on_gpus.resolve` says what is returned for it."""


@contextmanager
def resolver(gpu: str, variables: Mapping[str, str], module: str = f"{__package__}.on_gpus") -> Iterator[Resolve]:
    """Start the process, which imports SGLang while the caller goes on.

    variables: are set from the start, since SGLang reads some as it is imported.
    """
    # A real GPU is left alone, and nothing is fetched.
    environment = os.environ | dict(variables) | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command, pipe = [sys.executable, "-m", module, gpu], subprocess.PIPE
    with (
        TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=environment, bufsize=0) as process,
    ):

        def resolve(*launches: dict[str, Any]) -> list[dict[str, Any]]:
            assert process.stdin
            assert process.stdout
            with suppress(BrokenPipeError):
                process.stdin.write(json.dumps(launches).encode() + b"\n")
            if not (reply := process.stdout.readline()):
                log.seek(0)
                last = log.read().strip().rpartition("\n")[2]
                raise InputError(f"SGLang could not be run here, which `sglang-ep doctor` may explain: {last}")
            return json.loads(reply)

        try:
            yield resolve
        finally:
            process.kill()
